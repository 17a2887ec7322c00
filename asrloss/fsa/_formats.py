"""Graphs as text, in the forms of k2 and OpenFst."""

import math
import re
from typing import NamedTuple

import numpy as np

from asrloss._text import parse_number, split_fields
from asrloss.fsa._validate import MAX_LABEL, check_arcs, state_limit

LIST = re.compile(r"\[([-0-9 \t]*)\]")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Graph(NamedTuple):
    """One graph, with its arcs in order of their source."""

    arcs: np.ndarray  # (num_arcs, 3): source, destination, label
    num_states: int
    scores: np.ndarray
    aux_labels: np.ndarray  # (num_arcs, any number)
    lists: list[list[list[int]]]  # for each ragged attribute, each arc's labels


class _Line(NamedTuple):
    """The fields of a line, which know where they came from when they are wrong."""

    prefix: str
    number: int
    fields: list[str]
    lists: list[list[str]]
    lists_at: int  # how many of the fields come before the first list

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

    def label(self, field: str, openfst: bool) -> int:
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


def parse(
    lines: list[str], prefix: str, num_aux: int | None, num_lists: int, openfst: bool
) -> Graph:
    """Read arcs with `num_aux` aux labels and `num_lists` lists. Errors start with `prefix`."""
    rows = [_split(prefix, i, line) for i, line in enumerate(lines, 1)]
    rows = [row for row in rows if row.fields]
    if not rows:
        arcs = np.zeros((0, 3 + (num_aux or 0)), np.int32)
        return Graph(arcs[:, :3], 0, np.zeros(0, np.float32), arcs[:, 3:], [[]] * num_lists)
    limit = state_limit(len(rows))
    start = rows[0].state(0, limit)
    arc_rows = [row for row in rows if len(row.fields) > 2]
    final_rows = [row for row in rows if len(row.fields) <= 2]
    if num_aux is None:
        num_aux = _count_aux_labels(arc_rows, openfst)

    table, lists = [], []
    for row in arc_rows:
        if len(row.fields) - num_aux not in (3, 4):
            kind = {0: "an acceptor", 1: "a transducer"}.get(num_aux, f"num_aux_labels={num_aux}")
            raise ValueError(
                f"{row}: an arc of {kind} has {3 + num_aux} or {4 + num_aux} fields, "
                f"not {len(row.fields)}"
            )
        if len(row.lists) != num_lists:
            raise ValueError(
                f"{row}: {len(row.lists)} lists in brackets, not {num_lists}; "
                "ragged_label_names must have a name for each"
            )
        if row.lists and row.lists_at != 3 + num_aux:
            raise ValueError(
                f"{row}: {3 + num_aux} fields must come before the lists, not {row.lists_at}"
            )
        states = row.state(0, limit), row.state(1, limit)
        table.append((*states, *(row.label(f, openfst) for f in row.fields[2 : 3 + num_aux])))
        lists.append([[row.label(f, False) for f in fields] for fields in row.lists])
    scores = [row.score(3 + num_aux, openfst) for row in arc_rows]

    if openfst:
        weights = _final_weights(final_rows, limit)
        final = 1 + max([*weights, *(max(arc[:2]) for arc in table)])
        weights = {state: score for state, score in weights.items() if score > -math.inf}
        table += [(state, final, *[-1] * (1 + num_aux)) for state in weights]
        lists += [[[]] * num_lists] * len(weights)
        scores += weights.values()
        arcs = np.array(table, np.int32).reshape(-1, 3 + num_aux)
        # As in k2, the start state and state 0 trade numbers.
        ends = arcs[:, :2]
        ends[:] = np.where(ends == start, 0, np.where(ends == 0, start, ends))
    else:
        final = _final_state(final_rows, rows[-1], limit)
        arcs = np.array(table, np.int32).reshape(-1, 3 + num_aux)
        check_arcs(arcs[:, :3], final, lambda i: str(arc_rows[i]))

    order = np.argsort(arcs[:, 0], kind="stable")
    ordered = [[lists[i][k] for i in order] for k in range(num_lists)]
    arcs = arcs[order]
    return Graph(arcs[:, :3], final + 1, np.array(scores, np.float32)[order], arcs[:, 3:], ordered)


def write(graph: Graph, openfst: bool) -> str:
    """Text that `parse` reads back. A weight always looks like one, never like a label."""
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


def _split(prefix: str, number: int, text: str) -> _Line:
    parts = [split_fields(part) for part in LIST.split(text)]
    fields = [field for part in parts[::2] for field in part]
    line = _Line(prefix, number, fields, parts[1::2], len(parts[0]))
    if line.lists and line.lists_at < 3:
        raise ValueError(f"{line}: a list in brackets can only follow the label of an arc")
    return line


def _is_natural(field: str) -> bool:
    return field.isascii() and field.isdigit() and len(field) < 20


def _count_aux_labels(rows: list[_Line], openfst: bool) -> int:
    if rows and rows[0].lists:
        return rows[0].lists_at - 3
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
