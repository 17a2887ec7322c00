"""A dictionary's entries, from a caller's mapping to the slots that spell its words."""

import gc
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

from asrloss._text import split_fields
from asrloss.lexicon._spellers import Slot
from asrloss.lexicon._tokens import RESERVED

# (word, pronunciation, probability)
Entries = list[tuple[str, tuple[str, ...], float]]


@contextmanager
def without_collection() -> Iterator[None]:
    """Searching millions of new tuples for cycles, again and again, doubles the time to load."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def to_slots(entries: Entries, ids: Mapping[str, int]) -> dict[str, Slot]:
    """Each word's distinct pronunciations in the order given, at their best weights."""
    slots: dict[str, Slot] = {}
    several: dict[str, dict[tuple[int, ...], float]] = {}
    lookup = ids.__getitem__
    for word, tokens, probability in entries:
        try:
            spelling, weight = tuple(map(lookup, tokens)), math.log(probability)
        except KeyError as error:
            raise ValueError(f"the token {error} of {word!r} is not in tokens") from None
        if word not in slots:
            slots[word] = ((spelling, weight),)
        else:
            variants = several.setdefault(word, dict(slots[word]))
            variants[spelling] = max(weight, variants.get(spelling, weight))
    slots.update((word, tuple(variants.items())) for word, variants in several.items())
    return slots


def check_entries(entries: Any) -> Entries:
    if not isinstance(entries, Mapping):
        raise TypeError(
            f"entries must map words to pronunciations, not be {type(entries).__name__}; "
            "for a file use Lexicon.from_file"
        )
    checked: Entries = []
    for word, variants in entries.items():
        if not isinstance(word, str):
            raise TypeError(f"entries: a word must be a string, not {word!r}")
        if split_fields(word) != [word]:
            raise ValueError(f"entries: the word {word!r} is empty or holds a space")
        before = len(checked)
        for variant in variants if isinstance(variants, Iterable) else [variants]:
            is_sequence = isinstance(variant, Sequence) and not isinstance(variant, str)
            if not is_sequence or not all(isinstance(token, str) for token in variant):
                raise TypeError(
                    f"entries[{word!r}] must be a list of pronunciations, each a list of token "
                    f"strings, but holds {variant!r}"
                )
            if not variant or not all(token and token not in RESERVED for token in variant):
                raise ValueError(f"entries[{word!r}]: {variant!r} is not a sequence of real tokens")
            probability = variants[variant] if isinstance(variants, Mapping) else 1.0
            if not isinstance(probability, Real) or not 0 < float(probability) <= 1:
                raise ValueError(
                    f"entries[{word!r}]: probability {probability!r} is not above 0 and at most 1"
                )
            checked.append((word, tuple(variant), float(probability)))
        if len(checked) == before:
            raise ValueError(f"entries[{word!r}] has no pronunciation")
    if not checked:
        raise ValueError("entries is empty")
    return checked
