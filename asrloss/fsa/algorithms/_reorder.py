"""Algorithms that put a graph's arcs in another order, or drop some."""

from __future__ import annotations

from typing import Literal, overload

import numpy as np
import torch

from asrloss.engine._runtime import native
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.algorithms._structure import Output, map_tensor, structure
from asrloss.fsa.ragged._gather import host, rows_of, take
from asrloss.fsa.ragged._tensor import RaggedTensor


@overload
def arc_sort(fsa: Fsa, ret_arc_map: Literal[False] = False) -> Fsa: ...
@overload
def arc_sort(fsa: Fsa, ret_arc_map: Literal[True]) -> tuple[Fsa, torch.Tensor]: ...
def arc_sort(fsa: Fsa, ret_arc_map: bool = False) -> Fsa | tuple[Fsa, torch.Tensor]:
    """Order each state's arcs by label, with -1 last, and then by destination.

    A graph that is in order is returned itself. The arc map has the old place of each arc.
    """
    output = Output(*native.fsa_arc_sort(structure(fsa)))
    result = output.following(fsa) if (np.diff(output.arc_map) < 0).any() else fsa
    return (result, map_tensor(output.arc_map, fsa)) if ret_arc_map else result


def top_sort(fsa: Fsa) -> Fsa:
    """Renumber the states so that no arc leads to a lower one. The only cycles may be self-loops.

    The states that the start does not reach are dropped if they would make that impossible.
    """
    return Output(*native.fsa_top_sort(structure(fsa))).following(fsa)


def connect(fsa: Fsa) -> Fsa:
    """Keep what is on a path from the start to the final state, in its order.

    With no such path the result has no states. A graph that loses nothing is returned itself.
    """
    graphs = structure(fsa)
    output = Output(*native.fsa_connect(graphs))
    return fsa if np.array_equal(output.num_states, graphs.num_states) else output.following(fsa)


def reverse(fsa: Fsa) -> Fsa:
    """The graph of each path read backwards. The rows of ragged attributes are reversed too."""
    result = Output(*native.fsa_reverse(structure(fsa))).following(fsa)
    for name, value in list(result._attributes.items()):
        if isinstance(value, RaggedTensor) and value.num_axes == 2:
            splits = host(value.shape.row_splits(1))
            mirrored = (splits[:-1] + splits[1:] - 1)[rows_of(splits)] - np.arange(splits[-1])
            setattr(result, name, RaggedTensor(value.shape, take(value.values, mirrored)))
    return result
