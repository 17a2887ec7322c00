"""Lattice-free maximum mutual information."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from asrloss._arguments import Integers, choice, describe, integer, scale
from asrloss.engine._frames import Frames
from asrloss.engine._runtime import native
from asrloss.engine._score import Scored, Term, posteriors, score, widen
from asrloss.engine._search import SearchGraph
from asrloss.fsa import Fsa, ctc_topo
from asrloss.fsa._checks import check_one_graph, highest_label, locate_highest_label
from asrloss.fsa.dense._graph_score import lay_out
from asrloss.lexicon._lexicon import Lexicon
from asrloss.lm._back_off import BackOffBigram
from asrloss.lm._bigram import LearnedBigram, bigram_graph
from asrloss.lm._ngram import NGram
from asrloss.losses import _token_model
from asrloss.losses._token_model import TokenModel
from asrloss.losses.base._criterion import Criterion
from asrloss.losses.base._frame_terms import beside, cross_entropy, half_squares, sum_frames
from asrloss.losses.base._graph_scores import OwnsGraphScores
from asrloss.losses.base._registry import register
from asrloss.losses.base._spans import Timer
from asrloss.losses.base._targets import PreparedTargets, Targets, prepare_graphs
from asrloss.losses.base._topology import TOPOLOGIES, TokenGraph, Topology, ctc_topology


class LFMMILoss(OwnsGraphScores, Criterion):
    """den_scale * log Z(topology o lm) - log Z(topology o lm o transcript).

    The lm's weights are in both terms and the lexicon's in the numerator only, so the loss is
    never negative at `den_scale=1`, unless it is boosted or has open ends or ready-made graphs.
    Besides the usual targets, a call takes ready-made numerators: a list or vector of `Fsa`.

    Args:
        lm: a model of token sequences: an `NGram`, a `LearnedBigram` (the default) or an `Fsa`,
            in which label 0 is epsilon unless 0 is a token's id. An `NGram` over strings takes
            their ids from the lexicon.
        num_tokens: V, the number of tokens without the blank, if neither lexicon nor lm tells.
        den_scale: the weight of the denominator.
        biphones: give each token other columns after each token, and at the start.
        denominator: a ready-made graph over columns, in place of topology o lm. There is then no
            lm by default, and none is needed, nor are tokens, if the targets are graphs too.
        label_offset: for ready-made graphs, as in `graph_score`; 1 for Kaldi's.
        leaky_hmm: between frames, the denominator may jump to any state, at this times the state's
            usual occupancy.
        open_ends: the denominator starts in any state, at its usual occupancy, and ends in any.
        boost: the denominator reads the scores less this times the numerator's posteriors, which
            are detached.
        xent_regularize: the weight of the cross-entropy from those detached posteriors to the
            softmax of the scores.
        xent_head: double `num_outputs`, and take that softmax of the second half of the columns.
        l2_regularize: the weight of half the sum of the squared scores.
        blank, topology, reduction, zero_infinity, batch_first, lexicon: as for `CTCLoss`.

    Attributes:
        lm_scores, denominator_scores: the scores of that `Fsa`, if they are an `nn.Parameter`.
    """

    _GRAPHS = ("lm", "denominator")

    lm: TokenModel | None
    num_tokens: int | None
    blank: int
    topology: str
    den_scale: float

    # The defaults of `_set_options`.
    denominator: Fsa | None = None
    label_offset = 0
    leaky_hmm = boost = xent_regularize = l2_regularize = 0.0
    biphones = open_ends = xent_head = False

    def __init__(
        self,
        lm: TokenModel | None = None,
        *,
        num_tokens: int | None = None,
        blank: int = 0,
        topology: str = "standard",
        den_scale: float = 1.0,
        biphones: bool = False,
        denominator: Fsa | None = None,
        label_offset: int = 0,
        leaky_hmm: float = 0.0,
        open_ends: bool = False,
        boost: float = 0.0,
        xent_regularize: float = 0.0,
        xent_head: bool = False,
        l2_regularize: float = 0.0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        batch_first: bool = False,
        lexicon: Lexicon | None = None,
    ) -> None:
        super().__init__(reduction, zero_infinity, batch_first, lexicon)
        if not isinstance(lm, TokenModel | None):
            raise TypeError(f"lm must be an NGram, a LearnedBigram or an Fsa, not {describe(lm)}")
        if isinstance(lm, Fsa):
            check_one_graph("lm", lm)
        if denominator is not None:
            check_one_graph("denominator", denominator)
        self.den_scale = scale("den_scale", den_scale)
        self.blank = integer("blank", blank)
        self.topology = choice("topology", topology, TOPOLOGIES)
        self.num_tokens = None if num_tokens is None else integer("num_tokens", num_tokens, least=1)
        self._set_options(
            biphones=bool(biphones),
            denominator=denominator,
            label_offset=integer("label_offset", label_offset),
            leaky_hmm=scale("leaky_hmm", leaky_hmm),
            open_ends=bool(open_ends),
            boost=scale("boost", boost),
            xent_regularize=scale("xent_regularize", xent_regularize),
            xent_head=bool(xent_head),
            l2_regularize=scale("l2_regularize", l2_regularize),
        )
        if num_tokens is None and lexicon is None and lm is not None:
            self.num_tokens = _token_model.count_tokens(lm, 0 if topology == "chain" else blank)
        if self._knows_tokens():
            self.num_tokens = len(self._topology.tokens)
        elif denominator is None:
            raise ValueError("LFMMILoss needs an lm, a lexicon, num_tokens or a denominator")
        if lm is None and denominator is None:
            lm = LearnedBigram(len(self._topology.tokens))
        self.lm = lm
        graph, scores = self._language_model()  # bad graphs fail here, not later
        if graph is not None:
            self._topology.denominator(graph)
        self._denominator_term(graph, scores)
        if graph is not None and isinstance(lm, NGram):
            _token_model.warn_of_missing_tokens(graph.labels, self._topology, lexicon)

    def _knows_tokens(self) -> bool:
        return self.num_tokens is not None or self.lexicon is not None

    @property
    def num_outputs(self) -> int:
        """The number of columns that the model must give."""
        return self._num_classes() * (2 if self.xent_head else 1)

    def _num_classes(self) -> int:
        own = self._topology.num_outputs if self._knows_tokens() else 0
        if self.denominator is None:
            return own
        return max(own, highest_label(self.denominator) - self.label_offset + 1)

    def _make_topology(self) -> Topology:
        if not self._knows_tokens():
            raise ValueError(
                "this LFMMILoss has only a denominator, so its targets must be graphs; for tokens, "
                "and to decode, give it lexicon=, num_tokens= or lm="
            )
        topology = ctc_topology(self.topology, self.blank, self.num_tokens, self.lexicon)
        return topology.with_biphones() if self.biphones else topology

    def prepare(self, targets: Targets, target_lengths: Integers | None = None) -> PreparedTargets:
        """Do ahead of the call, in a `DataLoader` worker say, the work that needs no scores."""
        graphs = prepare_graphs(targets, target_lengths)
        return super().prepare(targets, target_lengths) if graphs is None else graphs

    def _prepare(self, targets: Targets, target_lengths: Integers | None) -> PreparedTargets:
        graphs = prepare_graphs(targets, target_lengths)
        return super()._prepare(targets, target_lengths) if graphs is None else graphs

    def _language_model(self) -> tuple[TokenGraph | None, torch.Tensor | None]:
        """The lm's graph, and the present scores of its arcs."""
        lm = self._current("lm")
        if lm is None or isinstance(lm, Fsa):
            return lm, None if lm is None else widen(lm.scores)
        topology = self._topology
        if isinstance(lm, LearnedBigram) and lm.scores.shape != (len(topology.tokens) + 1,) * 2:
            raise ValueError(
                f"lm is a bigram over {len(lm.scores) - 1} tokens, "
                f"but the criterion's num_tokens is {len(topology.tokens)}"
            )
        if "lm" not in self._derived:
            # Whatever mode the module is made in, a later call must be able to train with this.
            with torch.inference_mode(False), torch.device("cpu"):
                self._derived["lm"] = (
                    _token_model.ngram_graph(lm, topology, self.lexicon)
                    if isinstance(lm, NGram)
                    else bigram_graph(topology.tokens)
                )
        graph = self._derived["lm"]
        return graph, lm._arc_scores() if isinstance(lm, LearnedBigram) else widen(graph.scores)

    def _terms_for(self, columns: int, targets: PreparedTargets) -> list[Term]:
        graph, scores = self._language_model()
        if targets._graphs is None and (len(targets) or self._knows_tokens()):
            numerator = Term(self._topology.numerators(targets, graph), scores)
        else:
            graphs = Fsa.from_fsas([]) if targets._graphs is None else targets._graphs
            numerator = self._ready_made_numerators(graphs)
        return [numerator, self._denominator_term(graph, scores)]

    def _ready_made_numerators(self, graphs: Fsa) -> Term:
        classes, highest = self._num_classes(), highest_label(graphs)
        if highest - self.label_offset >= classes:
            n, _ = locate_highest_label(graphs)
            raise ValueError(
                f"targets, utterance {n}: label {highest} is past the {classes} columns of "
                f"this LFMMILoss, at label_offset={self.label_offset}"
            )
        with _naming("targets"):
            return Term(lay_out(graphs, len(graphs._num_states), self.label_offset), graphs.scores)

    def _denominator_term(self, graph: TokenGraph | None, scores: torch.Tensor | None) -> Term:
        if self.denominator is not None:
            with _naming("denominator"):
                graphs = lay_out(self.denominator, 0, self.label_offset)
            return self._with_leak(Term(graphs, self._current("denominator").scores), "denominator")
        if isinstance(graph, BackOffBigram):
            scores = graph.surplus
        elif isinstance(self.lm, LearnedBigram) and not self.lm.discriminative:
            scores = self._detached("lm", scores)
        term = Term(self._topology.denominator(graph), scores)
        return self._with_leak(term, "lm")

    def _with_leak(self, term: Term, name: str) -> Term:
        if not (self.leaky_hmm or self.open_ends) or term.parameters is None:
            return term
        key = term.graphs, self.leaky_hmm, self.open_ends
        known, graphs = self._derived.get("leaky", (None, None))
        if known != key:
            # What is learned counts as it was at first, so that all copies have the same leak.
            first = self._first_scores(name)
            weights = term.parameters.detach() if first is None else first
            if isinstance(getattr(self, name), LearnedBigram):
                weights = torch.full(
                    weights.shape, -math.log(len(weights)) / 2, dtype=torch.float64, device="cpu"
                )
            with _naming("leaky_hmm and open_ends"):
                graphs = term.graphs.with_leak(
                    weights.cpu().double().contiguous().numpy(), *key[1:]
                )
            self._derived["leaky"] = key, graphs
        return Term(graphs, term.parameters)

    def _has_frame_terms(self) -> bool:
        return bool(self.boost or self.xent_regularize or self.l2_regularize)

    def _factors(self, targets: PreparedTargets) -> tuple[float, ...] | None:
        plain = targets._graphs is None and not self._has_frame_terms()
        # A caller may have assigned a tensor to `den_scale`, which needs autograd's own product.
        return (-1.0, self.den_scale) if plain and type(self.den_scale) is float else None

    def _losses(self, frames: Frames, targets: PreparedTargets) -> tuple[torch.Tensor, Scored]:
        learned = isinstance(self.lm, LearnedBigram) and self.lm.scores.requires_grad
        if learned and targets._graphs is not None:
            raise ValueError(
                "targets are graphs, which cannot train a LearnedBigram, since its weights are "
                "not in them; give LFMMILoss a fixed lm, or a denominator and no lm"
            )
        if not self._has_frame_terms():
            return super()._losses(frames, targets)
        numerator, denominator = self._terms_for(frames.columns, targets)
        frames, classes = frames.padded(), self._num_classes()
        outputs = frames.with_scores(frames.scores[:, :, :classes])
        if self.boost or self.xent_regularize:
            best = outputs.scores.detach().amax(2, keepdim=True).nan_to_num(0, 0, 0)
            wanted = self._detached("posteriors", posteriors(outputs, numerator, levels=best))
        if self.boost:
            # Each frame's best comes out first, or a large offset would round the boost away.
            boosted = outputs.with_scores(outputs.scores - best - self.boost * wanted)
            scored = beside(score(outputs, [numerator], levels=best), score(boosted, [denominator]))
        else:
            scored = score(outputs, [numerator, denominator])
        losses, penalties = self._combine(scored, targets), []
        if self.xent_regularize:
            head = frames.scores[:, :, classes : 2 * classes] if self.xent_head else outputs.scores
            penalties.append(self.xent_regularize * cross_entropy(head, wanted))
        if self.l2_regularize:
            penalties.append(self.l2_regularize * half_squares(outputs.scores))
        if not penalties:
            return losses, scored
        gains = sum_frames(frames, -sum(penalties[1:], penalties[0]))
        # A penalty on a mask can be too large for the type of the loss, with every status OK.
        return losses - gains.totals[0], scored.merge(gains)._replace(all_well=False)

    def _is_never_negative(self, targets: PreparedTargets) -> bool:
        is_ready_made = self.denominator is not None or targets._graphs is not None
        return not (is_ready_made or self.boost or self.open_ends)

    def _search_space(self, topology: Topology) -> Term:
        graph, scores = self._language_model()
        if graph is not None or self.denominator is None:
            return Term(topology.denominator(graph), scores)
        # The denominator stands for the lm, and the topology tells the tokens of its paths.
        ready = self._current("denominator")
        key = "search", topology, self.label_offset
        if (graphs := (cache := self.denominator._cache).get(key)) is None:
            arcs, num_states = ready._arcs.numpy(), int(ready._num_states[0])
            grammar = native.Grammar(arcs, num_states, self.label_offset > 0, self.label_offset)
            graphs = cache[key] = native.within_frame_grammar(topology.denominator(), grammar)
        return Term(graphs, ready.scores)

    def _search_graph(self, columns: int) -> SearchGraph:
        if self.biphones:  # a token after itself has another node, which "apart" would not notice
            return SearchGraph(Term(self._topology_for(columns).denominator()))
        return super()._search_graph(columns)

    def _own_search_graph(self, columns: int) -> SearchGraph:
        return SearchGraph(self._search_space(self._topology), vocabulary=self._topology.tokens)

    def _gap_columns(self, columns: int) -> tuple[int, ...]:
        return super()._gap_columns(columns) if self._knows_tokens() else ()

    def _timer(self, scores: torch.Tensor) -> Timer:
        own = scores[:, : self._num_classes()] if self.xent_head else scores
        return Timer(own, self._gap_columns(scores.shape[1]))

    def _detached(self, name: str, value: Any) -> torch.Tensor:
        held = self._derived.get("held")
        if held is None or not torch.is_grad_enabled():
            return value.detach()
        return held.setdefault(name, value.detach().clone())


@contextmanager
def _naming(argument: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{argument}: {str(error).removeprefix('graphs, ')}") from None


def _example_with_trigram(num_tokens: int, **options: Any) -> LFMMILoss:
    text = torch.randint(1, num_tokens, (8, 12), generator=torch.Generator().manual_seed(0))
    return LFMMILoss(NGram.estimate([*text.tolist(), [num_tokens]], 3), **options)


register(
    "lfmmi",
    LFMMILoss,
    keys={
        "topology": {"choices": TOPOLOGIES},
        "den_scale": {"ge": 0},
        "biphones": {},
        "label_offset": {"ge": 0},
        "leaky_hmm": {"ge": 0},
        "open_ends": {},
        "boost": {"ge": 0},
        "xent_regularize": {"ge": 0},
        "xent_head": {},
        "l2_regularize": {"ge": 0},
    },
    examples={
        "LF-MMI": {},
        "LF-MMI, modified": {"topology": "modified"},
        "LF-MMI, chain": {"topology": "chain"},
        "LF-MMI, generative bigram": lambda num_tokens, **options: LFMMILoss(
            LearnedBigram(num_tokens, discriminative=False), **options
        ),
        "LF-MMI, trigram": _example_with_trigram,
        "LF-MMI, biphones": {"topology": "chain", "biphones": True},
        "LF-MMI, ready-made graph": lambda num_tokens, **options: LFMMILoss(
            denominator=ctc_topo(num_tokens), num_tokens=num_tokens, **options
        ),
        "LF-MMI, leaky HMM": {"leaky_hmm": 0.1, "open_ends": True},
        "LF-MMI, boosted": {"boost": 0.5},
        "LF-MMI, cross-entropy": {"xent_regularize": 0.1},
        "LF-MMI, L2": {"l2_regularize": 1e-3},
    },
    skip={"LF-MMI, L2": ["float32, huge masks"]},  # Their squares overflow float32.
)
