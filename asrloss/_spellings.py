"""Which of a model's symbols a piece of text names."""

import unicodedata
from collections.abc import Collection
from typing import Any, TypeVar

from asrloss._text import normalize

Symbol = TypeVar("Symbol")

_MOST_PARTS = 32  # of one letter; Unicode's stream-safe text has no more


def split_letters(text: str) -> list[str]:
    """Each character together with its accents, and whatever else NFC joins to it."""
    letters: list[str] = []
    for part in text:
        last = letters[-1] if letters else ""
        is_accent = unicodedata.combining(_decompose(part)[0])
        if last and (is_accent or normalize(last + part) != normalize(last) + normalize(part)):
            letters[-1] += part
        else:
            letters.append(part)
    return letters


def _decompose(text: str) -> str:
    return unicodedata.normalize("NFD", text)


class Spellings:
    """Finds text among `symbols` by its exact spelling, or else by a canonically equivalent one."""

    def __init__(self, symbols: Collection[Any]) -> None:
        self._symbols = symbols
        self._unnormalized: dict[str, Any] = {}
        for symbol in symbols:
            self.note(symbol)

    def note(self, symbol: Any) -> None:
        """Take in a symbol that was added to `symbols`."""
        if isinstance(symbol, str) and (form := normalize(symbol)) != symbol:
            self._unnormalized[form] = min(symbol, self._unnormalized.get(form, symbol))

    def __call__(self, text: Symbol) -> Symbol:
        """The symbol, or `text` itself if there is none. Among equivalents, NFC comes first."""
        if text in self._symbols or not isinstance(text, str):
            return text
        form: Any = normalize(text)
        return form if form in self._symbols else self._unnormalized.get(form, text)

    def letters(self, text: str) -> list[str]:
        """`text` as a sequence of symbols. What they cannot spell is left as characters."""
        if all(map(self._symbols.__contains__, text)):
            return list(text)
        return [
            symbol
            for letter in split_letters(text)
            for symbol in self._spell(letter)
            or [s for part in normalize(letter) for s in self._spell(part) or part]
        ]

    def _spell(self, letter: str) -> list[str]:
        """One letter; an alphabet may join or separate any of its accents or Hangul jamo."""
        if all(map(self._symbols.__contains__, letter)):
            return list(letter)
        if (whole := self(letter)) in self._symbols:
            return [whole]
        parts = _decompose(letter)
        for cut in range(len(parts) - 1, 0, -1) if len(parts) <= _MOST_PARTS else ():
            head, last = parts[:cut] + parts[cut + 1 :], self(parts[cut])
            is_last = last in self._symbols and _decompose(head + last) == parts
            if is_last and (first := self._spell(normalize(head))):
                return [*first, last]
        return []
