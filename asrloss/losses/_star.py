"""What STC and OTC share: stars, the further classes that stand for many tokens at once."""

import math
from typing import NamedTuple

import torch

from asrloss.engine._frames import Frames
from asrloss.losses.base._topology import Topology


class Stars(NamedTuple):
    """(N, T, stars) scores as two addends, since a huge peak would round its excess away."""

    peaks: torch.Tensor  # the best score among a star's tokens, detached
    excess: torch.Tensor  # their log-sum-exp less that peak; it carries all of the gradient


def sum_tokens(scores: torch.Tensor, left_out: torch.Tensor | None = None) -> Stars:
    """Log sums of (N, T, V) scores: over all classes, then over all but each of (N, U) `left_out`.

    The best class is set apart. Any other can be subtracted from a sum that still holds the best,
    which loses no precision; the sum without the best is taken afresh.
    """
    peak, best = scores.detach().max(2, keepdim=True)
    others = scores.scatter(2, best, -math.inf)
    second = others.detach().amax(2, keepdim=True)
    rest = _ratio(others, second).sum(2, keepdim=True)
    peaks, sums = peak, _ratio(scores.gather(2, best), peak) + rest * _ratio(second, peak)
    if left_out is not None:
        classes = left_out[:, None].expand(-1, scores.shape[1], -1)
        is_best = classes == best
        without = torch.where(is_best, rest, sums - _ratio(scores.gather(2, classes), peak))
        peaks = torch.cat([peak, torch.where(is_best, second, peak)], 2)
        sums = torch.cat([sums, without], 2)
    return Stars(peaks, sums.masked_fill(peaks.isneginf(), 1).log())


def _ratio(scores: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
    return (scores - peak.masked_fill(peak.isneginf(), 0)).exp()


def token_scores(frames: Frames, topology: Topology) -> tuple[torch.Tensor, Topology]:
    """The padded (N, T, V) scores of the tokens alone, and the topology that fits the scores."""
    if not (topology := topology.fit(frames.num_classes)).tokens:
        raise ValueError("scores has only the blank's class, but a star needs 2 or more classes")
    padded = frames.once(Frames.padded)
    return padded.scores.index_select(2, padded.upload(topology.tokens, torch.int64)), topology


def with_stars(frames: Frames, stars: Stars, two_steps: bool) -> Frames:
    """The scores, and after their classes the stars.

    With `two_steps` each frame becomes two, one for each addend, which the engine then adds in its
    own range.
    """
    padded = frames.once(Frames.padded)
    if not two_steps:
        return padded.with_scores(torch.cat([padded.scores, stars.peaks + stars.excess], 2))
    first = torch.cat([padded.scores, stars.peaks], 2)
    second = torch.nn.functional.pad(stars.excess, (padded.num_classes, 0))
    steps = torch.stack([first, second], 2).flatten(1, 2)
    return Frames(steps, [2 * length for length in frames.lengths], batch_first=True)
