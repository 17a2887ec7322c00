"""Algorithms on the two sides of a transducer: its labels and its aux labels."""

from __future__ import annotations

from typing import Literal, overload

import numpy as np
import torch

from asrloss._arguments import choice
from asrloss.engine._runtime import native
from asrloss.fsa._attributes import OLDER_TABLES
from asrloss.fsa._checks import checked, name_arc
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.algorithms._structure import Output, map_tensor, structure
from asrloss.fsa.ragged._gather import host, rows_of, splits_of
from asrloss.fsa.ragged._tensor import RaggedTensor


def with_plain_outputs(name: str, fsa: Fsa) -> tuple[Fsa, np.ndarray, np.ndarray]:
    """An equivalent graph, its aux labels in a form that is valid for labels, and an arc map.

    An arc with several aux labels becomes a chain, as does a final arc with any but -1.
    """
    if "aux_labels" not in checked(name, fsa)._attributes:
        raise ValueError(
            f"{name} is an acceptor, with no aux_labels; to treat it as a transducer, "
            f"set {name}.aux_labels = {name}.labels.clone()"
        )
    graphs, aux = structure(fsa), fsa.aux_labels
    final = graphs.arcs[:, 2] == -1
    is_ragged = isinstance(aux, RaggedTensor)
    values = host(aux.values if is_ragged else aux)
    owners = rows_of(host(aux.shape.row_splits(1))) if is_ragged else np.arange(len(values))
    if (values < -1).any():
        i = int((values < -1).argmax())
        raise ValueError(f"{name}: {name_arc(fsa, owners[i])} has the aux label {values[i]}")
    if not is_ragged and (values[final] <= 0).all():
        return fsa, np.where(final, -1, np.maximum(values, 0)), owners
    kept = values > 0
    splits = splits_of(np.bincount(owners[kept], minlength=len(final)))
    output = Output(*native.fsa_expand(graphs, splits, values[kept]))
    return output.following(fsa), output.extra, output.arc_map


@overload
def invert(fsa: Fsa, ret_arc_map: Literal[False] = False) -> Fsa: ...
@overload
def invert(fsa: Fsa, ret_arc_map: Literal[True]) -> tuple[Fsa, torch.Tensor]: ...
def invert(fsa: Fsa, ret_arc_map: bool = False) -> Fsa | tuple[Fsa, torch.Tensor]:
    """Swap labels and aux labels.

    An arc with several aux labels becomes a chain. Its first arc has the score and attributes, and
    the others have -1 in the arc map. A top-sorted graph stays so.
    """
    plain, outputs, arc_map = with_plain_outputs("fsa", fsa)
    result = plain.clone() if plain is fsa else plain
    result.aux_labels = torch.from_numpy(outputs)
    result.invert_()
    return (result, map_tensor(arc_map, fsa)) if ret_arc_map else result


def project(fsa: Fsa, side: str = "input") -> Fsa:
    """The acceptor of a transducer's labels (`"input"`) or of its aux labels (`"output"`)."""
    is_output = choice("side", side, ("input", "output")) == "output"
    is_transducer = "aux_labels" in checked("fsa", fsa)._attributes
    result = invert(fsa) if is_output and is_transducer else fsa.clone()
    result._attributes.pop("aux_labels", None)
    for table in ("aux_labels_sym", OLDER_TABLES["aux_labels"]):
        result._notes.pop(table, None)
    return result
