"""An exact back-off bigram in as many arcs as it lists, for vocabularies too large to square."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from asrloss.engine._runtime import native
from asrloss.fsa import Fsa
from asrloss.lm._ngram import NGram

# A full bigram runs as a matrix product, in which an arc costs about this many times less.
_SPARSE_COST = 4
_ARCS_TO_BACK_OFF = 40  # for each token, through the topology's partial sums


class BackOffBigram:
    """An epsilon back-off graph that counts nothing twice.

    A listed pair can be read directly or after the back-off, and both ways end in one state. So
    the sum over paths is exact if the direct arc has only its surplus over the other way, and the
    best path is exact if the direct arc has its whole weight. Both need that no surplus is
    negative, which holds in an interpolated model.

    Attributes:
        graph: its labels are the token ids plus 1.
        labels, scores: each arc's token id, negative where it has none, and its whole weight.
        surplus: the scores under which sums are exact.
    """

    def __init__(self, graph: Fsa, surplus: torch.Tensor) -> None:
        self.graph, self.surplus = graph, surplus
        self.labels, self.scores = graph.labels - 1, graph.scores
        self._cache: dict[Any, Any] = {}

    @classmethod
    def of(cls, lm: NGram, symbols: Mapping[Any, int]) -> BackOffBigram | None:
        """None unless `lm` is a bigram for which this is exact, and cheaper than all pairs."""
        spare = len(symbols) * (len(symbols) // _SPARSE_COST - _ARCS_TO_BACK_OFF)
        if lm.order != 2 or spare <= 0:
            return None
        graph = lm.to_fsa("epsilon", symbols={name: k + 1 for name, k in symbols.items()})
        sources, destinations, labels = graph._arcs.numpy().T
        scores, backs_off = graph.scores.numpy(), labels == 0
        if graph.num_arcs > spare or not backs_off.any():
            return None
        back_off = np.full(int(graph._num_states[0]), -np.inf)
        back_off[sources[backs_off]] = scores[backs_off]
        lower = np.full(labels.max() + 2, -np.inf)  # the final arc's label, -1, is the last
        unigrams = sources == destinations[backs_off][0]
        lower[labels[unigrams]] = scores[unigrams]
        shared = back_off[sources] + lower[labels] - scores
        if (shared > 0).any():
            return None
        with np.errstate(divide="ignore"):
            return cls(graph, torch.from_numpy(scores + np.log(-np.expm1(shared))))

    def grammars(self) -> tuple[native.Grammar, native.Grammar]:
        """One for transcripts, backing off only where it must, with its scores; and `graph`."""
        compact = native.Grammar(self.graph._arcs.numpy(), int(self.graph._num_states[0]), True, 1)
        return compact.backing_off(self.graph.scores.numpy()), compact
