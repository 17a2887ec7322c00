"""CTC's delay penalty. cpp/fsa/alignment_weights.h says what it makes of a graph."""

import math

import numpy as np
import torch

from asrloss.engine._frames import Frames
from asrloss.engine._score import Graphs


def with_delay_penalty(graphs: Graphs, frames: Frames, penalty: float) -> Graphs:
    """Their paths gain `penalty` times (T // 2 - t) for each token that begins at frame t of T."""
    if not penalty:
        return graphs
    frames = graphs.frames or frames
    lengths, classes = frames.lengths, frames.num_classes
    batch, steps = graphs.batch.with_delay_penalty(
        penalty, lengths, classes, torch.get_num_threads()
    )
    if 2 not in steps:
        return graphs._replace(batch=batch)

    last_steps = np.outer(steps, 1 + np.arange(max(lengths))) - 1
    places = frames.upload(last_steps[:, :, None], torch.int64)

    def spread(values: torch.Tensor, columns: int, fill: float) -> torch.Tensor:
        padded = frames.with_scores(values).padded().scores
        out = padded.new_full((len(lengths), 2 * max(lengths), columns), fill)
        return out.scatter_(1, places.expand_as(padded), padded)

    scores = spread(frames.scores, classes + 2, -math.inf)
    clock = _clock(penalty, np.array(lengths), frames.dtype)
    scores[:, ::2, classes:] = frames.upload(clock, frames.dtype)
    stepped = frames.with_scores(scores)
    stepped.batch_first = True
    stepped.spans = [length * each for length, each in zip(lengths, steps, strict=True)]
    levels = None if graphs.levels is None else spread(graphs.levels, 1, 0)
    return graphs._replace(batch=batch, frames=stepped, levels=levels)


def _clock(penalty: float, lengths: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """For each utterance and frame, a score for beginning no token and one for beginning one.

    The second is the rounded gain, and the first is minus what that lacks, so their difference is
    exact. The middle frame, which has no gain, takes back from both what the first ones add up to.
    """
    times = np.arange(lengths.max())
    ahead = lengths[:, None] // 2 - times
    gains = np.where(times < lengths[:, None], penalty * ahead, 0)
    rounded = gains if dtype is torch.float64 else gains.astype(np.float32)
    excess = rounded - gains
    middle = np.where(ahead == 0, -excess.sum(1, keepdims=True), 0)
    return np.stack([excess + middle, rounded + middle], 2)
