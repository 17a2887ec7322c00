"""`criterion=word-piece`."""

import itertools
from collections import Counter
from typing import Literal

from pydantic import NonNegativeInt

from asrloss import Lexicon, WordPieceLoss
from asrloss.lexicon._spellers import Dictionary
from asrloss.training.criteria._base import Context, CriterionConfig


class WordPieceConfig(CriterionConfig):
    pieces: list[str] = []  # noqa: RUF012
    pairs: NonNegativeInt = 20
    blank: Literal["none", "optional", "forced"] = "optional"
    allow_repeats: bool = False
    ngram: NonNegativeInt = 0

    def build(self, context: Context) -> WordPieceLoss:
        """Every token is a piece, so that every transcript can be spelled."""
        lexicon = context.lexicon
        by_characters = " " in lexicon.tokens
        given = [tuple(each if by_characters else each.split()) for each in self.pieces]
        singles = [(token,) for token in lexicon.tokens]
        pieces = dict.fromkeys([*singles, *(given or _frequent_pairs(lexicon, self.pairs))])
        repeats = self.allow_repeats or self.blank != "optional"
        return WordPieceLoss(list(pieces), self.blank, repeats, self.ngram, **context.shared)


def _frequent_pairs(lexicon: Lexicon, count: int) -> list[tuple[str, ...]]:
    """The neighbours that a dictionary's pronunciations have most often."""
    if not isinstance(lexicon._speller, Dictionary):
        return []
    spellings = (ids for word in lexicon._speller.words.values() for ids, _ in word)
    pairs = Counter(pair for ids in spellings for pair in itertools.pairwise(ids))
    ranked = sorted(pairs, key=lambda pair: (-pairs[pair], pair))
    return [tuple(lexicon._names[i] for i in pair) for pair in ranked[:count]]
