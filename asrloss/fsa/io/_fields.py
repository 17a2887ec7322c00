"""Lines of fields as arrays, so that a reader does no work in Python for each field."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from asrloss.engine._runtime import native


class Rows:
    """The lines of text that are not blank, split as `split_fields` splits them.

    Attributes:
        names: the distinct fields.
        numbers: the value of each, as `parse_number` gives it, or NaN.
        ids: for every field in turn, its place in `names`.
        starts, widths, lines: each row's first place in `ids`, number of fields and line number.
    """

    def __init__(self, text: str, first_line: int = 1) -> None:
        utf8 = text.encode(errors="backslashreplace")
        self.names, self.numbers, self.ids, self._splits, breaks = native.split_rows(utf8)
        self.starts, self.widths = self._splits[:-1], np.diff(self._splits)
        self.lines = first_line + breaks

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, row: int) -> list[str]:
        return [self.names[i] for i in self.ids[self._splits[row] : self._splits[row + 1]]]

    def split(self) -> Iterator[tuple[int, str, tuple[str, ...]]]:
        """Each row's line number, first field and other fields. Equal fields are one string."""
        fields = tuple(np.array(self.names, object)[self.ids].tolist())
        rests = [fields[start + 1 : end] for start, end in pairwise(self._splits.tolist())]
        firsts = map(fields.__getitem__, self.starts.tolist())
        return zip(self.lines.tolist(), firsts, rests, strict=True)
