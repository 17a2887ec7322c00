"""A graph as the columns of its text, and that text in the forms of k2 and OpenFst."""

from typing import NamedTuple

import numpy as np


class Graph(NamedTuple):
    """One graph, with its arcs in order of their source."""

    arcs: np.ndarray  # (num_arcs, 3): source, destination, label
    num_states: int
    scores: np.ndarray
    aux_labels: np.ndarray  # (num_arcs, any number)
    lists: list[list[list[int]]]  # for each ragged attribute, each arc's labels


def write(graph: Graph, openfst: bool) -> str:
    """Text that `Parser` reads back. A weight always looks like one, never like a label."""
    if graph.num_states == 0:
        return ""
    arcs = np.c_[graph.arcs, graph.aux_labels].tolist()
    weights = (0 - graph.scores if openfst else graph.scores).astype(str).tolist()
    # OpenFst's first line names the start state, so it needs one even if no arc leaves it.
    lines = ["0 Infinity"] if openfst and not (arcs and arcs[0][0] == 0) else []
    finals = set()
    for arc, weight, *lists in zip(arcs, weights, *graph.lists, strict=True):
        fields = [*arc, *(field for labels in lists for field in ("[", *labels, "]"))]
        if openfst and arc[2] == -1:
            if arc[0] in finals or any(max(labels, default=0) > 0 for labels in (arc[3:], *lists)):
                raise ValueError(
                    f"state {arc[0]} has several final arcs, or one with an aux label, "
                    "which OpenFst text cannot express"
                )
            finals.add(arc[0])
            fields = arc[:1]
        fields.append(weight.replace("inf", "Infinity") if openfst else weight)
        lines.append(" ".join(map(str, fields)))
    return "\n".join([*lines, ""] if openfst else [*lines, str(graph.num_states - 1), ""])
