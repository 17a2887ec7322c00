"""Errors of a hypothesis against its reference, and how far their rate can be trusted."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import TypeVar

import kaldialign
import numpy as np

REPLICATIONS = 10_000
_DRAWS_AT_ONCE = 2**16

Symbol = TypeVar("Symbol", bound=int | str)
Pronunciations = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Errors:
    """Edits, and the length of the reference that they are counted over."""

    substitutions: int = 0
    insertions: int = 0
    deletions: int = 0
    length: int = 0

    def __add__(self, other: "Errors") -> "Errors":
        return Errors(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def total(self) -> int:
        return self.substitutions + self.insertions + self.deletions

    @property
    def percent(self) -> float:
        return 100 * self.total / max(1, self.length)


def pair_up(
    reference: Sequence[Symbol], hypothesis: Sequence[Symbol]
) -> list[tuple[Symbol | None, Symbol | None]]:
    """An alignment with the fewest edits. None stands opposite an insertion or a deletion."""
    # Numbered, so that no word can be taken for the mark of a gap.
    symbols = [None, *dict.fromkeys([*reference, *hypothesis])]
    number = {symbol: i for i, symbol in enumerate(symbols)}
    pairs = kaldialign.align([number[s] for s in reference], [number[s] for s in hypothesis], 0)
    return [(symbols[said], symbols[heard]) for said, heard in pairs]


def count_errors(reference: Sequence[Symbol], hypothesis: Sequence[Symbol]) -> Errors:
    pairs = pair_up(reference, hypothesis)
    wrong = sum(said != heard for said, heard in pairs)
    insertions, deletions = len(pairs) - len(reference), len(pairs) - len(hypothesis)
    return Errors(wrong - insertions - deletions, insertions, deletions, len(reference))


def token_errors(
    words: Sequence[Pronunciations], hypothesis: Sequence[int], silence: int | None = None
) -> Errors:
    """The errors against the closest choice of one pronunciation per word, silence aside."""
    heard = [token for token in hypothesis if token != silence]
    words = [[[token for token in way if token != silence] for way in word] for word in words]
    return count_errors(_closest_reference(words, heard), heard)


def _closest_reference(words: Sequence[Pronunciations], hypothesis: Sequence[int]) -> list[int]:
    """Among equally close references the shortest, which gives the highest rate.

    Levenshtein's row passes through each pronunciation of a word in turn and the results merge by
    their minimum, so the time is the hypothesis's length times the length of all pronunciations.
    One pass from the end gives the cost of what follows each word; one from the start then chooses.
    The engine's `edit_distances` would give only the distance, where a rate needs the reference.
    """
    if all(len(word) == 1 for word in words):
        return [token for word in words for token in word[0]]
    # A cost is errors * edit + reference tokens: one integer that orders by both.
    edit = 1 + sum(max(map(len, word)) for word in words)
    heard = np.array(hypothesis, dtype=np.int64)
    insertions = edit * np.arange(len(heard) + 1, dtype=np.int64)

    def advance(row: np.ndarray, tokens: Sequence[int], against: np.ndarray) -> np.ndarray:
        for token in tokens:
            new = row + edit
            new[1:] = np.minimum(new[1:], row[:-1] + edit * (against != token))
            row = np.minimum.accumulate(new - insertions) + insertions + 1
        return row

    rests = [insertions]
    for word in reversed(words[1:]):
        rests.append(np.min([advance(rests[-1], way[::-1], heard[::-1]) for way in word], axis=0))
    row = insertions
    reference: list[int] = []
    for word, rest in zip(words, reversed(rests), strict=True):
        rows = [advance(row, way, heard) for way in word]
        best = int(np.argmin([(candidate + rest[::-1]).min() for candidate in rows]))
        row = rows[best]
        reference.extend(word[best])
    return reference


def bootstrap_rates(errors: Sequence[int], lengths: Sequence[int]) -> np.ndarray:
    """The error rates, in percent, of test sets drawn with replacement from these utterances.

    The draws depend on the number of utterances alone, so two systems' rates are paired.
    """
    counts = np.array([errors, lengths], dtype=np.int64)
    size, rng = len(errors), np.random.default_rng(0)
    step = max(1, _DRAWS_AT_ONCE // max(1, size))
    shapes = [(min(step, REPLICATIONS - done), size) for done in range(0, REPLICATIONS, step)]
    sums = [counts.take(rng.integers(size, size=shape), 1).sum(2) for shape in shapes]
    wrong, said = np.concatenate(sums, axis=1)
    return 100 * wrong / np.maximum(1, said)


def interval(errors: Sequence[int], lengths: Sequence[int]) -> tuple[float, float]:
    """The middle 95% of `bootstrap_rates`."""
    low, high = np.percentile(bootstrap_rates(errors, lengths), [2.5, 97.5])
    return float(low), float(high)
