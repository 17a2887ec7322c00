"""A loss that sums over every way to write a text in word pieces."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from asrloss._arguments import Integers, choice, describe, integer
from asrloss.engine._devices import upload
from asrloss.engine._frames import Frames
from asrloss.engine._runtime import native
from asrloss.engine._score import Term, best_tokens, widen
from asrloss.engine._search import SearchGraph
from asrloss.fsa._checks import check_one_graph, highest_label
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.dense._graph_score import lay_out
from asrloss.lexicon._lexicon import Lexicon
from asrloss.lexicon._spellers import Dictionary
from asrloss.losses._pieces import PieceSet
from asrloss.losses.base._criterion import BaseCriterion
from asrloss.losses.base._lattices import native_lattices
from asrloss.losses.base._registry import register
from asrloss.losses.base._targets import PreparedTargets, Targets

_MOST_TRANSITIONS = 2**26


class WordPieceLoss(BaseCriterion):
    """Minus the log of the sum over every split of a text into pieces, and their alignments.

    Piece i reads column i and lasts a frame or more; a blank is the last column. Ids, as targets
    and from `decode`, are those of pieces. A target of ids stands for the text that they spell.

    Args:
        pieces: distinct strings. With a lexicon, each is a sequence of its tokens instead, the
            text is what the lexicon spells, and ids are the lexicon's.
        blank: "none", "optional", or "forced" before, between and after the pieces.
        allow_repeats: count each way to divide a run between equal neighbours. Without it they
            need a blank between them, which must be "optional"; with that blank it is the default.
        ngram: the order of learned transitions between the columns of frames.
        transitions: or else their graph, in which label l is column l - 1, and arcs labelled 0
            take no frame. With either, the loss is normalised by the transitions' total.
        word_prefix: what the pieces write before each word in place of a space between words,
            such as SentencePiece's "\\u2581".
        reduction, zero_infinity, batch_first, lexicon: as for `CTCLoss`.

    Attributes:
        transition_scores: zero at first, or None. For a graph, it is added to the arcs' scores.
            For `ngram`, it has a row for each history, shortest first, and a column for each
            next column and then for the end.
    """

    transition_scores: torch.nn.Parameter | None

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
        self._check_blank()
        self._derived["pieces"] = known = PieceSet(pieces, blank, word_prefix, lexicon)
        self._names, self._word_prefix = known.names, word_prefix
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
        """Each column's piece: a string, or with a lexicon a tuple of its tokens."""
        return self._names

    @property
    def num_outputs(self) -> int:
        """The number of columns that the model must give."""
        return len(self._names) + (self.blank != "none")

    def _prepare(self, targets: Targets, target_lengths: Integers | None) -> PreparedTargets:
        return self._piece_set.prepare(targets, target_lengths)

    def _check_blank(self) -> None:
        choice("blank", self.blank, tuple(native.PieceBlank.__members__))
        if not self.allow_repeats and self.blank != "optional":
            raise ValueError(f"allow_repeats=False needs blank='optional', not {self.blank!r}")

    @property
    def _piece_set(self) -> PieceSet:
        self._check_blank()  # either attribute may have been set since
        if "pieces" not in self._derived:
            pieces = PieceSet(self._names, self.blank, self._word_prefix, self.lexicon)
            self._derived["pieces"] = pieces
        return self._derived["pieces"]

    def _checked(self, graph: Fsa) -> Fsa:
        if self._ngram:
            raise ValueError("give ngram or transitions, not both")
        check_one_graph("transitions", graph)
        if (highest := highest_label(graph)) > self.num_outputs:
            raise ValueError(
                f"transitions has label {highest}, but the {self.num_outputs} columns are labels "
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

    def _graph(self) -> Fsa | None:
        if not self._ngram:
            return self._transitions
        if "ngram" not in self._derived:
            with torch.inference_mode(False), torch.device("cpu"):
                self._derived["ngram"] = _ngram_graph(self.num_outputs, self._ngram)
        return self._derived["ngram"]

    def _grammar(self) -> native.Grammar | None:
        if "grammar" not in self._derived and (graph := self._graph()) is not None:
            arcs, num_states = graph._arcs.numpy(), int(graph._num_states[0])
            self._derived["grammar"] = native.frame_grammar(arcs, num_states)
        return self._derived.get("grammar")

    def _arc_scores(self) -> torch.Tensor | None:
        graph, learned = self._graph(), self.transition_scores
        if graph is None or learned is None:
            return None
        if learned.numel() != graph.num_arcs:
            raise ValueError(
                f"transition_scores must hold {graph.num_arcs} scores, not be {describe(learned)}"
            )
        scores = widen(learned).flatten()
        return scores if self._ngram else scores + upload(graph.scores, scores.device)

    def _numerators(self, targets: PreparedTargets, as_units: bool) -> native.GraphBatch:
        lattices, threads = native_lattices(targets), torch.get_num_threads()
        return self._piece_set.native.numerators(
            lattices, self.allow_repeats, self._grammar(), as_units, threads
        )

    def _terms_for(self, columns: int, targets: PreparedTargets) -> list[Term]:
        # One float64 copy for both terms, so that their gradients cancel before they are rounded.
        numerator, graph = Term(self._numerators(targets, False), self._arc_scores()), self._graph()
        if graph is None:
            return [numerator]
        return [numerator, Term(lay_out(graph, 0, label_offset=1), numerator.parameters)]

    def _is_never_negative(self, targets: PreparedTargets) -> bool:
        return not self.allow_repeats or self.blank == "forced"

    def _any_sequence(self, repeats: bool) -> Term:
        key = f"any sequence, {repeats=}"
        if key not in self._derived:
            pieces, as_units = self._piece_set.native, self.lexicon is not None
            self._derived[key] = pieces.any_sequence(repeats, self._grammar(), as_units)
        return Term(self._derived[key], self._arc_scores())

    def _best_tokens(self, frames: Frames) -> list[list[int]]:
        # With repeats the graph is smaller and has the same best path, for a run wins ties whole.
        return best_tokens(frames, self._any_sequence(repeats=True))

    def _search_graph(self, columns: int) -> SearchGraph:
        if self.allow_repeats or self._graph() is not None or self.lexicon is not None:
            return SearchGraph(self._any_sequence(self.allow_repeats))
        return SearchGraph(self._any_sequence(True), repeats="apart")

    def _transcript_graphs(
        self, frames: Frames, targets: PreparedTargets
    ) -> tuple[Frames, SearchGraph]:
        graphs = self._numerators(targets, as_units=self.lexicon is not None)
        return frames, SearchGraph(Term(graphs, self._arc_scores()))

    def _gap_columns(self, columns: int) -> tuple[int, ...]:
        return () if self.blank == "none" else (len(self._names),)

    def _pieces(self) -> tuple[dict[int, str], str] | None:
        if self.lexicon is not None:
            return None
        return dict(enumerate(map("".join, self._names))), self._word_prefix or " "


def _ngram_graph(columns: int, order: int) -> Fsa:
    """A state for each history of under `order` columns, with an arc for each column and the end.

    Histories are numbered as in a heap, so that appending column c to history h gives C h + 1 + c.
    """
    if order > 64 or columns**order > _MOST_TRANSITIONS:
        raise ValueError(
            f"ngram={order} needs {columns}^{order} transitions, and at most 2^26 are allowed; "
            "pass a pruned graph as transitions"
        )
    full = columns ** (order - 1)
    first_full = sum(columns**length for length in range(order - 1))
    histories = first_full + full
    sources, labels = np.divmod(np.arange(histories * (columns + 1)), columns + 1)
    longer = columns * sources + 1 + labels
    destinations = np.where(longer < histories, longer, first_full + (longer - histories) % full)
    ends = labels == columns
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
