"""Token errors against the closest pronunciation of a transcript."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TokenErrors:
    """Substitutions, insertions and deletions, and the reference tokens they are counted over."""

    errors: int = 0
    tokens: int = 0

    def __add__(self, other: "TokenErrors") -> "TokenErrors":
        return TokenErrors(self.errors + other.errors, self.tokens + other.tokens)

    @property
    def percent(self) -> float:
        return 100 * self.errors / max(1, self.tokens)


def token_errors(
    words: Sequence[Sequence[Sequence[int]]], hypothesis: Sequence[int], silence: int | None = None
) -> TokenErrors:
    """The least edit distance from `hypothesis` to any choice of one pronunciation per word.

    Among equally close references the shortest counts, which gives the highest rate. Levenshtein's
    row passes through each pronunciation of a word in turn and the results merge by their minimum,
    so the time is the hypothesis's length times the total length of all pronunciations.
    """
    heard = np.array([token for token in hypothesis if token != silence], dtype=np.int64)
    # A cost is errors * edit + reference tokens: one integer that orders by both.
    edit = 1 + sum(max(map(len, pronunciations)) for pronunciations in words)
    insertions = edit * np.arange(len(heard) + 1, dtype=np.int64)

    def advance(row: np.ndarray, pronunciation: Sequence[int]) -> np.ndarray:
        for token in pronunciation:
            if token != silence:
                new = row + edit
                new[1:] = np.minimum(new[1:], row[:-1] + edit * (heard != token))
                row = np.minimum.accumulate(new - insertions) + insertions + 1
        return row

    row = insertions
    for pronunciations in words:
        row = np.min([advance(row, pronunciation) for pronunciation in pronunciations], axis=0)
    return TokenErrors(*divmod(int(row[-1]), edit))
