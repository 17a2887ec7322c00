"""The running estimate of how much of the time a model gives to each column."""

from __future__ import annotations

import math
from typing import Any

import torch

from asrloss._distributed import add_up_ranks
from asrloss.engine._frames import Frames


@torch.no_grad()
def update_prior(log_prior: torch.Tensor, frames: Frames, momentum: float, group: Any) -> None:
    """Move it toward the mean softmax of all ranks' frames but those with NaN, or all -inf."""
    shares = frames.padded().scores.softmax(2)
    usable = frames.mask() & shares[:, :, 0].isfinite()
    sums = shares.nan_to_num_(0.0).mul_(usable[:, :, None]).sum((0, 1))
    both = add_up_ranks(torch.cat([sums.double(), usable.sum()[None]]), group)
    mean, count = both[:-1] / both[-1], both[-1]
    # In logs, where a column that the model never uses does not reach zero.
    before = log_prior.to(mean)
    after = torch.logaddexp(before + math.log1p(-momentum), (momentum * mean).log())
    log_prior.copy_(torch.where(count > 0, after, before))
