"""The states and arcs of graphs: the rules that they obey, and the properties that they have."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from asrloss.fsa import fsa_properties as bits
from asrloss.fsa.ragged._gather import rows_of, splits_of

MAX_LABEL = 2**31 - 1
# Scoring takes memory for every state number up to the largest, used or not.
_SPARE_STATES, _SPARE_STATES_IN_ALL = 100_000, 10_000_000


class Structure(NamedTuple):
    """Graphs without their scores and attributes, as the engine's algorithms take them."""

    arcs: np.ndarray
    arc_splits: np.ndarray
    num_states: np.ndarray
    is_vector: bool

    def check(self) -> None:
        arcs, graph = self.arcs, rows_of(self.arc_splits)
        check_arcs(arcs, self.num_states[graph] - 1, lambda i: f"arc {i}")
        unsorted = (arcs[1:, 0] < arcs[:-1, 0]) & (graph[1:] == graph[:-1])
        if unsorted.any():
            raise ValueError(f"arc {unsorted.argmax() + 1}: arcs must be in order of their source")

    def locate(self, arc: int) -> tuple[int, int]:
        """The graph that an arc is in, and its number there."""
        graph = int(np.searchsorted(self.arc_splits, arc, "right")) - 1
        return graph, arc - int(self.arc_splits[graph])

    def name_arc(self, arc: int) -> str:
        """An arc for an error message, numbered within its graph."""
        graph, number = self.locate(arc)
        prefix = f"graph {graph}: " if self.is_vector else ""
        return f"{prefix}arc {number}, from state {self.arcs[arc, 0]},"

    def number_states(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """With states numbered across the graphs: their splits, and each arc's two ends."""
        state_splits = splits_of(self.num_states)
        offsets = np.repeat(state_splits[:-1], np.diff(self.arc_splits))
        return state_splits, self.arcs[:, 0] + offsets, self.arcs[:, 1] + offsets

    def properties(self) -> int:
        state_splits, source, destination = self.number_states()
        labels, siblings = self.arcs[:, 2], np.diff(source) == 0
        label_step = np.diff(labels.astype(np.uint32).astype(np.int64))[siblings]
        destination_step = np.diff(destination)[siblings]

        has_arcs, moves = np.diff(self.arc_splits) > 0, source != destination
        entered, left = np.zeros((2, state_splits[-1]), bool)
        entered[destination[moves]] = entered[state_splits[:-1][has_arcs]] = True
        left[source[moves]] = left[state_splits[1:][has_arcs] - 1] = True

        tests = {
            bits.NONEMPTY: has_arcs,
            bits.TOPSORTED: destination >= source,
            bits.TOPSORTED_AND_ACYCLIC: destination > source,
            bits.ARC_SORTED: np.where(label_step == 0, destination_step, label_step) >= 0,
            bits.ARC_SORTED_AND_DETERMINISTIC: label_step > 0,
            bits.EPSILON_FREE: labels != 0,
            bits.ACCESSIBLE: entered,
            bits.COACCESSIBLE: left,
        }
        return bits.VALID + sum(bit for bit, holds in tests.items() if holds.all())


def state_limit(num_arcs: int) -> int:
    """The largest state number that a graph of this many arcs may use."""
    return 2 * num_arcs + _SPARE_STATES


def check_total_states(num_states: np.ndarray, num_arcs: int) -> None:
    """The same for a whole vector of graphs."""
    if (total := sum(num_states.tolist())) > 2 * num_arcs + _SPARE_STATES_IN_ALL:
        raise ValueError(f"{total} states are too many for {num_arcs} arcs")


def check_arcs(arcs: np.ndarray, final: int | np.ndarray, where: Callable[[int], str]) -> None:
    """Check rows of (source, destination, label); `where` names a row in the error.

    `final` is the final state: one number, or one for each arc.
    """
    source, destination, label = arcs.T
    rules = [
        ((source < 0) | (destination < 0), "names a negative state"),
        (
            (source > final) | (destination > final),
            "names a state above the final state, which must have the largest number",
        ),
        (source == final, "leaves the final state"),
        (label < -1, "has a label below -1"),
        ((label == -1) & (destination != final), "has label -1 but does not enter the final state"),
        ((label != -1) & (destination == final), "enters the final state, so it needs label -1"),
    ]
    for broken, cause in rules:
        if broken.any():
            i = int(broken.argmax())
            raise ValueError(
                f"{where(i)}: the arc {source[i]} -> {destination[i]} with label {label[i]} {cause}"
            )
