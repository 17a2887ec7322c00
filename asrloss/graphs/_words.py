"""From a sequence of tokens back to words."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from asrloss._text import normalize, split_fields
from asrloss.graphs._lexicon import Lexicon
from asrloss.graphs._spellers import Characters, Dictionary, Slot

# What it costs a transcript to leave out a word, which outweighs any choice of pronunciations.
_OMITTED: Slot = (((), -1e9),)


class Word(NamedTuple):
    text: str
    first: int  # its first token, as a place in the sequence
    last: int  # one past its last


class TokenTexts:
    """What each token writes, where tokens are characters or pieces of words."""

    def __init__(self, texts: Mapping[int, bytes]) -> None:
        self._texts = texts  # bytes, since a piece may be part of a character

    @classmethod
    def of_pieces(cls, pieces: Mapping[int, str], separator: str) -> TokenTexts:
        """Pieces in which `separator` stands for a space."""
        return cls({i: text.replace(separator or " ", " ").encode() for i, text in pieces.items()})

    @classmethod
    def of_lexicon(cls, lexicon: Lexicon | None) -> TokenTexts:
        """The tokens of a dictionary write nothing, and silence writes a space."""
        if lexicon is None or isinstance(lexicon._speller, Dictionary):
            return cls({})
        speller = lexicon._speller
        texts = {i: lexicon._names[i].encode() for i in speller.used_ids()}
        spaces = [lexicon._silence_id]
        if isinstance(speller, Characters):
            spaces.append(speller.separator)
        else:
            for piece, i in speller.ids.items():
                is_byte = speller._processor.is_byte(piece)
                text = texts[i].replace("\u2581".encode(), b" ")
                texts[i] = bytes([int(text[1:-1], 16)]) if is_byte else text
        return cls(texts | {i: b" " for i in spaces if i is not None})

    def words(self, tokens: Sequence[int]) -> list[Word]:
        """The words that `tokens` write."""
        texts = [self._texts.get(token, b"") for token in tokens]
        owners = [place for place, text in enumerate(texts) for _ in text]
        return [
            Word(
                normalize(found[0].decode(errors="replace")),
                owners[found.start()],
                owners[found.end() - 1] + 1,
            )
            for found in re.finditer(rb"\S+", b"".join(texts))
        ]


class Reading(NamedTuple):
    """The tokens of a path as a transcript has them."""

    tokens: list[int]
    places: list[int]  # for each, the token of the path that it is, or that it merged into
    words: list[Word]


def read_transcript(lexicon: Lexicon, text: str, tokens: Sequence[int], merged: bool) -> Reading:
    """The likeliest way for `text` to have become `tokens`.

    With `merged`, equal neighbours have become one. A word that the path bypassed is left out.
    """
    slots, names = lexicon._spell(text)[0], split_fields(text)
    if len(slots) != len(names):  # SentencePiece can rewrite one word as none or as several
        texts = TokenTexts.of_lexicon(lexicon)
        names = ["".join(word.text for word in texts.words(slot[0][0])) for slot in slots]
    pause: Slot = (((), 0.0),)
    if lexicon._silence_id is not None:
        p = lexicon.silence_prob
        options = (((), 1 - p), ((lexicon._silence_id,), p))
        pause = tuple((ids, math.log(chance)) for ids, chance in options if chance > 0)
    stages = [pause, *(stage for slot in slots for stage in (slot, pause))]
    choices = _parse(stages, tokens, merged)
    if choices is None:
        choices = _parse([stage + _OMITTED for stage in stages], tokens, merged)
    if choices is None:
        return Reading(list(tokens), list(range(len(tokens))), [])

    separator = getattr(lexicon._speller, "separator", None)
    spelled: list[int] = []
    words = []
    for stage, ids in enumerate(choices):
        first = len(spelled) + (stage > 1 and ids[:1] == (separator,))
        spelled += ids
        if stage % 2 and first < len(spelled):
            words.append(Word(names[stage // 2], first, len(spelled)))
    return Reading(spelled, places_in_path(spelled, merged), words)


def places_in_path(tokens: Sequence[int], merged: bool) -> list[int]:
    """For each of a transcript's tokens, its place among those of the path."""
    places: list[int] = []
    for i, token in enumerate(tokens):
        places.append(places[-1] + (not merged or token != tokens[i - 1]) if i else 0)
    return places


def _parse(stages: list[Slot], tokens: Sequence[int], merged: bool) -> list[tuple[int, ...]] | None:
    """The best choice from each stage such that together they spell `tokens`."""
    # For each stage and number of tokens spelled: the weight, the number before, and the choice.
    tables: list[dict[int, tuple[float, int, tuple[int, ...]]]] = [{0: (0.0, 0, ())}]
    for stage in stages:
        table: dict[int, tuple[float, int, tuple[int, ...]]] = {}
        for start, (total, _, _) in tables[-1].items():
            for ids, weight in stage:
                end = _match(ids, tokens, start, merged)
                if end is not None and (end not in table or total + weight > table[end][0]):
                    table[end] = total + weight, start, ids
        tables.append(table)
    end, choices = len(tokens), []
    if end not in tables[-1]:
        return None
    for table in reversed(tables[1:]):
        _, end, ids = table[end]
        choices.append(ids)
    return choices[::-1]


def _match(ids: tuple[int, ...], tokens: Sequence[int], at: int, merged: bool) -> int | None:
    for token in ids:
        if at < len(tokens) and tokens[at] == token:
            at += 1
        elif not (merged and at > 0 and tokens[at - 1] == token):
            return None
    return at
