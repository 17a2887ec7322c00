"""Checks of a caller's graphs."""

from typing import Any

import numpy as np

from asrloss._arguments import instance
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.ragged._gather import checked_index


def checked(name: str, fsa: Any) -> Fsa:
    return instance(name, fsa, Fsa, "an Fsa")


def check_one_graph(name: str, graph: Any) -> None:
    if len(checked(name, graph)._num_states) != 1:
        raise ValueError(f"{name} must be one graph, not a vector of {len(graph._num_states)}")


def graph_map(name: str, values: Any, size: int, graphs_name: str, graphs: Fsa) -> np.ndarray:
    """A caller's index below `size` for each of `graphs`."""
    chosen, count = checked_index(name, values, size, least=0), len(graphs._num_states)
    if len(chosen) != count:
        raise ValueError(
            f"{name} has {len(chosen)} entries for the {count} graphs of {graphs_name}"
        )
    return chosen


def highest_label(graphs: Fsa) -> int:
    return graphs._cached("highest label", lambda g: int(g.arcs[:, 2].max(initial=-1)))


def locate_highest_label(graphs: Fsa) -> tuple[int, int]:
    """The first graph that has the highest label, and the number of that arc in it."""
    return graphs._structure.locate(int(graphs._arcs.numpy()[:, 2].argmax()))


def check_classes(name: str, graphs: Fsa, classes: int, scores_name: str) -> None:
    if (highest := highest_label(graphs)) >= classes:
        graph, arc = locate_highest_label(graphs)
        raise ValueError(
            f"{name}: arc {arc} of graph {graph} has label {highest}, "
            f"but {scores_name} has only {classes} classes"
        )
