"""Text for people to read, and names made safe for the files that hold it."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from asrloss.decoding._error_rate import is_same, pair_up

_SPACE = re.compile(r"[\x00-\x20]")
_NOT_IN_FILE_NAMES = re.compile(r'^\.|[\x00-\x1f/\\:*?"<>|%]')


def as_field(name: str) -> str:
    """An id as one field of a line: a space becomes `%20`."""
    return _SPACE.sub(lambda match: quote(match[0]), name)


def as_file_name(name: str) -> str:
    """An id as the name of a file that stays in its folder: a slash becomes `%2F`."""
    return _NOT_IN_FILE_NAMES.sub(lambda match: f"%{ord(match[0]):02X}", name)


def error_lines(reference: Sequence[str], hypothesis: Sequence[str]) -> Iterator[str]:
    """The two word sequences one above the other, with S, I or D under each error."""
    columns = [("ref:", "hyp:", "")]
    for said, heard in pair_up(reference, hypothesis):
        mark = "I" if said is None else "D" if heard is None else "S"
        columns.append((said or "*", heard or "*", "" if is_same(said, heard) else mark))
    widths = [max(map(_width, column)) for column in columns]
    for row in zip(*columns, strict=True):
        cells = (cell + " " * (n - _width(cell)) for cell, n in zip(row, widths, strict=True))
        if line := " ".join(cells).rstrip(" "):
            yield line


def _width(text: str) -> int:
    """The cells that a terminal gives to `text`."""
    shown = (character for character in text if not unicodedata.combining(character))
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in shown)
