"""Graphs as text, in the forms of k2 and OpenFst."""

import math
from typing import NamedTuple

import numpy as np

from asrloss._text import parse_number, split_fields
from asrloss.fsa._validate import MAX_LABEL, check_arcs, state_limit

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Graph(NamedTuple):
    """One graph, with its arcs in order of their source."""

    arcs: np.ndarray  # (num_arcs, 3): source, destination, label
    num_states: int
    scores: np.ndarray
    aux_labels: np.ndarray | None


class _Line(NamedTuple):
    """The fields of a line, which know where they came from when they are wrong."""

    prefix: str
    number: int
    fields: list[str]

    def __str__(self) -> str:
        return f"{self.prefix}line {self.number}"

    def state(self, column: int, limit: int) -> int:
        field = self.fields[column]
        if not _is_natural(field):
            raise ValueError(f"{self}: {field!r} is not a state number")
        if int(field) > limit:
            raise ValueError(
                f"{self}: state {field} is too large for a graph of this size (the limit is "
                f"{limit}); number the states from 0 without gaps"
            )
        return int(field)

    def label(self, column: int, openfst: bool) -> int:
        field = self.fields[column]
        if (_is_natural(field) and int(field) <= MAX_LABEL) or (field == "-1" and not openfst):
            return int(field)
        hint = ""
        if field == "-1":
            hint = "; text with -1 labels is in k2's form, which Fsa.from_str reads"
        elif parse_number(field) is None:
            hint = "; replace symbols by their ids"
        lowest = 0 if openfst else -1
        raise ValueError(
            f"{self}: label {field!r} is not an integer from {lowest} to {MAX_LABEL}{hint}"
        )

    def score(self, column: int, openfst: bool) -> float:
        if column >= len(self.fields):
            return 0.0
        field = self.fields[column]
        value = parse_number(field)
        if value is None:
            raise ValueError(f"{self}: weight {field!r} is not a number")
        score = 0.0 - value if openfst else value
        if score > _FLOAT32_MAX:
            raise ValueError(f"{self}: weight {field!r} would be a score of +inf")
        return score if score >= -_FLOAT32_MAX else -math.inf


def parse(lines: list[str], prefix: str, num_aux: int | None, openfst: bool) -> Graph:
    """Read a graph with `num_aux` aux labels an arc. Error messages start with `prefix`."""
    rows = [_Line(prefix, i, f) for i, f in enumerate(map(split_fields, lines), 1) if f]
    if not rows:
        aux = np.zeros(0, np.int32) if num_aux else None
        return Graph(np.zeros((0, 3), np.int32), 0, np.zeros(0, np.float32), aux)
    limit = state_limit(len(rows))
    start = rows[0].state(0, limit)
    arc_rows = [row for row in rows if len(row.fields) > 2]
    final_rows = [row for row in rows if len(row.fields) <= 2]
    if num_aux is None:
        num_aux = _count_aux_labels(arc_rows, openfst)

    table = []
    for row in arc_rows:
        if len(row.fields) - num_aux not in (3, 4):
            kind = "a transducer" if num_aux else "an acceptor"
            raise ValueError(
                f"{row}: an arc of {kind} has {3 + num_aux} or {4 + num_aux} fields, "
                f"not {len(row.fields)}"
            )
        aux_label = row.label(3, openfst) if num_aux else 0
        table.append((row.state(0, limit), row.state(1, limit), row.label(2, openfst), aux_label))
    scores = [row.score(3 + num_aux, openfst) for row in arc_rows]

    if openfst:
        weights = _final_weights(final_rows, limit)
        final = 1 + max([*weights, *(max(arc[:2]) for arc in table)])
        weights = {state: score for state, score in weights.items() if score > -math.inf}
        table += [(state, final, -1, -1) for state in weights]
        scores += weights.values()
        arcs = np.array(table, np.int32).reshape(-1, 4)
        # As in k2, the start state and state 0 trade numbers.
        states = arcs[:, :2]
        states[:] = np.where(states == start, 0, np.where(states == 0, start, states))
    else:
        final = _final_state(final_rows, rows[-1], limit)
        arcs = np.array(table, np.int32).reshape(-1, 4)
        check_arcs(arcs[:, :3], final, lambda i: str(arc_rows[i]))

    order = np.argsort(arcs[:, 0], kind="stable")
    aux = arcs[order, 3] if num_aux else None
    return Graph(arcs[order, :3], final + 1, np.array(scores, np.float32)[order], aux)


def write(graph: Graph, openfst: bool) -> str:
    """Text that `parse` reads back. A weight always looks like one, never like a label."""
    if graph.num_states == 0:
        return ""
    arcs = graph.arcs if graph.aux_labels is None else np.c_[graph.arcs, graph.aux_labels]
    weights = (0 - graph.scores if openfst else graph.scores).astype(str).tolist()
    if not openfst:
        lines = [" ".join(map(str, [*a, w])) for a, w in zip(arcs.tolist(), weights, strict=True)]
        return "\n".join([*lines, str(graph.num_states - 1), ""])

    # The first line names the start state, so it needs one even if no arc leaves it.
    lines = [] if len(arcs) and arcs[0, 0] == 0 else ["0 Infinity"]
    finals = set()
    for arc, weight in zip(arcs.tolist(), weights, strict=True):
        if arc[2] == -1:
            if arc[0] in finals or max(arc[3:], default=-1) > 0:
                raise ValueError(
                    f"state {arc[0]} has several final arcs, or one with an aux label, "
                    "which OpenFst text cannot express"
                )
            finals.add(arc[0])
            arc = arc[:1]
        lines.append(" ".join(map(str, [*arc, weight.replace("inf", "Infinity")])))
    return "\n".join([*lines, ""])


def _is_natural(field: str) -> bool:
    return field.isascii() and field.isdigit() and len(field) < 20


def _count_aux_labels(rows: list[_Line], openfst: bool) -> int:
    widths = {len(row.fields) for row in rows}
    if widths != {4}:
        return int(max(widths, default=3) > 4)
    if openfst:
        ambiguous = all(_is_natural(row.fields[3]) for row in rows)
    else:
        # k2 assumes an acceptor, and so do we unless the last column has every mark of aux labels.
        ambiguous = {row.fields[2] == "-1" for row in rows} == {True, False} and all(
            last == "-1" if label == "-1" else _is_natural(last)
            for label, last in (row.fields[2:] for row in rows)
        )
    if ambiguous:
        raise ValueError(
            f"{rows[0]}: the fourth field, {rows[0].fields[3]!r}, can be a weight or an output "
            "label, as on every other line; pass acceptor=True for weights or acceptor=False "
            "for labels"
        )
    return 0


def _final_weights(rows: list[_Line], limit: int) -> dict[int, float]:
    weights: dict[int, float] = {}
    for row in rows:
        state, score = row.state(0, limit), row.score(1, openfst=True)
        if weights.setdefault(state, score) != score:
            raise ValueError(f"{row}: state {state} already has another final weight")
    return weights


def _final_state(rows: list[_Line], last: _Line, limit: int) -> int:
    if not rows:
        raise ValueError(f"{last}: the text ends without a line that holds the final state alone")
    for row in rows:
        state = row.state(0, limit)
        if row is not rows[0] or len(row.fields) > 1:
            raise ValueError(
                f"{row}: k2's form has one final state, alone on its line; "
                "for several or weighted final states use Fsa.from_openfst"
            )
        if state == 0:
            raise ValueError(f"{row}: state 0 is the start state and cannot be the final state")
    return state
