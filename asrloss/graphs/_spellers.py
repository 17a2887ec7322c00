"""The three ways from words to token ids: by dictionary, by characters and by word pieces.

Each `spell` returns one slot for each word, and the unknown words. The slots are meaningful only
if there are no unknown words or the speller has an `oov` to put in their place.
"""

import unicodedata
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from asrloss._spellings import Spellings
from asrloss._text import normalize

# The alternatives for one word: (token ids, log probability).
Slot = tuple[tuple[tuple[int, ...], float], ...]


@dataclass
class Dictionary:
    words: dict[str, Slot]
    oov: Slot | None

    def spell(self, words: list[str]) -> tuple[list[Slot], list[str]]:
        known = self.words
        try:
            return [known[word] for word in words], []
        except KeyError:
            words = list(map(self.spelling, words))
            slots = [known.get(word, self.oov or ()) for word in words]
            return slots, [word for word in words if word not in known]

    @cached_property
    def spelling(self) -> Spellings:
        return Spellings(self.words)

    def used_ids(self) -> set[int]:
        slots = (*self.words.values(), self.oov or ())
        return set(chain.from_iterable(ids for ids, _ in chain.from_iterable(slots)))

    def explain(self, word: str) -> str:
        return "is not in the lexicon"


@dataclass
class Characters:
    characters: dict[str, int]
    separator: int | None
    oov: int | None

    def spell(self, words: list[str]) -> tuple[list[Slot], list[str]]:
        slots: list[Slot] = []
        unknown = []
        lookup = self.characters.__getitem__
        separator = () if self.separator is None else (self.separator,)
        for word in map(normalize, words):
            try:
                ids = tuple(map(lookup, word))
            except KeyError:
                parts = [self._decomposed(character) for character in word]
                if not all(parts):
                    unknown.append(word)
                stand_in = [] if self.oov is None else [self.oov]
                ids = tuple(i for part in parts for i in part or stand_in)
            # The separator joins the next word, so that silence has one place between two words.
            slots.append(((separator + ids if slots else ids, 0.0),))
        return slots, unknown

    def used_ids(self) -> set[int]:
        return {i for i in (*self.characters.values(), self.separator, self.oov) if i is not None}

    def explain(self, word: str) -> str:
        character = next(c for c in word if not self._decomposed(c))
        return f"has the character {character!r}, which is not in the lexicon"

    def _decomposed(self, character: str) -> list[int]:
        """Words arrive composed, but an alphabet may list accents or Hangul jamo separately."""
        for form in (character, unicodedata.normalize("NFD", character)):
            if all(part in self.characters for part in form):
                return [self.characters[part] for part in form]
        return []


@dataclass
class Pieces:
    model: bytes
    ids: dict[int, int]  # from the model's id to ours, for each piece that can spell text
    oov: int | None

    def spell(self, words: list[str]) -> tuple[list[Slot], list[str]]:
        # Encoded one by one, words would differ from the model's own result for the sentence
        # wherever the model adds no leading space or has pieces that span words.
        pieces = self._processor.encode(" ".join(words))
        groups: list[list[int]] = []
        for piece in pieces:
            if not groups or piece in self._word_starts:
                groups.append([])
            if (i := self.ids.get(piece, self.oov)) is not None:
                groups[-1].append(i)
        unknown = []
        if not self._knows(pieces):
            unknown = [w for w in words if not self._knows(self._processor.encode(w))]
            unknown = unknown or [" ".join(words)]
        return [((tuple(group), 0.0),) for group in groups], unknown

    def used_ids(self) -> set[int]:
        return {i for i in (*self.ids.values(), self.oov) if i is not None}

    def explain(self, word: str) -> str:
        return "cannot be spelled with the pieces of the lexicon"

    def _knows(self, pieces: list[int]) -> bool:
        return all(map(self.ids.__contains__, pieces))

    @cached_property
    def _processor(self) -> Any:
        return load_sentencepiece(self.model)

    @cached_property
    def _word_starts(self) -> set[int]:
        name = self._processor.id_to_piece
        return {i for i in range(len(self._processor)) if name(i).startswith("\u2581")}


def load_sentencepiece(model: bytes) -> Any:
    try:
        import sentencepiece
    except ImportError as error:
        raise ImportError("a SentencePiece lexicon needs: pip install sentencepiece") from error
    processor = sentencepiece.SentencePieceProcessor()
    processor.LoadFromSerializedProto(model)
    return processor
