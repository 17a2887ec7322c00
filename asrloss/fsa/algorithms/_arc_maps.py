"""Graphs made from others: scores and attributes follow a map from each new arc to old ones.

In a map, -1 means no arc. It gives a score of 0, an attribute's filler, or an empty ragged row.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from asrloss.fsa import _attributes
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.ragged._gather import add_up, host, rows_of, take
from asrloss.fsa.ragged._shape import RaggedShape
from asrloss.fsa.ragged._tensor import RaggedTensor


def gather(values: Any, arc_map: Any, filler: float = 0) -> Any:
    """The rows of a tensor or ragged tensor that `arc_map` names."""
    return _attributes.gather(values, host(arc_map), filler)


def derive(
    source: Fsa,
    arcs: Any,
    arc_splits: Any,
    num_states: Any,
    arc_map: Any,
    *,
    is_vector: bool | None = None,
) -> Fsa:
    """A graph each of whose arcs stands for at most one of `source`."""
    arc_map = host(arc_map)
    is_vector = source._is_vector if is_vector is None else is_vector
    result = Fsa._build(arcs, arc_splits, num_states, take(source.scores, arc_map), is_vector)
    for name in source._attributes:
        result._attributes[name] = _follow(source, name, arc_map, result)
    result._notes.update(source._notes)
    return result


def derive_ragged(
    source: Fsa,
    arcs: Any,
    arc_splits: Any,
    num_states: Any,
    map_splits: Any,
    map_values: Any,
    *,
    is_vector: bool | None = None,
) -> Fsa:
    """A graph each of whose arcs stands for a sequence of arcs of `source`.

    Scores and floating-point attributes are summed, and ragged ones joined. Integer attributes
    become ragged, without their fillers and without the -1 of final arcs.
    """
    splits, old = host(map_splits), host(map_values)
    new, count = rows_of(splits), len(splits) - 1
    is_vector = source._is_vector if is_vector is None else is_vector
    scores = add_up(take(source.scores, old), new, count)
    result = Fsa._build(arcs, arc_splits, num_states, scores, is_vector)
    for name, value in source._attributes.items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            result._attributes[name] = add_up(take(value, old), new, count)
            continue
        ragged = _attributes.as_ragged(name, value)
        if ragged is not value:
            ends = (source.labels == -1) & (value == -1)
            ragged = ragged._without(ends | (value == source.get_filler(name)))
        ragged = ragged._rows(old)
        shape = RaggedShape._make([splits]).compose(ragged.shape).remove_axis(1)
        result._attributes[name] = RaggedTensor(shape, ragged.values)
    result._notes.update(source._notes)
    return result


def derive_binary(
    a: Fsa,
    b: Fsa,
    arcs: Any,
    arc_splits: Any,
    num_states: Any,
    map_a: Any,
    map_b: Any,
    *,
    is_vector: bool,
    skip: Collection[str] = (),
) -> Fsa:
    """A graph, on the device of `a`, each of whose arcs stands for one of `a` and one of `b`.

    Scores add, as do floating-point attributes that both have; other per-arc attributes must be
    in only one. Of the remaining attributes, those of `a` win. Names in `skip` are left out.
    """
    map_a, map_b = host(map_a), host(map_b)
    scores = take(a.scores, map_a) + take(b.scores, map_b).to(a.device)
    result = Fsa._build(arcs, arc_splits, num_states, scores, is_vector)
    for source, arc_map in ((a, map_a), (b, map_b)):
        for name in source._attributes:
            if name in skip:
                continue
            value = _follow(source, name, arc_map, result).to(a.device)
            if name in result._attributes:
                value = _add(name, result._attributes[name], value)
            result._attributes[name] = value
    for name, note in (b._notes | a._notes).items():
        if name not in skip and name not in result._attributes:
            result._notes[name] = note
    return result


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


def _follow(source: Fsa, name: str, arc_map: np.ndarray, result: Fsa) -> Any:
    value = _attributes.gather(source._attributes[name], arc_map, source.get_filler(name))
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
