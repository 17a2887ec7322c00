"""`criterion=word-piece`."""

from typing import Literal

from pydantic import NonNegativeInt

from asrloss import WordPieceLoss
from asrloss.losses._word_piece import _from_lexicon
from asrloss.training.criteria._base import Context, CriterionConfig


class WordPieceConfig(CriterionConfig):
    pieces: list[str] = []  # noqa: RUF012
    pairs: NonNegativeInt = 20
    blank: Literal["none", "optional", "forced"] = "optional"
    allow_repeats: bool = False
    ngram: NonNegativeInt = 0

    def build(self, context: Context) -> WordPieceLoss:
        return _from_lexicon(**self.model_dump(), **context.shared)
