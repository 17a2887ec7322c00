"""A loss that sums over every way to write a text in word pieces."""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from asrloss._arguments import Integers, choice, describe, integer
from asrloss._module import derived
from asrloss.engine._devices import to_float64, upload
from asrloss.engine._frames import Frames
from asrloss.engine._runtime import native
from asrloss.engine._score import Graphs
from asrloss.engine._search import SearchGraph
from asrloss.fsa._checks import check_one_graph, highest_label
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.dense._graph_score import lay_out
from asrloss.lexicon._lexicon import Lexicon
from asrloss.lexicon._spellers import Dictionary
from asrloss.losses._pieces import PieceSet
from asrloss.losses.base._compiler import Compiler
from asrloss.losses.base._criterion import Criterion, SignedGraphs
from asrloss.losses.base._outputs import Outputs
from asrloss.losses.base._registry import register
from asrloss.losses.base._targets import PreparedTargets, Targets
from asrloss.losses.base._topology import Topology

_MOST_TRANSITIONS = 2**26


class WordPieceLoss(Criterion, compiles=True):
    """A loss that lets the model choose how a text divides into pieces (Hannun et al., 2020).

        loss = -log sum over the text's splits into pieces, and their alignments a, of exp score(a)

    The scores are (T, N, C) log-probabilities; `forward` lists the other forms of the call.
    Piece i reads class i and lasts a frame or more; a blank is the last class. Ids, as targets
    and from `decode`, are those of pieces. A target of ids stands for the text that they spell.

    Args:
        pieces: distinct strings. With a lexicon, each is a sequence of its tokens instead, the
            text is what the lexicon spells, and ids are the lexicon's.
        blank: "none", "optional", or "forced" before, between and after the pieces.
        allow_repeats: count each way to divide a run between equal neighbours. Without it they
            need a blank between them, which must be "optional"; with that blank it is the default.
        ngram: the order of learned transitions between the classes of frames.
        transitions: or else their graph, in which label l is class l - 1, and arcs labelled 0
            take no frame. With either, the loss is normalised by the transitions' total.
        word_prefix: what the pieces write before each word in place of a space between words,
            such as SentencePiece's "\\u2581".
        reduction, zero_infinity, batch_first, lexicon: as for `CTCLoss`.

    Attributes:
        transition_scores: zero at first, or None. For a graph, it is added to the arcs' scores.
            For `ngram`, it has a row for each history, shortest first, with a score for each
            next class and then for the end.

    Example:
        >>> criterion = asrloss.WordPieceLoss(["a", "b", "ab"], blank="none", reduction="sum")
        >>> criterion(torch.zeros(2, 3), "ab")  # -log 2, for the frames a b and ab ab
        tensor(-0.6931)
    """

    transition_scores: torch.nn.Parameter | None
    _names: Any

    def __init__(
        self,
        pieces: Sequence[Sequence[str]],
        blank: str = "optional",
        allow_repeats: bool | None = None,
        ngram: int = 0,
        transitions: Fsa | None = None,
        *,
        word_prefix: str | None = None,
        reduction: str = "mean",
        zero_infinity: bool = False,
        batch_first: bool = False,
        lexicon: Lexicon | None = None,
    ) -> None:
        super().__init__(reduction, zero_infinity, batch_first, lexicon)
        self.blank = blank
        self.allow_repeats = blank != "optional" if allow_repeats is None else bool(allow_repeats)
        self._names, self._word_prefix = pieces, word_prefix
        self._names = self._piece_set.names
        self._ngram = integer("ngram", ngram)
        self._transitions = None if transitions is None else self._checked(transitions)
        graph = self._graph()
        self.register_parameter("transition_scores", None)
        if graph is not None:
            table = torch.zeros(graph.num_arcs)
            self.transition_scores = torch.nn.Parameter(
                table.reshape(-1, self.num_outputs + 1) if ngram else table
            )

    @property
    def pieces(self) -> tuple[Sequence[str], ...]:
        """Each class's piece: a string, or with a lexicon a tuple of its tokens."""
        return self._names

    @property
    def num_outputs(self) -> int:
        """The number of classes that the model must give."""
        return len(self._names) + (self.blank != "none")

    def graphs(self, frames: Frames, targets: PreparedTargets) -> SignedGraphs:
        yield -1.0, (numerators := self._numerators(targets, as_units=False))
        if (graph := self._graph()) is not None:
            batch, holds = lay_out(graph, 0, 1), not self.allow_repeats or self.blank == "forced"
            yield 1.0, Graphs(batch, numerators.parameters, holds_numerator=holds)

    def search_graph(self, frames: Frames, purpose: str) -> SearchGraph:
        # With repeats the graph is smaller and has the same best path, for a run wins ties whole.
        is_plain = self._graph() is None and self.lexicon is None
        repeats = self.allow_repeats or is_plain or purpose == "best path"
        graphs = Graphs(self._any_sequence(repeats), self._arc_scores())
        return SearchGraph(graphs, repeats="graph" if repeats == self.allow_repeats else "apart")

    def _alignment_graphs(self, frames: Frames, targets: PreparedTargets) -> SearchGraph:
        return SearchGraph(self._numerators(targets, as_units=self.lexicon is not None))

    def _prepare(self, targets: Targets, target_lengths: Integers | None) -> PreparedTargets:
        return self._piece_set.prepare(targets, target_lengths)

    def _compiler(self, as_units: bool = False) -> Compiler:
        return self._compiler_for(self._piece_set, self.allow_repeats, as_units)

    @derived
    def _compiler_for(self, pieces: PieceSet, repeats: bool, as_units: bool) -> Compiler:
        return Compiler(_splits, pieces, repeats, self._grammar(), as_units)

    def _outputs(self) -> Outputs:
        topology = Topology("asg", range(len(self._names)), garbage=self.blank != "none")
        if self.lexicon is not None:
            return Outputs(topology, spellings=self._names)
        return Outputs(topology, pieces=(dict(enumerate(self._names)), self._word_prefix or " "))

    @property
    def _piece_set(self) -> PieceSet:
        choice("blank", self.blank, tuple(native.PieceBlank.__members__))
        if not self.allow_repeats and self.blank != "optional":
            raise ValueError(f"allow_repeats=False needs blank='optional', not {self.blank!r}")
        return self._make_piece_set()

    @derived
    def _make_piece_set(self) -> PieceSet:
        return PieceSet(self._names, self.blank, self._word_prefix, self.lexicon)

    def _checked(self, graph: Fsa) -> Fsa:
        if self._ngram:
            raise ValueError("give ngram or transitions, not both")
        check_one_graph("transitions", graph)
        if (highest := highest_label(graph)) > self.num_outputs:
            raise ValueError(
                f"transitions has label {highest}, but the {self.num_outputs} classes are labels "
                f"1 to {self.num_outputs}"
            )
        own = Fsa._from_arrays(
            graph._arcs.numpy().copy(),
            int(graph._num_states[0]),
            graph.scores.detach().cpu().double().numpy().copy(),
        )
        try:
            lay_out(own, 0, label_offset=1)
        except ValueError as error:
            raise ValueError(f"transitions: {str(error).partition(': ')[2]}") from None
        return own

    @derived
    def _graph(self) -> Fsa | None:
        return _ngram_graph(self.num_outputs, self._ngram) if self._ngram else self._transitions

    @derived
    def _grammar(self) -> native.Grammar | None:
        if (graph := self._graph()) is None:
            return None
        return native.frame_grammar(graph._arcs.numpy(), int(graph._num_states[0]))

    def _arc_scores(self) -> torch.Tensor | None:
        graph, learned = self._graph(), self.transition_scores
        if graph is None or learned is None:
            return None
        if learned.numel() != graph.num_arcs:
            raise ValueError(
                f"transition_scores must hold {graph.num_arcs} scores, not be {describe(learned)}"
            )
        scores = to_float64(learned).flatten()
        return scores if self._ngram else scores + upload(graph.scores, scores.device)

    def _numerators(self, targets: PreparedTargets, as_units: bool) -> Graphs:
        return Graphs(self._compiler(as_units).numerators(targets), self._arc_scores())

    @derived
    def _any_sequence(self, repeats: bool) -> native.GraphBatch:
        return self._piece_set.native.any_sequence(
            repeats, self._grammar(), self.lexicon is not None
        )


def _splits(targets: PreparedTargets, pieces: PieceSet, *options: Any) -> native.GraphBatch:
    return pieces.numerators(targets, *options)


def _ngram_graph(classes: int, order: int) -> Fsa:
    """A state for each history of under `order` classes, with an arc for each class and the end.

    Histories are numbered as in a heap, so that appending class c to history h gives C h + 1 + c.
    """
    if order > 64 or classes**order > _MOST_TRANSITIONS:
        raise ValueError(
            f"ngram={order} needs {classes}^{order} transitions, and at most 2^26 are allowed; "
            "pass a pruned graph as transitions"
        )
    full = classes ** (order - 1)
    first_full = sum(classes**length for length in range(order - 1))
    histories = first_full + full
    sources, labels = np.divmod(np.arange(histories * (classes + 1)), classes + 1)
    longer = classes * sources + 1 + labels
    destinations = np.where(longer < histories, longer, first_full + (longer - histories) % full)
    ends = labels == classes
    arcs = [sources, np.where(ends, histories, destinations), np.where(ends, -1, labels + 1)]
    return Fsa._from_arrays(np.stack(arcs, 1).astype(np.int32), histories + 1, np.zeros(len(ends)))


def _from_lexicon(
    lexicon: Lexicon, pieces: list[str], pairs: int, blank: str, allow_repeats: bool, **options: Any
) -> WordPieceLoss:
    """The criterion of a config. Every token is a piece, so every transcript can be spelled."""
    by_characters = " " in lexicon.tokens
    given = [tuple(each if by_characters else each.split()) for each in pieces]
    singles = [(token,) for token in lexicon.tokens]
    distinct = list(dict.fromkeys([*singles, *(given or _frequent_pairs(lexicon, pairs))]))
    repeats = allow_repeats or blank != "optional"
    return WordPieceLoss(distinct, blank, repeats, lexicon=lexicon, **options)


def _frequent_pairs(lexicon: Lexicon, count: int) -> list[tuple[str, ...]]:
    """The neighbours that a dictionary's pronunciations have most often."""
    if not isinstance(lexicon._speller, Dictionary):
        return []
    spellings = (ids for word in lexicon._speller.words.values() for ids, _ in word)
    pairs = Counter(pair for ids in spellings for pair in itertools.pairwise(ids))
    ranked = sorted(pairs, key=lambda pair: (-pairs[pair], pair))
    return [tuple(lexicon._names[i] for i in pair) for pair in ranked[:count]]


_example = partial(WordPieceLoss, [*"abcd", "ab", "bc", "bcd"], lexicon=None)
register(
    "word-piece",
    _from_lexicon,
    keys={
        "pieces": {"default": []},
        "pairs": {"default": 20, "ge": 0},
        "blank": {"default": "optional", "choices": ("none", "optional", "forced")},
        "allow_repeats": {"default": False},
        "ngram": {"default": 0, "ge": 0},
    },
    examples={
        "Word pieces": _example,
        "Word pieces, bigram": partial(_example, allow_repeats=False, ngram=2),
    },
)
