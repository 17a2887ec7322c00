"""How every text file is read and every line or transcript is split."""

import codecs
import gzip
import os
import re
import unicodedata
import zlib
from pathlib import Path

StrPath = str | os.PathLike[str]

# str.split() would also cut a word at a no-break or ideographic space.
_FIELD = re.compile(r"[^ \t\r\n]+")
# float() alone would also take "nan", "1_0" and the digits of other scripts.
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.ASCII | re.I)


def normalize(text: str) -> str:
    """Compose accents (NFC), so that text which looks the same compares equal."""
    return unicodedata.normalize("NFC", text)


def split_fields(text: str) -> list[str]:
    """The normalised fields of a line or words of a transcript."""
    return _FIELD.findall(normalize(text))


def split_lines(text: str) -> list[str]:
    """Lines as an editor numbers them; str.splitlines() also breaks at form feeds and the like."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")


def parse_number(field: str) -> float | None:
    """The value of a decimal number or an infinity, and None for anything else."""
    return float(field) if _NUMBER.fullmatch(field) else None


def read_lines(path: StrPath) -> list[str]:
    """The normalised lines, blank ones included, of a plain or gzipped text file.

    The encoding is UTF-8, UTF-16 with a byte order mark, or else Latin-1 in its Windows form.
    """
    data = Path(path).read_bytes()
    try:
        text = _decode(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: cannot decode the text ({error}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path}: holds NUL bytes; it must be text, such as UTF-8")
    return split_lines(normalize(text))


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        if data.startswith(codecs.BOM_UTF8):
            raise
        return data.decode("cp1252")
