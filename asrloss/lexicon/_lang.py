"""The directories in which Kaldi and icefall keep a lexicon with its tokens."""

from pathlib import Path

from asrloss._text import StrPath, iter_lines, split_fields
from asrloss.fsa.io._fields import Rows
from asrloss.lexicon._entries import Entries
from asrloss.lexicon._file import read_rows, to_entries
from asrloss.lexicon._tokens import FixedIds, fixed_ids

# In order of preference. The last has no probabilities, but it is all that Kaldi's data/lang has.
_LEXICONS = ("lexiconp.txt", "lexicon.txt", "phones/align_lexicon.txt")
SILENCES = ("phones/optional_silence.txt", "optional_silence.txt")


class Lang:
    def __init__(self, directory: StrPath, encoding: str | None) -> None:
        self.folder, self.encoding = Path(directory), encoding
        if not self.folder.is_dir():
            raise ValueError(f"{directory} is not a directory; for a file use Lexicon.from_file")
        self.tokens: FixedIds | None = fixed_ids(self._find("tokens.txt", "phones.txt"), encoding)

    def _find(self, *names: str) -> Path | None:
        paths = (self.folder / f"{name}{suffix}" for name in names for suffix in ("", ".gz"))
        path = next((path for path in paths if path.exists()), None)
        if path and Path(f"{path}.gz").exists():
            raise ValueError(f"{path} and {path.name}.gz both exist; remove one")
        return path

    def entries(self, remove_stress: bool) -> Entries:
        path = self._find(*_LEXICONS)
        if path is None:
            raise ValueError(f"{self.folder} has none of {', '.join(_LEXICONS)}")
        table = self.tokens or ()
        if not path.name.startswith("align_"):
            # With a table, a probability where none should be is an unknown token, and so an error.
            probabilities = path.name.startswith("lexiconp") or (False if self.tokens else None)
            rows, weights = read_rows(path, table, probabilities, self.encoding)
            return to_entries(path, table, rows, weights, remove_stress)
        rows = []
        for line, word, fields in Rows("\n".join(iter_lines(path, self.encoding))).split():
            if fields[:1] != (word,):
                raise ValueError(f"{path}, line {line}: each line must start with its word twice")
            if word != "<eps>":  # optional silence
                rows.append((line, word, fields[1:]))
        return to_entries(path, table, rows, {}, remove_stress)

    def symbol(self, *names: str) -> str | None:
        path = self._find(*names)
        symbols = split_fields(" ".join(iter_lines(path, self.encoding))) if path else []
        if len(symbols) > 1:
            raise ValueError(f"{path}: must hold one symbol, not {len(symbols)}")
        return symbols[0] if symbols else None
