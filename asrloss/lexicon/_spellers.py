"""The three ways from words to token ids: by dictionary, by characters and by word pieces.

Each `spell` returns one slot for each word, and the unknown words. The slots are meaningful only
if there are no unknown words or the speller has an `oov` to put in their place.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Any

from asrloss._spellings import Spellings
from asrloss.lexicon._dictionary import Entries

SPACE = "\u2581"  # as SentencePiece writes it

# The alternatives for one word: (token ids, log probability).
Slot = tuple[tuple[tuple[int, ...], float], ...]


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
        for word in words:
            try:
                ids = tuple(map(lookup, word))
            except KeyError:
                letters = self.spelling.letters(word)
                if not all(map(self.characters.__contains__, letters)):
                    unknown.append(word)
                found = (self.characters.get(letter, self.oov) for letter in letters)
                ids = tuple(i for i in found if i is not None)
            # The separator joins the next word, so that silence has one place between two words.
            slots.append(((separator + ids if slots else ids, 0.0),))
        return slots, unknown

    @cached_property
    def spelling(self) -> Spellings:
        return Spellings(self.characters)

    def used_ids(self) -> set[int]:
        return {i for i in (*self.characters.values(), self.separator, self.oov) if i is not None}

    def explain(self, word: str) -> str:
        character = next(c for c in self.spelling.letters(word) if c not in self.characters)
        return f"has the character {character!r}, which is not in the lexicon"


@dataclass
class Pieces:
    model: bytes
    ids: dict[int, int]  # from the model's id to ours, for each piece that can spell text
    oov: int | None

    def spell(self, words: list[str]) -> tuple[list[Slot], list[str]]:
        groups, unknown = self.split(words), []
        if not self._knows(chain.from_iterable(groups)):
            unknown = [w for w in words if not all(map(self._knows, self.split([w])))]
            unknown = unknown or [" ".join(words)]
        find, oov = self.ids.get, self.oov or 0
        return [((tuple([find(i, oov) for i, _ in group]), 0.0),) for group in groups], unknown

    def split(self, words: list[str]) -> list[list[tuple[int, bytes]]]:
        """The model's pieces and what each writes, in a group for each word.

        Words that share a piece share a group. Encoded one by one, words would differ from the
        model's own result wherever it adds no space to a sentence or has such pieces.
        """
        pieces = self._encode(" ".join(words))
        if not self._knows(pieces):  # A model need not normalise its text.
            pieces = self._encode(" ".join(map(self._respell, words)))
        groups: list[list[tuple[int, bytes]]] = []
        is_suffix, last, has_word = self.is_suffix, b"", False
        for piece, text in pieces:
            is_apart = last.endswith(b" ") and (is_suffix or last.strip())
            is_apart = is_apart or (text.startswith(b" ") and (not is_suffix or text.strip()))
            if not groups or (has_word and is_apart):
                groups.append([])
                has_word = False
            groups[-1].append((piece, text))
            last, has_word = text, has_word or bool(text.strip())
        return groups

    def _respell(self, word: str) -> str:
        """The word, or if the model cannot spell that, its equivalent in the model's letters."""
        return word if self._knows(self._encode(word)) else "".join(self._spelling.letters(word))

    def used_ids(self) -> set[int]:
        return {i for i in (*self.ids.values(), self.oov) if i is not None}

    def explain(self, word: str) -> str:
        return "cannot be spelled with the pieces of the lexicon"

    def _encode(self, text: str) -> list[tuple[int, bytes]]:
        """Each piece and what it writes; for an unknown one, the text that it stands for."""
        pieces, texts = self.processor.encode(text), self.texts
        if all(map(self.ids.__contains__, pieces)):
            return [(i, texts[i]) for i in pieces]
        names = self.processor.encode(text, out_type=str)
        return [
            (i, texts[i] if i in self.ids else name.replace(SPACE, " ").encode())
            for i, name in zip(pieces, names, strict=True)
        ]

    def _knows(self, pieces: Iterable[tuple[int, bytes]]) -> bool:
        return all(map(self.ids.__contains__, map(itemgetter(0), pieces)))

    @cached_property
    def processor(self) -> Any:
        return load_sentencepiece(self.model)

    @cached_property
    def texts(self) -> list[bytes]:
        """What each of the model's pieces writes. It is bytes, since it may be part of a letter."""
        processor, texts = self.processor, []
        for i in range(len(processor)):
            name = processor.id_to_piece(i)
            if processor.is_byte(i):
                texts.append(bytes([int(name[1:-1], 16)]))
            elif processor.is_unknown(i) or processor.is_control(i):
                texts.append(processor.decode([i]).encode())
            else:
                texts.append(name.replace(SPACE, " ").encode())
        return texts

    @cached_property
    def is_suffix(self) -> bool:
        """Whether a space belongs to the word before it."""
        ends = sum(self.texts[i].endswith(b" ") - self.texts[i].startswith(b" ") for i in self.ids)
        return ends > 0 or self.written("a").endswith(b" ")

    def keeps_words_apart(self) -> bool:
        """Whether a word always has the pieces that it has alone."""
        space = self.written("a")[-1:] if self.is_suffix else self.written("a")[:1]
        texts = (self.texts[i] for i in self.ids if self.texts[i].strip())
        inner = (text[:-1] if self.is_suffix else text[1:] for text in texts)
        return space == b" " and not any(b" " in text for text in inner)

    def written(self, word: str) -> bytes:
        """The word as the model normalises it."""
        return b"".join(part for _, part in self._encode(self._respell(word)))

    @cached_property
    def _spelling(self) -> Spellings:
        return Spellings(set("".join(map(self.processor.id_to_piece, self.ids))))


Speller = Dictionary | Characters | Pieces


def load_sentencepiece(model: bytes) -> Any:
    try:
        import sentencepiece
    except ImportError as error:
        raise ImportError("a SentencePiece lexicon needs: pip install sentencepiece") from error
    processor = sentencepiece.SentencePieceProcessor()
    processor.LoadFromSerializedProto(model)
    return processor
