"""Terms of a loss that are sums over frames, with no graph of their own."""

import torch

from asrloss.engine._frames import Frames
from asrloss.engine._log_sums import log_sums
from asrloss.engine._score import Graphs
from asrloss.losses.base._topology import Topology

_ONE_CLASS = Topology("minimal", (), blank=0)


def frame_sums(frames: Frames, values: torch.Tensor) -> Graphs:
    """A graph whose total is each utterance's sum of `values`: float64 scores of one class.

    The engine adds them up, so segments, padding, NaN and -inf count as they do in any other graph.
    """
    own = Frames(values, None, frames.batch_first).with_rows(frames.rows)
    return Graphs(_ONE_CLASS.denominator(), frames=own)


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Of each frame, in float64."""
    targets = targets.double()
    _, peaks, rests = log_sums(logits)
    # A frame of -inf must not make NaN of a zero target.
    rests = rests.clamp_min(torch.finfo(torch.float64).min / 2)
    wanted = targets * (logits - peaks.double()).masked_fill(targets == 0, 0)
    return rests * targets.sum(2, keepdim=True) - wanted.sum(2, keepdim=True)


def half_squares(scores: torch.Tensor) -> torch.Tensor:
    """Of each frame, in float64. A score of -inf rules a class out, and is no output to shrink."""
    outputs = scores.masked_fill(scores.isneginf(), 0).double()
    # Not square(), whose backward doubles a mask to -inf, and so makes NaN of a zero gradient.
    return (outputs * outputs).sum(2, keepdim=True) / 2
