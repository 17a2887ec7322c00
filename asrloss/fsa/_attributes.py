"""How attributes are combined when graphs are put in one vector, and when they are renamed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from asrloss._arguments import describe
from asrloss.fsa._storage import PerArc, Storage
from asrloss.fsa.ragged._gather import take
from asrloss.fsa.ragged._tensor import RaggedTensor

# What older releases of k2 call `labels_sym` and `aux_labels_sym`.
OLDER_TABLES = {"labels": "symbols", "aux_labels": "aux_symbols"}


def gather(values: Any, index: np.ndarray, filler: float = 0) -> Any:
    """Rows of a tensor or ragged tensor; at -1, `filler` or an empty row."""
    return values._rows(index) if isinstance(values, RaggedTensor) else take(values, index, filler)


def as_ragged(name: str, value: PerArc) -> RaggedTensor:
    """Each element as a row of its own."""
    if isinstance(value, RaggedTensor):
        return value
    if value.ndim != 1:
        raise ValueError(f"{name} must have one axis to become ragged, but is {describe(value)}")
    return RaggedTensor._from_splits(np.arange(len(value) + 1), value)


def join(name: str, members: Sequence[Storage]) -> PerArc:
    """An attribute of some of `members`, for the arcs of them all."""
    model = next(member for member in members if name in member._attributes)
    filler = model.get_filler(name)
    parts = []
    for member in members:
        if name in member._attributes:
            parts.append(member._attributes[name])
        elif name == "aux_labels":
            parts.append(member.labels)
        else:
            absent = np.full(member.num_arcs, -1)
            parts.append(gather(model._attributes[name].detach(), absent, filler))
    if any(isinstance(part, RaggedTensor) for part in parts):
        parts = [
            p if isinstance(p, RaggedTensor) else as_ragged(name, p).remove_values_eq(filler)
            for p in parts
        ]
        kinds = [f"{part.num_axes} axes" for part in parts]
    else:
        kinds = [f"rows of shape {tuple(part.shape[1:])}" for part in parts]
    for i, part in enumerate(parts):
        kinds[i] += " of floats" if part.dtype.is_floating_point else " of integers"
        if kinds[i] != kinds[0]:
            raise ValueError(f"{name} has {kinds[i]} in graph {i}, but {kinds[0]} in graph 0")
    return RaggedTensor.cat(parts) if isinstance(parts[0], RaggedTensor) else torch.cat(parts)


def agreed_notes(members: Sequence[Storage]) -> dict[str, Any]:
    """The attributes that are not per arc, which must be equal wherever they are set."""
    notes: dict[str, Any] = {}
    for i, member in enumerate(members):
        for name, value in member._notes.items():
            first = notes.setdefault(name, value)
            if first is not value and not np.all(first == value):
                raise ValueError(f"fsas[{i}].{name} differs from that of an earlier graph")
    return notes


def rename_notes(notes: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """`notes` with those that belong to a renamed attribute, as `labels_sym` does, renamed too."""
    kept, moved = {}, {}
    for note, value in notes.items():
        old = next((name for name in names if _belongs(note, name)), None)
        if old is None:
            if not any(_belongs(note, name) for name in names.values()):
                kept[note] = value
        elif note in OLDER_TABLES.values():
            moved[OLDER_TABLES.get(names[old], f"{names[old]}_sym")] = value
        else:
            moved[names[old] + note.removeprefix(old)] = value
    return kept | moved


def _belongs(note: str, attribute: str) -> bool:
    return note.startswith(f"{attribute}_") or note == OLDER_TABLES.get(attribute)
