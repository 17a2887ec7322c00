"""The scores of the states, arcs and whole of acyclic graphs; `Fsa`'s methods call these."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from asrloss._arguments import describe
from asrloss.engine._eager import eager
from asrloss.engine._runtime import native
from asrloss.engine._states import state_scores
from asrloss.fsa.ragged._gather import take

if TYPE_CHECKING:
    from asrloss.fsa._fsa import Fsa


@eager
def get_tot_scores(fsa: Fsa, use_double_scores: bool, log_semiring: bool) -> torch.Tensor:
    """For each graph, the total over its paths; -inf, with a zero gradient, if it has none."""
    found = totals(fsa, fsa.scores, to_semiring(log_semiring))
    return deliver(found, use_double_scores, fsa.scores.device)


@eager
def get_forward_scores(fsa: Fsa, use_double_scores: bool, log_semiring: bool) -> torch.Tensor:
    """For each state, the total over the paths from the start to it."""
    found = state_scores(dag(fsa), fsa.scores, False, to_semiring(log_semiring))
    return deliver(found, use_double_scores, fsa.scores.device)


@eager
def get_backward_scores(fsa: Fsa, use_double_scores: bool, log_semiring: bool) -> torch.Tensor:
    """For each state, the total over the paths from it to the end."""
    found = state_scores(dag(fsa), fsa.scores, True, to_semiring(log_semiring))
    return deliver(found, use_double_scores, fsa.scores.device)


@eager
def get_arc_post(fsa: Fsa, use_double_scores: bool, log_semiring: bool) -> torch.Tensor:
    """For each arc, the total over the paths through it, less its graph's total."""
    semiring, scores = to_semiring(log_semiring), fsa.scores.cpu().double()
    forward = state_scores(dag(fsa), scores, False, semiring)
    backward = state_scores(dag(fsa), scores, True, semiring)
    sizes, num_arcs = fsa._num_states.numpy(), np.diff(fsa._arc_splits.numpy())
    ends, arcs = sizes.cumsum(), fsa._arcs.numpy()
    starts, finals = np.repeat(ends - sizes, num_arcs), np.repeat(ends - 1, num_arcs)
    through = take(forward, starts + arcs[:, 0]) + scores + take(backward, starts + arcs[:, 1])
    found = (through - take(forward, finals)).masked_fill(through == -math.inf, -math.inf)
    return deliver(found, use_double_scores, fsa.scores.device)


def totals(fsa: Fsa, scores: torch.Tensor, semiring: native.Semiring) -> torch.Tensor:
    """The totals of `fsa` if it had `scores`: float64 on the CPU."""
    forward = state_scores(dag(fsa), scores, False, semiring)
    sizes = fsa._num_states.numpy()
    return take(forward, np.where(sizes > 1, sizes.cumsum() - 1, -1), -math.inf)


def dag(fsa: Fsa) -> native.Dag:
    """The order of the states, found once; a ValueError names a state on a cycle."""
    cache = fsa._cache
    if "dag" not in cache:
        cache["dag"] = native.Dag(
            fsa._arcs.numpy(), fsa._arc_splits.tolist(), fsa._num_states.tolist()
        )
    return cache["dag"]


def flag(name: str, value: object) -> bool:
    # Truthiness would take semiring="tropical", passed by position, for the log semiring.
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {describe(value)}")
    return bool(value)


def to_semiring(log_semiring: bool) -> native.Semiring:
    return native.Semiring.log if flag("log_semiring", log_semiring) else native.Semiring.tropical


def deliver(values: torch.Tensor, use_double_scores: bool, device: torch.device) -> torch.Tensor:
    dtype = torch.float64 if flag("use_double_scores", use_double_scores) else torch.float32
    return values.to(dtype).to(device)
