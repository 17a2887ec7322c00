"""Terms of a loss that are sums over frames, with no graph of their own."""

from __future__ import annotations

import torch

from asrloss.engine._frames import Frames
from asrloss.engine._log_sums import log_sums
from asrloss.engine._score import Scored, Term, score
from asrloss.losses.base._topology import Topology

_ONE_COLUMN = Topology("minimal", (), blank=0)


def sum_frames(frames: Frames, values: torch.Tensor) -> Scored:
    """Each utterance's sum of float64 `values`, which are shaped as the scores but for one column.

    The engine adds them up, so segments, padding, NaN and -inf count as they do in any other term.
    """
    column = Frames(values, None, frames.batch_first)
    column.rows = frames.rows
    return score(column, [Term(_ONE_COLUMN.denominator())])


def beside(first: Scored, second: Scored) -> Scored:
    """The terms of two calls, as if from one. The second must be at the offsets of the first."""
    return first.merge(second)._replace(totals=torch.cat([first.totals, second.totals]))


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Of each frame, in float64."""
    targets = targets.double()
    _, peaks, rests = log_sums(logits)
    # A frame of -inf must not make NaN of a zero target.
    rests = rests.clamp_min(torch.finfo(torch.float64).min / 2)
    wanted = targets * (logits - peaks.double()).masked_fill(targets == 0, 0)
    return rests * targets.sum(2, keepdim=True) - wanted.sum(2, keepdim=True)


def half_squares(scores: torch.Tensor) -> torch.Tensor:
    """Of each frame, in float64. A score of -inf rules a column out, and is no output to shrink."""
    outputs = scores.masked_fill(scores.isneginf(), 0).double()
    # Not square(), whose backward doubles a mask to -inf, and so makes NaN of a zero gradient.
    return (outputs * outputs).sum(2, keepdim=True) / 2
