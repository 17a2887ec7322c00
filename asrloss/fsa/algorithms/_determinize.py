"""Determinization in the tropical semiring."""

from __future__ import annotations

import enum

import numpy as np
import torch

from asrloss._arguments import describe, limit
from asrloss.engine._runtime import native
from asrloss.fsa import fsa_properties
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.algorithms._marks import find_marks, needs_gradient
from asrloss.fsa.algorithms._structure import Output, host_scores, structure

_STEPS = 5_000_000
_STEPS_PER_ARC = 50
# Leftover scores closer than this count as equal, or rounding could keep cycles from closing.
_RESOLUTION = {torch.float32: 2.0**-20, torch.float64: 2.0**-40}


class DeterminizeWeightPushingType(enum.Enum):
    """Where along a path `determinize` puts its score. The path's total is the same with each."""

    kTropicalWeightPushing = 0
    kLogWeightPushing = 1
    kNoWeightPushing = 2


_Pushing = DeterminizeWeightPushingType


def determinize(
    fsa: Fsa,
    weight_pushing_type: DeterminizeWeightPushingType = _Pushing.kNoWeightPushing,
    *,
    max_steps: int | None = None,
) -> Fsa:
    """An arc-sorted graph with one path for each label sequence, at its best score.

    Label 0 is a label like any other. A path has the attributes of the best path that it replaces,
    and its gradient goes to that path; integer attributes become ragged. A graph that is sorted
    and deterministic is returned itself.

    Args:
        weight_pushing_type: an arc scores the best, or with `kLogWeightPushing` the log-sum, of
            what the paths that it stands for have not yet paid. With `kNoWeightPushing` and
            scores that require grad, it scores just the old arcs that those paths all begin with.
        max_steps: the work allowed for each graph, in old arcs followed, before a ValueError. Some
            cyclic graphs need infinitely many. By default 5 million, plus 50 for each arc.
    """
    graphs = structure(fsa)
    if not isinstance(weight_pushing_type, _Pushing):
        raise TypeError(
            "weight_pushing_type must be a DeterminizeWeightPushingType, "
            f"not {describe(weight_pushing_type)}"
        )
    largest = int(np.diff(graphs.arc_splits).max(initial=0))
    max_steps = limit("max_steps", max_steps, _STEPS + _STEPS_PER_ARC * largest)
    if fsa.properties & fsa_properties.ARC_SORTED_AND_DETERMINISTIC:
        return fsa

    # Paths that merely tie must stay apart if each arc is to get its own gradient.
    tracked = needs_gradient(fsa.scores)
    pushes_sums = weight_pushing_type is _Pushing.kLogWeightPushing
    arrays, paid = native.fsa_determinize(
        graphs,
        host_scores(fsa),
        np.arange(fsa.num_arcs) if tracked else find_marks(fsa),
        _RESOLUTION[fsa.scores.dtype],
        native.Semiring.log if pushes_sums else native.Semiring.tropical,
        max_steps,
    )
    result = Output(*arrays).summing(fsa)
    pushed = torch.from_numpy(paid).to(fsa.scores)
    if not tracked:
        result.scores = pushed
    elif weight_pushing_type is not _Pushing.kNoWeightPushing:
        # What pushing moves cancels along every whole path, so it needs no gradient.
        result.scores = pushed + (result.scores - result.scores.detach())
    return result
