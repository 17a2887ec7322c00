"""Intersection and composition."""

from __future__ import annotations

from typing import Any, Literal, overload

import numpy as np
import torch

from asrloss._arguments import describe
from asrloss.engine._runtime import native
from asrloss.fsa._attributes import OLDER_TABLES
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.algorithms._arc_maps import derive_binary, gather
from asrloss.fsa.algorithms._sides import with_plain_outputs
from asrloss.fsa.algorithms._structure import (
    Output,
    Structure,
    arc_limit,
    map_tensor,
    paired,
    structure,
)
from asrloss.fsa.ragged._gather import checked_index

WithMaps = tuple[Fsa, torch.Tensor, torch.Tensor]


@overload
def intersect(
    a_fsa: Fsa,
    b_fsa: Fsa,
    treat_epsilons_specially: bool = True,
    ret_arc_maps: Literal[False] = False,
    *,
    max_arcs: int | None = None,
) -> Fsa: ...
@overload
def intersect(
    a_fsa: Fsa,
    b_fsa: Fsa,
    treat_epsilons_specially: bool = True,
    *,
    ret_arc_maps: Literal[True],
    max_arcs: int | None = None,
) -> WithMaps: ...
def intersect(
    a_fsa: Fsa,
    b_fsa: Fsa,
    treat_epsilons_specially: bool = True,
    ret_arc_maps: bool = False,
    *,
    max_arcs: int | None = None,
) -> Fsa | WithMaps:
    """One path for each pair of paths with the same labels, at the sum of their scores.

    The graphs need not be sorted. Vectors are paired graph by graph, and a single graph is shared.
    The result may have dead ends, which `connect` removes.

    Args:
        treat_epsilons_specially: whether label 0 reads nothing, or is a label like any other.
        ret_arc_maps: also return each arc's place in `a_fsa` and in `b_fsa`, or -1.
        max_arcs: a larger result is a ValueError. By default, about as many as the machine's
            memory can hold.
    """
    a, b = structure(a_fsa, "a_fsa"), structure(b_fsa, "b_fsa")
    output = _match(a, b, treat_epsilons_specially, max_arcs)
    return _deliver(a_fsa, b_fsa, output, a.is_vector or b.is_vector, ret_arc_maps)


@overload
def intersect_device(
    a_fsas: Fsa,
    b_fsas: Fsa,
    b_to_a_map: torch.Tensor,
    sorted_match_a: bool = False,
    ret_arc_maps: Literal[False] = False,
    *,
    max_arcs: int | None = None,
) -> Fsa: ...
@overload
def intersect_device(
    a_fsas: Fsa,
    b_fsas: Fsa,
    b_to_a_map: torch.Tensor,
    sorted_match_a: bool = False,
    *,
    ret_arc_maps: Literal[True],
    max_arcs: int | None = None,
) -> WithMaps: ...
def intersect_device(
    a_fsas: Fsa,
    b_fsas: Fsa,
    b_to_a_map: torch.Tensor,
    sorted_match_a: bool = False,
    ret_arc_maps: bool = False,
    *,
    max_arcs: int | None = None,
) -> Fsa | WithMaps:
    """The vector of `a_fsas[b_to_a_map[i]]` intersected with `b_fsas[i]`; 0 is an ordinary label.

    `sorted_match_a` is k2's choice of method, and changes nothing here.
    """
    a, b = structure(a_fsas, "a_fsas"), structure(b_fsas, "b_fsas")
    chosen = checked_index("b_to_a_map", b_to_a_map, len(a.num_states), least=0)
    if len(chosen) != len(b.num_states):
        raise ValueError(
            f"b_to_a_map has {len(chosen)} entries for the {len(b.num_states)} graphs of b_fsas"
        )
    output = _match(a, b, False, max_arcs, np.c_[chosen, np.arange(len(chosen))])
    return _deliver(a_fsas, b_fsas, output, True, ret_arc_maps)


def compose(
    a_fsa: Fsa,
    b_fsa: Fsa,
    treat_epsilons_specially: bool = True,
    inner_labels: str | None = None,
    *,
    max_arcs: int | None = None,
) -> Fsa:
    """As `intersect`, but matching the aux labels of `a_fsa` with the labels of `b_fsa`.

    The result has the labels of `a_fsa` and the aux labels of `b_fsa`, or its labels if it is an
    acceptor. The aux labels of either may be ragged.

    Args:
        inner_labels: the name of an attribute to keep the matched labels in.
    """
    _check_name(inner_labels)
    a_fsa, outputs, _ = with_plain_outputs("a_fsa", a_fsa)
    a, b = structure(a_fsa), structure(b_fsa, "b_fsa")
    inverted = a.arcs.copy()
    inverted[:, 2] = outputs
    output = _match(a._replace(arcs=inverted), b, treat_epsilons_specially, max_arcs)

    matched = torch.from_numpy(output.arcs[:, 2].copy())
    output.arcs[:, 2] = np.append(a.arcs[:, 2], np.int32(0))[output.arc_map]  # -1 takes the 0
    b_side = "aux_labels" if "aux_labels" in b_fsa._attributes else "labels"
    tables = {
        "labels_sym": a_fsa._notes.get("labels_sym"),
        "aux_labels_sym": b_fsa._notes.get(f"{b_side}_sym"),
        OLDER_TABLES["labels"]: a_fsa._notes.get(OLDER_TABLES["labels"]),
        OLDER_TABLES["aux_labels"]: b_fsa._notes.get(OLDER_TABLES[b_side]),
    }
    skip = ["aux_labels", *tables, *([inner_labels] if inner_labels else [])]
    is_vector = a.is_vector or b.is_vector
    result = derive_binary(
        a_fsa, b_fsa, *output[:3], output.arc_map, output.extra, is_vector=is_vector, skip=skip
    )
    result.aux_labels = gather(getattr(b_fsa, b_side), output.extra)
    if inner_labels is not None:
        setattr(result, inner_labels, matched)
        inner = a_fsa._notes.get("aux_labels_sym", b_fsa._notes.get("labels_sym"))
        tables[f"{inner_labels}_sym"] = inner
    result._notes.update({name: table for name, table in tables.items() if table is not None})
    return result


def _check_name(name: Any) -> None:
    if name is None:
        return
    if not isinstance(name, str):
        raise TypeError(f"inner_labels must be the name of an attribute, not {describe(name)}")
    if name in ("", "aux_labels") or name.startswith("_") or hasattr(Fsa, name):
        raise ValueError(f"inner_labels cannot be {name!r}: that name is not free for an attribute")


def _match(
    a: Structure,
    b: Structure,
    epsilon_is_special: bool,
    max_arcs: int | None,
    pairs: np.ndarray | None = None,
) -> Output:
    if pairs is None:
        pairs = paired({"a_fsa": len(a.num_states), "b_fsa": len(b.num_states)})
    sizes = np.diff(a.arc_splits)[pairs[:, 0]] + np.diff(b.arc_splits)[pairs[:, 1]]
    most = arc_limit(max_arcs, int(sizes.sum()))
    return Output(*native.fsa_intersect(a, b, pairs.tolist(), bool(epsilon_is_special), most))


def _deliver(a: Fsa, b: Fsa, output: Output, is_vector: bool, with_maps: bool) -> Fsa | WithMaps:
    result = derive_binary(a, b, *output[:3], output.arc_map, output.extra, is_vector=is_vector)
    if not with_maps:
        return result
    return result, map_tensor(output.arc_map, result), map_tensor(output.extra, result)
