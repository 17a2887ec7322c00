"""Hypotheses in their several forms, and the errors in each."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from asrloss._arguments import counts, describe
from asrloss._text import normalize, split_fields
from asrloss.engine._runtime import native
from asrloss.lexicon._spellers import Dictionary
from asrloss.lexicon._words import TokenTexts
from asrloss.losses._word_piece import WordPieceLoss
from asrloss.losses.base._criterion import Criterion
from asrloss.losses.base._targets import PreparedTargets, prepare


class Candidate(NamedTuple):
    target: list[int] | str  # what the base criterion scores
    units: tuple[Any, ...]  # the tokens or words in which errors are counted


class Risks:
    """Reads hypotheses for one base criterion, and counts their "token" or "word" errors."""

    def __init__(self, criterion: Criterion, unit: str) -> None:
        self._criterion, self._in_words = criterion, unit == "word"
        lexicon, pieces = criterion.lexicon, criterion._outputs().pieces
        self._texts = None
        if self._in_words and pieces is not None:
            self._texts = TokenTexts.of_pieces(*pieces)
        elif (
            self._in_words and lexicon is not None and not isinstance(lexicon._speller, Dictionary)
        ):
            self._texts = TokenTexts.of_lexicon(lexicon)

    def words(self, target: Sequence[int] | str) -> tuple[str, ...]:
        if isinstance(target, str):
            return tuple(split_fields(target))
        if self._texts is None:
            raise ValueError(
                "unit='word' needs words, and these token ids spell none: pass strings as targets, "
                "and a BeamDecoder as decoder"
            )
        return tuple(word.text for word in self._texts.words(target))

    def distinct(self, hypotheses: Any, utterance: int) -> list[Candidate]:
        """One that is given twice must not get twice its share."""
        name = f"hypotheses of utterance {utterance}"
        if isinstance(hypotheses, str) or not isinstance(hypotheses, Sequence):
            raise TypeError(f"{name} must be a list, not {describe(hypotheses)}")
        found: dict[Hashable, Candidate] = {}
        for hypothesis in hypotheses:
            if isinstance(hypothesis, str):
                if not self._in_words:
                    raise TypeError(f"{name} are strings, which need unit='word'")
                words = self.words(hypothesis)
                found.setdefault(words, Candidate(hypothesis, words))
                continue
            ids: Any = getattr(hypothesis, "tokens", hypothesis)
            if isinstance(ids, int):
                raise TypeError(f"{name} must be a list of id lists, not {describe(hypotheses)}")
            ids = counts(name, ids, "token")
            spelled = self._spelled(ids, name)
            units: tuple[Any, ...] = spelled
            if self._in_words:
                units = tuple(hypothesis.words) if hasattr(hypothesis, "words") else self.words(ids)
            found.setdefault((spelled, units), Candidate(ids, units))
        return list(found.values())

    def _spelled(self, ids: list[int], name: str) -> tuple[int, ...]:
        """Pieces that spell the same text are one hypothesis."""
        criterion = self._criterion
        if not isinstance(criterion, WordPieceLoss) or criterion.lexicon is not None:
            return tuple(ids)
        if max(ids, default=0) >= len(criterion.pieces):
            raise ValueError(f"{name}: {max(ids)} is not the id of a piece")
        return tuple(criterion._piece_set.units(ids))

    def table(
        self, targets: PreparedTargets, candidates: list[list[Candidate]], width: int
    ) -> np.ndarray:
        """(utterances, width): each candidate's errors, and then zeros."""
        lexicon, silence = self._criterion.lexicon, -1
        heard = [[each.units for each in its] for its in candidates]
        if self._in_words:
            numbers: dict[str, int] = {}

            def number(words: Sequence[str]) -> tuple[int, ...]:
                return tuple(numbers.setdefault(normalize(word), len(numbers)) for word in words)

            targets = prepare([number(words) for words in vars(targets)["_words"]], None, None)
            heard = [[number(words) for words in its] for its in heard]
        elif lexicon is not None and lexicon._silence_id is not None:
            silence = lexicon._silence_id
        rows = native.edit_distances(targets._native(), heard, silence, torch.get_num_threads())
        return np.array([row + [0] * (width - len(row)) for row in rows]).reshape(-1, width)
