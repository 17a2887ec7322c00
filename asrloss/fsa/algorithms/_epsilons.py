"""Adding and removing arcs with label 0."""

from __future__ import annotations

from typing import Literal, overload

import torch

from asrloss.engine._runtime import native
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.algorithms._arc_maps import gather
from asrloss.fsa.algorithms._epsilon_sums import EpsilonSums
from asrloss.fsa.algorithms._marks import find_marks
from asrloss.fsa.algorithms._structure import Output, arc_limit, host_scores, map_tensor, structure


@overload
def add_epsilon_self_loops(fsa: Fsa, ret_arc_map: Literal[False] = False) -> Fsa: ...
@overload
def add_epsilon_self_loops(fsa: Fsa, ret_arc_map: Literal[True]) -> tuple[Fsa, torch.Tensor]: ...
def add_epsilon_self_loops(fsa: Fsa, ret_arc_map: bool = False) -> Fsa | tuple[Fsa, torch.Tensor]:
    """Give each state but the final one a first arc to itself, with label 0 and score 0."""
    output = Output(*native.fsa_add_epsilon_self_loops(structure(fsa)))
    result = output.following(fsa)
    return (result, map_tensor(output.arc_map, fsa)) if ret_arc_map else result


def remove_epsilon_self_loops(fsa: Fsa) -> Fsa:
    """Drop each arc with label 0 from a state to itself, whatever its score and attributes."""
    return Output(*native.fsa_remove_epsilon_self_loops(structure(fsa))).following(fsa)


def remove_epsilon(fsa: Fsa, *, log_semiring: bool = False, max_arcs: int | None = None) -> Fsa:
    """A connected graph without label 0, in which each label sequence keeps its best score.

    Each new arc is an old one with the best path of epsilons before it. Floating-point attributes
    are summed along that path; integer ones, such as `aux_labels`, become ragged, without fillers.
    No cycle of epsilons may score above 0.

    Args:
        log_semiring: keep each sequence's sum over paths instead, and its gradient. Paths of
            epsilons share an arc only if their attributes agree. The cycles of epsilons through a
            state must have probability below 1, and no attributes.
        max_arcs: as for `intersect`.
    """
    result = _remove(fsa, log_semiring, max_arcs)
    if "aux_labels" in result._attributes:
        result.aux_labels = result.aux_labels.remove_values_eq(0)
    return result


def remove_epsilon_and_add_self_loops(
    fsa: Fsa, remove_filler: bool = True, *, log_semiring: bool = False, max_arcs: int | None = None
) -> Fsa:
    """`remove_epsilon`, if there are any, and then `add_epsilon_self_loops`.

    Args:
        remove_filler: whether attributes that become ragged lose their fillers.
    """
    if (structure(fsa).arcs[:, 2] != 0).all():
        return add_epsilon_self_loops(fsa)
    if not remove_filler:
        fsa = fsa.clone()
        for name, value in list(fsa._attributes.items()):
            if isinstance(value, torch.Tensor) and not value.is_floating_point():
                fsa.convert_attr_to_ragged_(name, remove_eps=False)
    return add_epsilon_self_loops(_remove(fsa, log_semiring, max_arcs))


def _remove(fsa: Fsa, log_semiring: bool, max_arcs: int | None) -> Fsa:
    graphs = structure(fsa)
    most = arc_limit(max_arcs, fsa.num_arcs)
    if not log_semiring:
        return Output(*native.fsa_remove_epsilon(graphs, host_scores(fsa), most)).summing(fsa)
    arrays, sums = native.fsa_remove_epsilon_log(graphs, find_marks(fsa), most)
    output = Output(*arrays)
    result = output.summing(fsa)
    scores = EpsilonSums(*sums).evaluate(fsa, output.arc_splits) + gather(fsa.scores, output.extra)
    result.scores = scores.to(fsa.scores.dtype)
    return result
