"""How every text file is read and every line or transcript is split."""

import codecs
import gzip
import io
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from typing import Any

StrPath = str | os.PathLike[str]

MAX_LINE, MAX_FILE = 2**24, 2**33  # characters
# Text shrinks to between a third and a twentieth, and endless repetition to a thousandth.
MAX_EXPANSION, FREE_EXPANSION = 100, 2**24
_CHUNK = 2**21
_REMEDY = "save the file as UTF-8, or name its encoding with encoding="

# str.split() would also cut a word at a no-break or ideographic space.
_FIELD = re.compile(r"[^ \t\r\n]+")
# Files that were joined by `cat` have a byte order mark at the start of each. Alone, it is a word.
_JOINED_MARK = re.compile(r"^\ufeff(?![ \t])", re.MULTILINE)
# float() alone would also take "nan", "1_0" and the digits of other scripts.
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.ASCII | re.I)
_MARKED = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")

# No text holds NUL, so one search finds the line of either fault.
codecs.register_error("asrloss.nul", lambda error: ("\0", getattr(error, "end", 0)))


def normalize(text: str) -> str:
    """The form (NFC) that equivalent spellings share."""
    return unicodedata.normalize("NFC", text)


def split_fields(text: str) -> list[str]:
    """The fields of a line or the words of a transcript."""
    return text.split() if text.isprintable() else _FIELD.findall(text)


def split_lines(text: str) -> list[str]:
    """Lines as an editor numbers them; str.splitlines() also breaks at form feeds and the like."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")


def parse_number(field: str) -> float | None:
    """The value of a decimal number or an infinity, and None for anything else."""
    return float(field) if _NUMBER.fullmatch(field) else None


def iter_lines(path: StrPath, encoding: str | None = None, remedy: str = _REMEDY) -> Iterator[str]:
    """The lines of a plain or gzipped file. A byte order mark outranks `encoding`.

    `remedy` ends the error for a file in another encoding.
    """
    for _, block in iter_blocks(path, encoding, remedy):
        yield from block.split("\n")


def iter_blocks(
    path: StrPath, encoding: str | None = None, remedy: str = _REMEDY, *, keep_marks: bool = False
) -> Iterator[tuple[int, str]]:
    """The same lines, many at a time with "\\n" between them, after the number of the first."""
    try:
        with open(os.fspath(path), "rb") as file:
            stream: Any = gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
            start = stream.peek(4)
            marked = (name for name in _MARKED if start.startswith("\ufeff".encode(name)))
            encoding = next(marked, "utf-8" if encoding is None else encoding)
            text = io.TextIOWrapper(stream, encoding, "asrloss.nul")
            number, size, block = 1, 0, "\n"
            while block.endswith("\n"):
                block = text.read(_CHUNK) + text.readline(MAX_LINE + 1)
                size += len(block)
                if size > MAX_FILE:
                    raise ValueError(f"{path}: holds more than {MAX_FILE:,} characters")
                if file.seekable() and size > max(FREE_EXPANSION, MAX_EXPANSION * file.tell()):
                    cause = f"the gzip data expands more than {MAX_EXPANSION} times"
                    raise ValueError(f"{path}: {cause}; if it is sound, decompress it first")
                lines = block.removesuffix("\n").removeprefix("\ufeff" * (number == 1))
                if (place := lines.find("\0")) >= 0:
                    number += lines.count("\n", 0, place)
                    raise ValueError(f"{path}, line {number}: is not {encoding} text; {remedy}")
                last = number + lines.count("\n")
                if len(lines) - lines.rfind("\n") - 1 > MAX_LINE:
                    raise ValueError(f"{path}, line {last}: longer than {MAX_LINE:,} characters")
                is_marked = "\ufeff" in lines and not keep_marks
                yield number, _JOINED_MARK.sub("", lines) if is_marked else lines
                number = last + 1
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"{path}: cannot be read with encoding={encoding!r} ({error})") from None
