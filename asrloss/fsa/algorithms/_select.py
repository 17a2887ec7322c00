"""Choosing and joining the graphs of vectors, and choosing the rows of tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from asrloss._arguments import describe
from asrloss.fsa import ragged
from asrloss.fsa._checks import checked
from asrloss.fsa._fsa import Fsa, graphs_of
from asrloss.fsa.algorithms._arc_maps import derive
from asrloss.fsa.ragged._gather import checked_index, select_rows, take
from asrloss.fsa.ragged._tensor import RaggedTensor


def create_fsa_vec(fsas: Iterable[Fsa]) -> Fsa:
    """Join single graphs into a vector; the same as `Fsa.from_fsas`."""
    return Fsa.from_fsas(fsas)


def cat(srcs: Iterable[Fsa]) -> Fsa:
    """Join vectors into one.

    It has the per-arc attributes that all of them have, and the first value of each other one.
    """
    members = graphs_of("srcs", srcs, vectors=True)
    names = (name for member in members[:1] for name in member._attributes)
    vector = Fsa._join(members, (n for n in names if all(n in m._attributes for m in members)))
    for member in reversed(members):
        vector._notes.update(member._notes)
    return vector


def index_fsa(src: Fsa, indexes: torch.Tensor) -> Fsa:
    """The vector of the graphs of `src` that `indexes` names; -1 names an empty graph."""
    if not checked("src", src)._is_vector:
        raise ValueError("src is a single graph; create_fsa_vec([src]) makes a vector of it")
    chosen = checked_index("indexes", indexes, src.shape[0])
    arc_splits, arc_map = select_rows(src._arc_splits.numpy(), chosen)
    num_states = np.append(src._num_states.numpy(), 0)[chosen]
    return derive(src, src._arcs.numpy()[arc_map], arc_splits, num_states, arc_map)


def index_select(src: torch.Tensor, index: torch.Tensor, default_value: float = 0) -> torch.Tensor:
    """`src[index]`, with `default_value` where the index is -1. Its gradient is repeatable."""
    if not isinstance(src, torch.Tensor) or src.ndim == 0:
        raise TypeError(f"src must be a tensor with at least one axis, not {describe(src)}")
    return take(src, checked_index("index", index, len(src)), default_value)


def index(src: Fsa | torch.Tensor | RaggedTensor, indexes: Any) -> Any:
    """The graphs of a vector, or the rows of a tensor or ragged tensor, that `indexes` names.

    With ragged `indexes`, the rows named by each of its innermost lists are joined, or summed if
    they are a floating-point tensor's.
    """
    if isinstance(src, Fsa):
        return index_fsa(src, indexes)
    if not isinstance(indexes, RaggedTensor):
        return (
            src.index(indexes)[0] if isinstance(src, RaggedTensor) else index_select(src, indexes)
        )
    if isinstance(src, RaggedTensor):
        return src.index(indexes).remove_axis(indexes.num_axes - 1)
    chosen = ragged.index(src, indexes)
    return chosen.sum() if src.is_floating_point() else chosen
