"""Which of a model's symbols a piece of text names."""

from collections.abc import Collection
from typing import Any, TypeVar

from asrloss._text import normalize

Symbol = TypeVar("Symbol")


class Spellings:
    """Finds text among `symbols` by its exact spelling, or else by a canonically equivalent one."""

    def __init__(self, symbols: Collection[Any]) -> None:
        self._symbols = symbols
        self._unnormalized: dict[str, str] = {}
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
        return form if form in self._symbols else self._unnormalized.get(form, text)  # type: ignore[return-value]
