"""Union, concatenation and closure."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from asrloss._arguments import describe
from asrloss.engine._runtime import native
from asrloss.fsa._attributes import agreed_notes
from asrloss.fsa._checks import checked
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.algorithms._structure import Output, paired, structure
from asrloss.fsa.ragged._gather import splits_of


def union(fsas: Fsa | Iterable[Fsa]) -> Fsa:
    """One graph with the paths of all those in a vector or a list."""
    vector = fsas if isinstance(fsas, Fsa) else Fsa.from_fsas(fsas)
    return Output(*native.fsa_union(structure(vector))).following(vector, is_vector=False)


def concat(fsas: Fsa | Iterable[Fsa], *others: Fsa) -> Fsa:
    """The graph of a path of each graph in turn: `concat(a, b, ...)` or `concat([a, b, ...])`.

    Vectors among them are concatenated graph by graph, and a single graph is shared. A vector
    given alone is taken as the list, as in `union`. Attributes combine as in `create_fsa_vec`.
    """
    if isinstance(fsas, Fsa) and not others:
        vector, rows, is_vector = fsas, np.arange(len(fsas._num_states))[None], False
    else:
        if not isinstance(fsas, Iterable if not others else Fsa):
            raise TypeError(f"concat takes graphs or one list of them, not {describe(fsas)}")
        listed = [fsas, *others] if isinstance(fsas, Fsa) else list(fsas)
        named = {f"fsas[{i}]": fsa for i, fsa in enumerate(listed)}
        counts = {name: len(checked(name, fsa)._num_states) for name, fsa in named.items()}
        rows = paired(counts) + splits_of(list(counts.values()))[:-1]
        members = [fsa.to(listed[0].device) for fsa in listed]
        vector = Fsa._join(members, (name for fsa in members for name in fsa._attributes))
        vector._notes = agreed_notes(members)
        is_vector = any(fsa._is_vector for fsa in members)
    return Output(*native.fsa_concat(structure(vector), rows.tolist())).following(vector, is_vector)


def closure(fsa: Fsa) -> Fsa:
    """The graph of any number of `fsa`'s paths in a row, none included."""
    return Output(*native.fsa_closure(structure(fsa))).following(fsa)
