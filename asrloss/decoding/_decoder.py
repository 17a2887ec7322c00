"""Beam search from a criterion's scores to words."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from asrloss._arguments import check_format, choice, instance, integer, limit, real, scale
from asrloss.decoding._word_tree import Words, lexicon_tree, piece_tree, pieces_spell, token_tree
from asrloss.engine._eager import eager
from asrloss.engine._frames import Lengths, Scores
from asrloss.engine._runtime import native
from asrloss.engine._search import Sentence, beam_search, utterances
from asrloss.lexicon._lexicon import Lexicon
from asrloss.lexicon._spellers import Dictionary
from asrloss.lexicon._tokens import find_ids
from asrloss.lexicon._words import TokenTexts, Word
from asrloss.lm._ngram import NGram
from asrloss.lm._symbols import spells
from asrloss.losses.base._criterion import Criterion
from asrloss.losses.base._spans import TimedPath, Timer

_STATE_VERSION = 1
_SETTINGS = ("lm_weight", "word_penalty", "beam", "max_active")
_NO_LIMIT = 2**40


@dataclasses.dataclass(frozen=True)
class Hypothesis(TimedPath):
    """The best path of one word sequence, as `BeamDecoder` returns it.

    Attributes:
        labels: the output that each frame reads, of shape (T,); int64, on the CPU.
        token_spans: a `Span` for each token, silences and word separators included.
        word_spans: a `Span` for each word.
        score: `acoustic_score + lexicon_score + lm_weight * lm_score`, less `word_penalty` for
            each word; with `unit="token"`, for each token.
        acoustic_score: the path's scores, plus the criterion's transitions if it has any, and
            with no lm, its token lm.
        lexicon_score: the log probability of the pronunciations and silences.
        lm_score: the log probability of the sentence, its end included; 0 with no lm.

    Example:
        >>> lexicon = asrloss.Lexicon({"no": [["N", "OW"]]})
        >>> scores = 9 * torch.eye(3)[[0, 1, 2, 2, 0]]  # blank, N, OW, OW, blank
        >>> (best,) = asrloss.BeamDecoder(asrloss.CTCLoss(lexicon=lexicon))(scores)
        >>> best.text, best.tokens, best.labels.tolist(), best.score
        ('no', [1, 2], [0, 1, 2, 2, 0], 45.0)
        >>> best.word_spans
        [Span(label='no', start=1, end=4, confidence=0.99...)]
    """

    acoustic_score: float
    lexicon_score: float
    lm_score: float


class BeamDecoder:
    """Finds the best word sequences through a criterion's topology, a lexicon and an n-gram.

    It is a Viterbi beam search. Among the paths p through the scores, and the words w that they
    spell, it looks for the highest

        acoustic(p) + log P(p's pronunciations) + lm_weight log P_lm(w) - word_penalty len(w).

    Args:
        criterion: gives the topology and the layout of the scores. Its transitions are read at
            each call. So is the token lm of `LFMMILoss`, unless `lm` takes its place.
        lexicon: by default the criterion's. Another is matched to it by the names of the tokens.
            A dictionary gives the words; characters or pieces spell those of `lm`.
        lm: a model of words, or with `unit="token"` of tokens. A word that it lacks counts as
            its `<unk>`; if it has none, the word is left out with a warning.
        lm_weight: multiplies the lm's log probabilities.
        word_penalty: is taken off for each word, so that a higher one gives fewer words.
        beam: how far below a frame's best score a state may lie, and be kept.
        max_active: the most states kept at a frame, or None for no limit.
        unit: "word" allows only known words, and "token" any sequence of tokens. The default is
            "word" for an lm over strings, or for a dictionary with no lm, and otherwise "token".

    `lm_weight`, `word_penalty`, `beam` and `max_active` are attributes that cost nothing to change.

    Example:
        >>> entries = {"no": [["N", "OW"]], "know": [["N", "OW"]], "I": [["AY"]]}
        >>> criterion = asrloss.CTCLoss(lexicon=asrloss.Lexicon(entries))
        >>> lm = asrloss.NGram.estimate(["I know", "no"], order=2)
        >>> scores = (9 * torch.eye(4)[[1, 0, 2, 3]]).log_softmax(-1)  # AY, blank, N, OW
        >>> [each.text for each in asrloss.BeamDecoder(criterion, lm=lm)(scores, nbest=2)]
        ['I know', 'I no']
    """

    def __init__(
        self,
        criterion: Criterion,
        lexicon: Lexicon | None = None,
        lm: NGram | None = None,
        *,
        lm_weight: float = 1.0,
        word_penalty: float = 0.0,
        beam: float = 20.0,
        max_active: int | None = 2000,
        unit: str | None = None,
    ) -> None:
        instance("criterion", criterion, Criterion, "a criterion of asrloss")
        instance("lexicon", lexicon, Lexicon | None, "an asrloss.Lexicon")
        instance("lm", lm, NGram | None, "an asrloss.NGram")
        self.lm_weight, self.word_penalty = lm_weight, word_penalty
        self.beam, self.max_active = beam, max_active
        self._options(1)  # a bad setting fails here, not later
        self._assemble(criterion, criterion.lexicon if lexicon is None else lexicon, lm, unit)

    def _assemble(
        self, criterion: Criterion, lexicon: Lexicon | None, lm: NGram | None, unit: str | None
    ) -> None:
        if unit is None:
            has_words = lexicon is not None and isinstance(lexicon._speller, Dictionary)
            unit = "word" if (has_words if lm is None else lm._is_over_strings) else "token"
        self._criterion, self._lexicon, self._lm = criterion, lexicon, lm
        self._unit = choice("unit", unit, ("word", "token"))
        pieces = criterion._outputs().pieces
        if lm is not None and lm._is_over_strings and lexicon is None and pieces is None:
            raise ValueError("lm is over strings, so BeamDecoder needs a lexicon")

        if criterion.lexicon is not None:
            self._names = criterion.lexicon._names
        else:
            self._names = pieces[0] if pieces else {} if lexicon is None else lexicon._names
        self._words: Words | None = None
        self._token_trees: dict[tuple[int, ...], Words] = {}
        if unit == "token":
            own = criterion.lexicon or lexicon
            self._texts = TokenTexts.of_pieces(*pieces) if pieces else TokenTexts.of_lexicon(own)
            if lm is not None and (classes := criterion.num_outputs) is not None:
                frames = criterion._frames(torch.zeros(0, classes, device="cpu"), None)
                with torch.no_grad():  # an lm over other symbols fails here, not later
                    self._words_for(criterion._search(frames, "beam with lm").token_ids())
        elif lm is not None and not lm._is_over_strings:
            raise ValueError('lm is over token ids, so unit must be "token"')
        elif lexicon is not None:
            self._words = lexicon_tree(lexicon, self._match_tokens(lexicon), lm)
        elif pieces is not None:
            self._words = piece_tree(*pieces, lm)
        else:
            raise ValueError('unit="word" needs a lexicon')

    def _match_tokens(self, lexicon: Lexicon) -> dict[int, int]:
        """The criterion's id for each token of the lexicon. It must have those that spell words."""
        ids = find_ids({name: i for i, name in self._names.items()}, lexicon.tokens)
        for i in sorted(lexicon._used_ids):
            if lexicon._names[i] not in ids:
                raise ValueError(f"lexicon: the criterion has no token {lexicon._names[i]!r}")
        return {lexicon.tokens[name]: i for name, i in ids.items()}

    @property
    def criterion(self) -> Criterion:
        """The criterion whose topology is searched."""
        return self._criterion

    @property
    def lexicon(self) -> Lexicon | None:
        """The lexicon in use."""
        return self._lexicon

    @property
    def lm(self) -> NGram | None:
        """The language model."""
        return self._lm

    @property
    def unit(self) -> str:
        """What the lm scores and the penalty counts: "word" or "token"."""
        return self._unit

    def _options(self, nbest: int) -> native.SearchOptions:
        if not math.isfinite(real("word_penalty", self.word_penalty)):
            raise ValueError(f"word_penalty must be finite, not {self.word_penalty}")
        if not real("beam", self.beam) > 0:
            raise ValueError(f"beam must be above 0, not {self.beam}")
        return native.SearchOptions(
            scale("lm_weight", self.lm_weight),
            float(self.word_penalty),
            float(self.beam),
            min(limit("max_active", self.max_active, _NO_LIMIT), _NO_LIMIT),
            integer("nbest", nbest, least=1),
        )

    def _words_for(self, tokens: Sequence[int]) -> Words:
        """What to search in a graph with these tokens, which the width of the scores may decide."""
        if self._words is None:
            key = tuple(tokens)
            if key not in self._token_trees:
                pieces = self._criterion._outputs().pieces
                is_word = pieces_spell(*pieces) if pieces else spells(self._lexicon)
                self._token_trees[key] = token_tree(tokens, self._names, self._lm, is_word)
            return self._token_trees[key]
        if missing := self._words.tokens.difference(tokens):
            raise ValueError(
                f"lexicon: the token {self._names[min(missing)]!r} has id {min(missing)}, which is "
                "not a token of the criterion; see tokens= of Lexicon"
            )
        return self._words

    @eager
    @torch.no_grad()
    def __call__(self, scores: Scores, input_lengths: Lengths = None, *, nbest: int = 1) -> Any:
        """For each utterance, a list of up to `nbest` of `Hypothesis`, the best first.

        They differ in their words, or with `unit="token"` in their tokens. The list is empty if
        there is no path.

        Args:
            scores: as for the criterion: (T, N, C), or (N, T, C) if it is `batch_first`. For the
                (T, C) of one utterance, its list is all that is returned. NaN or +inf is an error.
            input_lengths: (N,), each utterance's number of frames; by default T.
            nbest: the most hypotheses for an utterance.

        Example:
            >>> criterion = asrloss.CTCLoss(lexicon=asrloss.Lexicon.from_characters("ab"))
            >>> scores = 9 * torch.eye(4)[torch.tensor([[2, 3], [3, 0], [2, 0]])]  # (3, 2, 4)
            >>> [found[0].text for found in asrloss.BeamDecoder(criterion)(scores, [3, 1])]
            ['aba', 'b']
        """
        criterion, options = self._criterion, self._options(nbest)
        frames = criterion._frames(scores, input_lengths)
        graph = criterion._search(frames, "beam" if self._lm is None else "beam with lm")
        if self._unit == "token" and graph.repeats == "merged":  # the repeats would only tie
            graph = graph._replace(repeats="graph")
        words = self._words_for(graph.token_ids())
        found = beam_search(frames, graph, words.tree, options)
        results, outputs = [], criterion._outputs()
        for sentences, own in zip(found, utterances(frames), strict=True):
            timer = Timer(own, outputs)
            results.append([self._hypothesis(each, words.names, timer) for each in sentences])
        return results if frames.batched else results[0]

    def _hypothesis(self, found: Sentence, names: Sequence[str], timer: Timer) -> Hypothesis:
        if self._unit == "token":
            words = self._texts.words(found.path.tokens.tolist())
        else:
            words = list(map(Word, (names[n] for n in found.words), found.firsts, found.lasts))
        added = found.lexicon + self.lm_weight * found.lm - self.word_penalty * len(found.words)
        acoustic = found.path.score - float(added)
        return Hypothesis(*timer(found.path, words), acoustic, found.lexicon, found.lm)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in (*_SETTINGS, "unit"))
        return f"BeamDecoder({type(self._criterion).__name__}, lm={self._lm!r}, {settings})"

    def __getstate__(self) -> dict[str, Any]:
        names = (*_SETTINGS, "criterion", "lexicon", "lm", "unit")
        return {"version": _STATE_VERSION, **{name: getattr(self, name) for name in names}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("BeamDecoder", state, _STATE_VERSION)
        vars(self).update({name: state[name] for name in _SETTINGS})
        self._assemble(state["criterion"], state["lexicon"], state["lm"], state["unit"])
