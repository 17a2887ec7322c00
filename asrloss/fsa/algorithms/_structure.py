"""The arrays that the engine's graph algorithms take and return."""

from __future__ import annotations

import os
import resource
from typing import Any, NamedTuple

import numpy as np
import torch

from asrloss._arguments import limit
from asrloss.fsa._checks import checked
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.algorithms._arc_maps import derive, derive_ragged

_ARCS_PER_INPUT_ARC = 20
_BYTES_PER_ARC = 128  # about what making a result takes, with its attributes
_CAPPED_BYTES_PER_ARC = 1024  # much of a capped address space goes to libraries and reservations


class Structure(NamedTuple):
    """Graphs without their scores and attributes."""

    arcs: np.ndarray
    arc_splits: np.ndarray
    num_states: np.ndarray
    is_vector: bool


class Output(NamedTuple):
    """What an algorithm made. `cpp/algorithms/graph.h` explains the fields."""

    arcs: np.ndarray
    arc_splits: np.ndarray
    num_states: np.ndarray
    arc_map: np.ndarray
    map_splits: np.ndarray
    extra: np.ndarray

    def following(self, source: Fsa, is_vector: bool | None = None) -> Fsa:
        """The graph, where each arc stands for at most one arc of `source`."""
        return derive(source, *self[:3], self.arc_map, is_vector=is_vector)

    def summing(self, source: Fsa) -> Fsa:
        """The graph, where each arc stands for a row of arcs of `source`."""
        return derive_ragged(source, *self[:3], self.map_splits, self.arc_map)


def structure(fsa: Any, name: str = "fsa") -> Structure:
    arcs = checked(name, fsa)._arcs.numpy()
    return Structure(arcs, fsa._arc_splits.numpy(), fsa._num_states.numpy(), fsa._is_vector)


def arc_limit(max_arcs: int | None, input_arcs: int) -> int:
    """How large a result may grow. The default refuses only what memory could hardly hold."""
    room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_PER_ARC
    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        room = min(room, cap // _CAPPED_BYTES_PER_ARC + _ARCS_PER_INPUT_ARC * input_arcs)
    return limit("max_arcs", max_arcs, room)


def host_scores(fsa: Fsa) -> np.ndarray:
    return fsa.scores.detach().cpu().double().numpy()


def map_tensor(arc_map: np.ndarray, fsa: Fsa) -> torch.Tensor:
    """An arc map as callers get it."""
    return torch.from_numpy(arc_map).to(fsa.device, torch.int32)


def paired(counts: dict[str, int]) -> np.ndarray:
    """For each result, a graph of each named operand. An operand with one graph is shared."""
    sizes = {name: count for name, count in counts.items() if count != 1}
    if len(set(sizes.values())) > 1:
        listing = " and ".join(f"{name} has {count}" for name, count in sizes.items())
        raise ValueError(f"the vectors must have the same number of graphs, or one, but {listing}")
    steps = np.array([count != 1 for count in counts.values()], np.int64)
    return np.outer(np.arange(max(sizes.values(), default=1)), steps)
