"""Which of the properties in `fsa_properties` a graph has."""

import numpy as np

from asrloss.fsa import fsa_properties as bits
from asrloss.fsa._storage import Storage
from asrloss.fsa.ragged._gather import rows_of, splits_of


def find_properties(fsa: Storage) -> int:
    arcs, arc_splits = fsa._arcs.numpy(), fsa._arc_splits.numpy()
    first_state = splits_of(fsa._num_states.numpy())
    offset = first_state[rows_of(arc_splits)]
    source, destination = arcs[:, 0] + offset, arcs[:, 1] + offset
    siblings = np.diff(source) == 0
    label_step = np.diff(arcs[:, 2].astype(np.uint32).astype(np.int64))[siblings]
    destination_step = np.diff(destination)[siblings]

    has_arcs, moves = np.diff(arc_splits) > 0, source != destination
    entered, left = np.zeros((2, first_state[-1]), bool)
    entered[destination[moves]] = entered[first_state[:-1][has_arcs]] = True
    left[source[moves]] = left[first_state[1:][has_arcs] - 1] = True

    tests = {
        bits.NONEMPTY: has_arcs,
        bits.TOPSORTED: destination >= source,
        bits.TOPSORTED_AND_ACYCLIC: destination > source,
        bits.ARC_SORTED: np.where(label_step == 0, destination_step, label_step) >= 0,
        bits.ARC_SORTED_AND_DETERMINISTIC: label_step > 0,
        bits.EPSILON_FREE: arcs[:, 2] != 0,
        bits.ACCESSIBLE: entered,
        bits.COACCESSIBLE: left,
    }
    return bits.VALID + sum(bit for bit, holds in tests.items() if holds.all())
