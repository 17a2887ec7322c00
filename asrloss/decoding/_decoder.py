"""Beam search from a criterion's scores to words."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from asrloss._arguments import describe, instance
from asrloss.decoding._hotwords import Hotwords
from asrloss.decoding._word_search import UNKNOWN_PENALTY, Hypothesis, WordSearch, hypothesis
from asrloss.decoding._word_tree import Words
from asrloss.engine._eager import eager
from asrloss.engine._frames import Frames, Lengths, Scores
from asrloss.engine._runtime import native
from asrloss.engine._search import SearchGraph, Sentence, utterances
from asrloss.lexicon._lexicon import Lexicon
from asrloss.lm._ngram import NGram
from asrloss.losses.base._criterion import Criterion
from asrloss.losses.base._spans import Timer

# The defaults without unknown words, and with them.
_LM_WEIGHT, _OPEN_LM_WEIGHT = 1.0, 0.5
_BEAM, _OPEN_BEAM = 20.0, 8.0


class BeamDecoder(WordSearch):
    """Finds the best word sequences through a criterion's topology, a lexicon and an n-gram.

    It is a Viterbi beam search. Among the paths p through the scores, and the words w that they
    spell, it looks for the highest

        acoustic(p) + log P(p's pronunciations) + lm_weight log P_lm(w) - word_penalty len(w),

    with the hotwords' weights added and the cost of unknown words taken off.

    Args:
        criterion: gives the topology and the layout of the scores. Its transitions are read at
            each call. So is the token lm of `LFMMILoss`, unless `lm` takes its place.
        lexicon: by default the criterion's. Another is matched to it by the names of the tokens.
            A dictionary gives the words; characters or pieces spell those of `lm`, and any other.
        lm: a model of words, or with `unit="token"` of tokens. A word that it lacks counts as
            its `<unk>`. If it has none, an unknown word or a hotword counts as its rarest word, and
            a dictionary's word is left out with a warning.
        lm_weight: multiplies the lm's log probabilities. By default 1, or 0.5 if there are unknown
            words.
        word_penalty: is taken off for each word, so that a higher one gives fewer words.
        beam: how far below a frame's best score a state may lie, and be kept. By default 20; or 8
            if there are unknown words, since no path then has to go against the scores.
        max_active: the most states kept at a frame, or None for no limit.
        unit: what `lm` scores and `word_penalty` counts, "word" or "token". The default is
            "word" for an lm over strings, or for a dictionary with no lm, and otherwise "token".
        unknown_penalty: is taken off for each word that characters or pieces spell and `lm` lacks,
            and so is 3 `lm_weight` for its end and for each letter after the longest start that it
            shares with a word of `lm`. `math.inf` allows only known words.
        blank_penalty: is taken off the blank's score on each frame, so that a higher one gives more
            tokens.
        hotwords: words and phrases, known or not, whose weight is added each time that the text has
            one whole. Give strings, which weigh 10; (string, weight) pairs; or a mapping.

    The weights, the penalties, `beam`, `max_active` and `hotwords` are attributes that may change
    between calls.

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
        lm_weight: float | None = None,
        word_penalty: float = 0.0,
        beam: float | None = None,
        max_active: int | None = 2000,
        unit: str | None = None,
        unknown_penalty: float = UNKNOWN_PENALTY,
        blank_penalty: float = 0.0,
        hotwords: Hotwords = None,
    ) -> None:
        instance("criterion", criterion, Criterion, "a criterion of asrloss")
        weight = _LM_WEIGHT if lm_weight is None else lm_weight
        weights = weight, word_penalty, _BEAM if beam is None else beam, max_active
        super().__init__(
            criterion, lexicon, lm, *weights, unit, unknown_penalty, blank_penalty, hotwords
        )
        self._blank()
        if lm_weight is None and self._is_open:
            self.lm_weight = _OPEN_LM_WEIGHT
        if beam is None and self._is_open:
            self.beam = _OPEN_BEAM

    def _blank(self) -> int:
        """The class that `blank_penalty` is for, or -1."""
        blanks = self._criterion._outputs().topology.blanks
        if self.blank_penalty and not blanks:
            name = type(self._criterion).__name__
            raise ValueError(f"blank_penalty must be 0, since this {name} has no blank")
        return blanks[0] if blanks else -1

    def _token_ids(self, num_outputs: int) -> Sequence[int]:
        frames = self._criterion._frames(torch.zeros(0, num_outputs, device="cpu"), None)
        with torch.no_grad():
            return self._criterion._search(frames, "beam with lm").token_ids()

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
        options, frames = self._options(nbest), self._criterion._frames(scores, input_lengths)
        graph, heard = self._graph(frames), utterances(frames)
        words, moves = self._network(graph)
        arrays = graph.scores(frames), [each.numpy() for each in heard]
        found = native.beam_search(words.tree, moves, options, *arrays, torch.get_num_threads())
        outputs = self._criterion._outputs()
        results = [
            self._hypotheses(rows, words, Timer(outputs).add(own))
            for rows, own in zip(found, heard, strict=True)
        ]
        return results if frames.batched else results[0]

    def stream(self, *, nbest: int = 1) -> "DecoderStream":
        """A search of one utterance whose scores come a few frames at a time.

        It keeps the settings that the decoder has now. `nbest` is for `DecoderStream.finish`.

        Example:
            >>> criterion = asrloss.CTCLoss(lexicon=asrloss.Lexicon({"a": [["a"]]}))
            >>> asrloss.BeamDecoder(criterion).stream().feed(9 * torch.eye(2)[[1, 0, 1]])
            'a a'
        """
        return DecoderStream(self, nbest)

    def _graph(self, frames: Frames) -> SearchGraph:
        graph = self._criterion._search(frames, "beam" if self._lm is None else "beam with lm")
        if self._unit == "token" and graph.repeats == "merged":  # the repeats would only tie
            return graph._replace(repeats="graph")
        return graph

    def _network(self, graph: SearchGraph) -> tuple[Words, native.Moves]:
        return self._words_for(graph.token_ids()), graph.moves(self._blank(), self.blank_penalty)

    def _hypotheses(self, rows: Sequence[Any], words: Words, timer: Timer) -> list[Hypothesis]:
        return self._distinct(
            hypothesis(timer(each.path, words.read(each), each.heard), each)
            for each in map(Sentence.of, rows)
        )


class DecoderStream:
    """The search of one utterance, from `BeamDecoder.stream`.

    However the frames are divided, `finish` gives what one call of the decoder would. A stream
    keeps the paths that are still in the beam and the last 513 frames of scores, and no lattice.

    Example:
        >>> criterion = asrloss.CTCLoss(lexicon=asrloss.Lexicon.from_characters("ab"))
        >>> scores = 9 * torch.eye(4)[[2, 3, 0, 1, 3, 3]]  # a b - _ b b
        >>> stream = asrloss.BeamDecoder(criterion).stream()
        >>> [stream.feed(chunk) for chunk in scores.split(2)]
        ['ab', 'ab', 'ab b']
        >>> [span[:3] for span in stream.finish()[0].word_spans]
        [('ab', 0, 2), ('b', 4, 6)]
    """

    def __init__(self, decoder: BeamDecoder, nbest: int) -> None:
        decoder._options(nbest)  # a bad setting fails here, not later
        self._nbest = nbest
        self._decoder = object.__new__(type(decoder))  # `copy` would build its tree again.
        vars(self._decoder).update(vars(decoder))
        self._search: tuple[native.SearchStream, Words, int] | None = None  # and the classes
        self._is_busy = False
        self._found: list[Hypothesis] | None = None
        self._text = ""
        self._words: list[tuple[int, int, int]] = []  # each one's tokens, and its end in the text

    @eager
    @torch.no_grad()
    def feed(self, scores: torch.Tensor) -> str:
        """Searches the next frames, and returns the best text if the utterance were to end there.

        Later frames can change any of that text.

        Args:
            scores: (T, C), for any T. NaN or +inf is an error, which leaves the stream as it was.

        Example:
            >>> criterion = asrloss.CTCLoss(lexicon=asrloss.Lexicon.from_characters("ab"))
            >>> stream = asrloss.BeamDecoder(criterion).stream()
            >>> stream.feed(9 * torch.eye(4)[[2]]), stream.feed(9 * torch.eye(4)[[3, 0]])
            ('a', 'ab')
        """
        if self._found is not None:
            raise ValueError("the stream is finished; decoder.stream() starts another")
        if instance("scores", scores, torch.Tensor, "a tensor").ndim != 2:
            raise ValueError(f"scores must be (T, C), for one utterance, not {describe(scores)}")
        frames = self._decoder.criterion._frames(scores, None)
        graph, (heard,) = self._decoder._graph(frames), utterances(frames)
        if self._search is None:
            words, moves = self._decoder._network(graph)
            search = native.SearchStream(words.tree, moves, self._decoder._options(self._nbest))
            self._search = search, words, frames.num_classes
            self._timer = Timer(self._decoder.criterion._outputs())
        search, words, classes = self._search
        if frames.num_classes != classes:
            raise ValueError(f"scores has {frames.num_classes} classes, but had {classes} before")
        with self._alone():
            same = search.feed(graph.scores(frames)[0], heard.numpy())
            self._timer.add(heard)
            if same is not None:
                self._revise(search, words, same)
        return self._text

    @eager
    def finish(self) -> list[Hypothesis]:
        """Ends the utterance, and returns up to `nbest` of `Hypothesis`, the best first.

        Example:
            >>> stream = asrloss.BeamDecoder(asrloss.CTCLoss()).stream(nbest=2)
            >>> _ = stream.feed(torch.tensor([[0.0, 9.0, 5.0]]))
            >>> [each.tokens for each in stream.finish()]
            [[1], [2]]
        """
        classes = self._decoder.criterion.num_outputs
        if self._search is None and classes is not None:
            self.feed(torch.zeros(0, classes, device="cpu"))
        if self._found is None and self._search is not None:
            search, words, _ = self._search
            with self._alone():
                self._found = self._decoder._hypotheses(search.finish(), words, self._timer)
        self._found = self._found or []
        return list(self._found)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Only bad scores, which are refused before any is read, leave the search fit to go on."""
        if self._is_busy:
            raise RuntimeError("the stream was interrupted, or is in use by another thread")
        self._is_busy = True
        try:
            yield
        except ValueError:
            self._is_busy = False
            raise
        self._is_busy = False

    def _revise(self, search: native.SearchStream, words: Words, same: int) -> None:
        """Reads only what follows the `same` tokens, or an hour's would be read at every feed."""
        # The last word before the change may go on, and may share a token with those before it.
        start, kept = same, self._words
        while kept and (start == same or kept[-1][1] > start):
            start = min(start, kept.pop()[0])
        end = kept[-1][2] if kept else -1
        texts = [self._text[:end]] if kept else []
        for text, first, last in words.read(Sentence.of(search.leader(start))):
            end += 1 + len(text)
            texts.append(text)
            kept.append((start + first, start + last, end))
        self._text = " ".join(texts)
