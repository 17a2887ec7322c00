"""Checks of a caller's graphs, and how their errors name an arc."""

from typing import Any

import numpy as np

from asrloss._arguments import describe
from asrloss.fsa._fsa import Fsa


def checked(name: str, fsa: Any) -> Fsa:
    if not isinstance(fsa, Fsa):
        raise TypeError(f"{name} must be an Fsa, not {describe(fsa)}")
    return fsa


def check_one_graph(name: str, graph: Any) -> None:
    if len(checked(name, graph)._num_states) != 1:
        raise ValueError(f"{name} must be one graph, not a vector of {len(graph._num_states)}")


def highest_label(graphs: Fsa) -> int:
    return graphs._cached("highest label", lambda g: int(g.arcs[:, 2].max(initial=-1)))


def locate_highest_label(graphs: Fsa) -> tuple[int, int]:
    """The first graph that has the highest label, and the number of that arc in it."""
    return _locate(graphs, int(graphs._arcs.numpy()[:, 2].argmax()))


def check_columns(name: str, graphs: Fsa, columns: int, scores_name: str) -> None:
    if (highest := highest_label(graphs)) >= columns:
        graph, arc = locate_highest_label(graphs)
        raise ValueError(
            f"{name}: arc {arc} of graph {graph} has label {highest}, "
            f"but {scores_name} has only {columns} classes"
        )


def name_arc(fsa: Fsa, arc: int) -> str:
    """An arc for an error message, numbered within its graph."""
    graph, number = _locate(fsa, arc)
    prefix = f"graph {graph}: " if fsa._is_vector else ""
    return f"{prefix}arc {number}, from state {int(fsa._arcs[arc, 0])},"


def _locate(fsa: Fsa, arc: int) -> tuple[int, int]:
    """The graph that an arc of a vector is in, and its number there."""
    splits = fsa._arc_splits.numpy()
    graph = int(np.searchsorted(splits, arc, "right")) - 1
    return graph, arc - int(splits[graph])
