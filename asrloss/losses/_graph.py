"""A criterion from the user's own graphs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from asrloss._arguments import Integers, describe, integer, scale
from asrloss.engine._devices import upload
from asrloss.engine._frames import Frames, Lengths, Scores
from asrloss.engine._score import Scored, Term, widen
from asrloss.engine._search import SearchGraph
from asrloss.fsa import ctc_graph, ctc_topo
from asrloss.fsa._checks import check_columns
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.algorithms._paths import shortest_path
from asrloss.fsa.dense._graph_score import lay_out
from asrloss.fsa.dense._search import NO_LIMIT, Beams, Search, build_lattice
from asrloss.lexicon._lexicon import Lexicon
from asrloss.losses.base._criterion import BaseCriterion
from asrloss.losses.base._graph_scores import OwnsGraphScores
from asrloss.losses.base._marked import marked_graphs
from asrloss.losses.base._registry import register
from asrloss.losses.base._targets import PreparedTargets, Targets, prepare
from asrloss.losses.base._topology import Topology, check_tokens, lexicon_tokens

_BEST_PATHS = Search(Beams(math.inf, 0, NO_LIMIT, 0.0))


class GraphLoss(OwnsGraphScores, BaseCriterion):
    """den_scale * log Z(denominator) - log Z(numerator(target)), or the second term alone.

    In both graphs every arc but the final ones takes a frame, and label l reads column l. They are
    made anew on each call, so their scores may be learned: the parameters of a module, or of a
    module's method, given as either argument become the criterion's, and so do a denominator's
    scores that are an `nn.Parameter`.

    Args:
        numerator: gives a target's graph. The target is a list of token ids; but a string for which
            the lexicon has a choice or a weight comes as an `Fsa` of its token sequences.
        denominator: a graph, or a module or function that gives one when called with no arguments.
            `decode` returns the `aux_labels` above 0 along its best path. They are the tokens
            for `BeamDecoder` too, as those of the numerators are for `align`.
        num_tokens: V, to refuse target ids outside 1..V. A lexicon has its own ids.
        num_outputs: the number of columns. By default, what the denominator reads, or else one more
            than the highest token id.
        den_scale: the weight of the denominator.
        reduction, zero_infinity, batch_first, lexicon: as for `CTCLoss`.
    """

    _GRAPHS = ("denominator",)

    numerator: Callable[[Any], Fsa]
    denominator: Fsa | Callable[[], Fsa] | None
    num_tokens: int | None
    den_scale: float
    _columns: int | None

    def __init__(
        self,
        numerator: Callable[[Any], Fsa],
        denominator: Fsa | Callable[[], Fsa] | None = None,
        *,
        num_tokens: int | None = None,
        num_outputs: int | None = None,
        den_scale: float = 1.0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        batch_first: bool = False,
        lexicon: Lexicon | None = None,
    ) -> None:
        super().__init__(reduction, zero_infinity, batch_first, lexicon)
        if not callable(numerator):
            raise TypeError(f"numerator must be a function of a target, not {describe(numerator)}")
        if not (isinstance(denominator, Fsa | None) or callable(denominator)):
            raise TypeError(
                f"denominator must be an Fsa, or a module or function that gives one, "
                f"not {describe(denominator)}"
            )
        self.numerator, self.denominator = numerator, denominator
        self.den_scale = scale("den_scale", den_scale)
        for name, function in (("numerator", numerator), ("denominator", denominator)):
            owner = getattr(function, "__self__", None)
            if isinstance(owner, torch.nn.Module) and owner not in self.modules():
                self.add_module(f"{name}_module", owner)
        self.num_tokens = None if num_tokens is None else integer("num_tokens", num_tokens, least=1)
        self._columns = None if num_outputs is None else integer("num_outputs", num_outputs, 1)
        self._tokens()  # a contradiction fails here, not later
        if isinstance(denominator, Fsa):
            self._denominator()

    @property
    def num_outputs(self) -> int | None:
        """The number of columns that the model must give; None if nothing tells."""
        with torch.no_grad():
            return self._columns or self._width(self._denominator())

    def _width(self, denominator: Fsa | None) -> int | None:
        ids = self._tokens() if denominator is None else denominator._arcs.numpy()[:, 2]
        return self._columns or (None if ids is None else int(np.max(ids, initial=0)) + 1)

    def _frames(self, scores: Scores, input_lengths: Lengths) -> Frames:
        """The width is checked with the denominator, which is then made only once for a call."""
        return Frames(scores, input_lengths, self.batch_first)

    def prepare(self, targets: Targets, target_lengths: Integers | None = None) -> PreparedTargets:
        """Check and spell the targets ahead of the call. Their graphs are made in the call."""
        prepared = prepare(targets, target_lengths, self.lexicon)
        self._check_ids(prepared)
        return prepared

    def _tokens(self) -> Sequence[int] | None:
        if "tokens" not in self._derived:
            tokens: Sequence[int] | None = None
            if self.num_tokens is not None:
                tokens = range(1, self.num_tokens + 1)
            if self.lexicon is not None:
                unused = None if 0 in self.lexicon._used_ids else 0
                tokens = lexicon_tokens(self.lexicon, self.num_tokens, unused)
            self._derived["tokens"] = tokens
        return self._derived["tokens"]

    def _check_ids(self, targets: PreparedTargets) -> None:
        tokens = self._tokens()
        check_tokens(targets, None if tokens is None else Topology("minimal", tokens))

    def _denominator(self) -> Fsa | None:
        graph = self._current("denominator")
        if graph is None:
            return None
        return _one_graph("denominator", graph if isinstance(graph, Fsa) else graph())

    def _denominator_for(self, columns: int) -> Fsa | None:
        graph = self._denominator()
        self._require_columns(columns, self._width(graph))
        if graph is not None:
            check_columns("denominator", graph, columns, "scores")
        return graph

    def _numerator(self, targets: PreparedTargets, n: int, columns: int) -> Fsa:
        where = f"numerator, for the target of utterance {n}"
        target = _target(targets, n)
        try:
            graph = self.numerator(target)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{where}, {describe(target)}: {error}") from error
        check_columns(where, _one_graph(where, graph), columns, "scores")
        return graph

    def _numerators(self, columns: int, targets: PreparedTargets) -> list[Fsa]:
        self._check_ids(targets)
        return [self._numerator(targets, n, columns) for n in range(len(targets))]

    def _terms_for(self, columns: int, targets: PreparedTargets) -> list[Term]:
        denominator = self._denominator_for(columns)
        graphs = self._numerators(columns, targets)
        scores = [widen(g.scores) for g in graphs] or [torch.zeros(0, device="cpu")]
        device = next((each.device for each in scores if not each.is_cpu), scores[0].device)
        # Not create_fsa_vec: the graphs' attributes, which need not agree, play no part.
        joined = Fsa._build(
            np.concatenate([np.zeros((0, 3), np.int32), *(g._arcs.numpy() for g in graphs)]),
            np.cumsum([0, *(g.num_arcs for g in graphs)]),
            [int(g._num_states[0]) for g in graphs],
            torch.cat([upload(each, device) for each in scores]),
            True,
        )
        terms = (g for g in (joined, denominator) if g is not None)
        return [Term(lay_out(g, len(targets)), g.scores) for g in terms]

    def _combine(self, scored: Scored, targets: PreparedTargets) -> torch.Tensor:
        losses = super()._combine(scored, targets)
        # A parameter that no graph of this batch uses still gets a gradient, or DDP would hang.
        return losses + sum(p.flatten()[:0].sum().to(losses.device) for p in self.parameters())

    def _example_targets(self) -> list[list[int]] | None:
        """For `gradcheck`: two targets, unless `decode` can find ones that are sure to do."""
        if hasattr(self._denominator(), "aux_labels"):
            return None
        tokens = self._tokens()
        first, last = (1, 2) if tokens is None else (tokens[0], tokens[-1])
        return [[first, last], [last]]

    def _transducer(self, columns: int) -> Fsa:
        graph = self._denominator_for(columns)
        if graph is None or not hasattr(graph, "aux_labels"):
            raise ValueError("decode needs a denominator with aux_labels, which name the tokens")
        return graph

    def _search_graph(self, columns: int) -> SearchGraph:
        return marked_graphs([self._transducer(columns)], shared=True)

    def _transcript_graphs(
        self, frames: Frames, targets: PreparedTargets
    ) -> tuple[Frames, SearchGraph]:
        self._require_columns(frames.columns, self.num_outputs)
        return frames, marked_graphs(self._numerators(frames.columns, targets), shared=False)

    def _gap_columns(self, columns: int) -> tuple[int, ...]:
        return (0,)

    def _best_tokens(self, frames: Frames) -> list[list[int]]:
        graph = self._transducer(frames.columns)
        paths = shortest_path(build_lattice(graph, frames, _BEST_PATHS), True)
        labels: Any = paths.aux_labels
        splits = paths._arc_splits
        if not isinstance(labels, torch.Tensor):
            labels, splits = labels.values, labels.shape.row_splits(1).cpu()[splits]
        return [row[row > 0].tolist() for row in labels.split(splits.diff().tolist())]

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}"


def _one_graph(what: str, graph: Any) -> Fsa:
    if not isinstance(graph, Fsa):
        raise TypeError(f"{what}: the result must be an Fsa, not {describe(graph)}")
    if len(graph._num_states) != 1:
        raise ValueError(f"{what}: one graph is needed, not a vector of {len(graph._num_states)}")
    return graph


def _target(targets: PreparedTargets, n: int) -> list[int] | Fsa:
    span = slice(*targets._splits[n : n + 2])
    if targets._weights is None:
        return targets._labels[span].tolist()
    arcs, weights = targets._labels[span].copy(), targets._weights[span].copy()
    final = int(arcs[:, 0].max(initial=0)) + 1
    arcs[arcs[:, 2] == -1, 1] = final
    if len(arcs) == final and not weights.any():  # one arc leaves each state
        return arcs[:-1, 2].tolist()
    return Fsa._from_arrays(arcs, final + 1, weights)


def _ctc_numerator(target: list[int]) -> Fsa:
    return ctc_graph([target])


def _example(num_tokens: int, **options: Any) -> GraphLoss:
    return GraphLoss(_ctc_numerator, ctc_topo(num_tokens), num_tokens=num_tokens, **options)


register("graph-loss", GraphLoss, keys={}, examples={"GraphLoss": _example}, trainable=False)
