"""How an algorithm's result gets its scores and attributes: by a map from new arcs to old ones.

The engine's algorithms see structure alone. torch carries all else through the map, so no algorithm
needs a backward pass. In a map, -1 means no arc. It gives a score of 0, an attribute's filler, or
an empty ragged row.
"""

import os
import resource
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from asrloss._arguments import limit
from asrloss.fsa._attributes import as_ragged, gather
from asrloss.fsa._checks import checked
from asrloss.fsa._fsa import Fsa
from asrloss.fsa._storage import PerArc
from asrloss.fsa._structure import Structure
from asrloss.fsa.ragged._gather import add_up, host, rows_of, take
from asrloss.fsa.ragged._shape import RaggedShape
from asrloss.fsa.ragged._tensor import RaggedTensor

_ARCS_PER_INPUT_ARC = 20
_BYTES_PER_ARC = 128  # about what making a result takes, with its attributes
_CAPPED_BYTES_PER_ARC = 1024  # much of a capped address space goes to libraries and reservations


class Output(NamedTuple):
    """The arrays that an algorithm made. `cpp/algorithms/output.h` explains them."""

    arcs: np.ndarray
    arc_splits: np.ndarray
    num_states: np.ndarray
    arc_map: np.ndarray
    map_splits: Any = None
    extra: Any = None

    def following(self, source: Fsa, is_vector: bool | None = None) -> Fsa:
        """The graph, where each arc stands for at most one arc of `source`."""
        arc_map = host(self.arc_map)
        is_vector = source._is_vector if is_vector is None else is_vector
        result = Fsa._build(*self[:3], take(source.scores, arc_map), is_vector)
        result._attributes = {n: _follow(source, n, arc_map, result) for n in source._attributes}
        result._notes.update(source._notes)
        return result

    def summing(self, source: Fsa) -> Fsa:
        """The graph, where each arc stands for a sequence of arcs of `source`.

        Scores and floating-point attributes are summed, and ragged ones joined. Integer attributes
        become ragged, without their fillers and without the -1 of final arcs.
        """
        splits, old = host(self.map_splits), host(self.arc_map)
        new, count = rows_of(splits), len(splits) - 1
        scores = add_up(take(source.scores, old), new, count)
        result = Fsa._build(*self[:3], scores, source._is_vector)
        for name, value in source._attributes.items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                result._attributes[name] = add_up(take(value, old), new, count)
                continue
            ragged = _without_fillers(source, name)._rows(old)
            shape = RaggedShape._make([splits]).compose(ragged.shape).remove_axis(1)
            result._attributes[name] = RaggedTensor(shape, ragged.values)
        result._notes.update(source._notes)
        return result

    def pairing(self, a: Fsa, b: Fsa, is_vector: bool, skip: Collection[str] = ()) -> Fsa:
        """The graph, where each arc pairs one of `a`, by `arc_map`, with one of `b`, by `extra`.

        Scores add, as do floating-point attributes that both have; other per-arc attributes must be
        in only one. Of the remaining attributes, those of `a` win. Names in `skip` are left out.
        """
        map_a, map_b = host(self.arc_map), host(self.extra)
        scores = take(a.scores, map_a) + take(b.scores, map_b).to(a.device)
        result = Fsa._build(*self[:3], scores, is_vector)
        found = result._attributes
        for source, arc_map in ((a, map_a), (b, map_b)):
            for name in (name for name in source._attributes if name not in skip):
                value = _follow(source, name, arc_map, result).to(a.device)
                found[name] = _add(name, found[name], value) if name in found else value
        notes = (b._notes | a._notes).items()
        result._notes = {name: note for name, note in notes if name not in (*skip, *found)}
        return result


def _without_fillers(fsa: Fsa, name: str) -> RaggedTensor:
    """A ragged attribute as it is; an integer one with empty rows for fillers and the final -1."""
    value = fsa._attributes[name]
    if (ragged := as_ragged(name, value)) is value:
        return ragged
    return ragged._without((value == fsa.get_filler(name)) | ((fsa.labels == -1) & (value == -1)))


def _follow(source: Fsa, name: str, arc_map: np.ndarray, result: Fsa) -> Any:
    value = gather(source._attributes[name], arc_map, source.get_filler(name))
    if name != "aux_labels":
        return value
    # -1 marks the end of a path: a new final arc gets it, and one that is final no more loses it.
    final = result._arcs.numpy()[:, 2] == -1
    if isinstance(value, RaggedTensor):
        inner = torch.from_numpy(np.repeat(~final, np.diff(value._last))).to(value.device)
        stale = inner & (value.values == -1)
        return value._without(stale) if stale.any() else value
    stale = torch.from_numpy(~final).to(value.device) & (value == -1)
    fresh = torch.from_numpy(final & (arc_map < 0)).to(value.device)
    return value.masked_fill_(stale, 0).masked_fill_(fresh, -1)


def _add(name: str, first: Any, second: Any) -> torch.Tensor:
    if not all(torch.is_tensor(x) and x.is_floating_point() for x in (first, second)):
        raise ValueError(
            f"both graphs have {name}, and only floating-point tensors can be added; "
            "delete or rename it in one of them"
        )
    if first.shape != second.shape:
        raise ValueError(
            f"{name} has rows of shape {tuple(first.shape[1:])} in one graph "
            f"and {tuple(second.shape[1:])} in the other"
        )
    return first + second


def structure(fsa: Any, name: str = "fsa") -> Structure:
    """A caller's graphs, as the engine's algorithms take them."""
    return checked(name, fsa)._structure


def map_tensor(arc_map: np.ndarray, fsa: Fsa) -> torch.Tensor:
    """An arc map as callers get it."""
    return torch.from_numpy(arc_map).to(fsa.device, torch.int32)


def arc_limit(max_arcs: int | None, input_arcs: int) -> int:
    """How large a result may grow. The default refuses only what memory could hardly hold."""
    room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_PER_ARC
    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        room = min(room, cap // _CAPPED_BYTES_PER_ARC + _ARCS_PER_INPUT_ARC * input_arcs)
    return limit("max_arcs", max_arcs, room)


def paired(counts: dict[str, int]) -> np.ndarray:
    """For each result, a graph of each named operand. An operand with one graph is shared."""
    sizes = {name: count for name, count in counts.items() if count != 1}
    if len(set(sizes.values())) > 1:
        listing = " and ".join(f"{name} has {count}" for name, count in sizes.items())
        raise ValueError(f"the vectors must have the same number of graphs, or one, but {listing}")
    steps = np.array([count != 1 for count in counts.values()], np.int64)
    return np.outer(np.arange(max(sizes.values(), default=1)), steps)


def needs_gradient(value: PerArc) -> bool:
    return value.requires_grad and torch.is_grad_enabled()


def find_marks(fsa: Fsa) -> np.ndarray:
    """For each arc, the first arc with the same attributes, or -1 if they are all fillers.

    An algorithm that merges paths must keep apart those whose marks differ.
    """
    count = fsa.num_arcs
    if any(map(needs_gradient, fsa._attributes.values())):
        return np.arange(count)
    marked, kinds = np.zeros(count, bool), np.zeros(count, np.int64)
    first = np.zeros(1, np.int64)
    for name in fsa._attributes if count else ():
        present, keys = _keys(fsa, name)
        marked |= present
        _, first, kinds = np.unique(kinds * (2 * count + 1) + keys, True, True)
    return np.where(marked, first[kinds], -1)


def _keys(fsa: Fsa, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Where an attribute says anything, and keys up to 2 * num_arcs that tell its values apart."""
    value, count = fsa._attributes[name].detach(), fsa.num_arcs
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        rows = value.cpu().reshape(count, -1)
        distinct = rows.unique(return_inverse=True, dim=None if rows.shape[1] == 1 else 0)
        return (rows != 0).any(1).numpy(), distinct[1].flatten().numpy()
    ragged = _without_fillers(fsa, name).detach()
    splits = ragged.shape._splits[0]
    sizes = np.diff(splits)
    # Longer rows are rare enough to count as all different.
    keys = np.where(sizes == 0, 0, count + 1 + np.arange(count))
    if ragged.num_axes == 2:
        alone = ragged.values.cpu()[splits[:-1][sizes == 1]]
        keys[sizes == 1] = 1 + alone.unique(return_inverse=True)[1].numpy()
    return sizes > 0, keys
