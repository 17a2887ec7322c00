"""How every text file is read and every line or transcript is split."""

import codecs
import gzip
import io
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

StrPath = str | os.PathLike[str]

MAX_LINE = 2**24  # characters
MAX_BYTES = 2**33  # of a file, after decompression
# Text shrinks to between a third and a twentieth, and endless repetition to a thousandth.
MAX_EXPANSION = 100
FREE_EXPANSION = 2**24  # bytes that any gzip may expand to
_CHUNK = 2**21

# str.split() would also cut a word at a no-break or ideographic space.
_FIELD = re.compile(r"[^ \t\r\n]+")
# Files that were joined by `cat` have a byte order mark at the start of each. Alone, it is a word.
_JOINED_MARK = re.compile(r"^\ufeff(?![ \t])", re.MULTILINE)
# float() alone would also take "nan", "1_0" and the digits of other scripts.
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.ASCII | re.I)


def normalize(text: str) -> str:
    """Compose accents (NFC), so that text which looks the same compares equal."""
    return unicodedata.normalize("NFC", text)


def split_fields(text: str) -> list[str]:
    """The normalised fields of a line or words of a transcript."""
    if text.isascii() and text.isprintable():  # The usual transcript, at a third of the cost.
        return text.split()
    return _FIELD.findall(normalize(text))


def split_lines(text: str) -> list[str]:
    """Lines as an editor numbers them; str.splitlines() also breaks at form feeds and the like."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")


def parse_number(field: str) -> float | None:
    """The value of a decimal number or an infinity, and None for anything else."""
    return float(field) if _NUMBER.fullmatch(field) else None


def read_lines(path: StrPath) -> list[str]:
    """All that `iter_lines` yields."""
    return list(iter_lines(path))


def read_table_lines(path: StrPath) -> list[str]:
    """The same for a table of symbols.

    A vocabulary drawn from marked text can hold a word both with a byte order mark and without, or
    the mark alone. Those keep theirs.
    """
    lines = [line for _, block in _blocks(path) for line in normalize(block).split("\n")]
    marked = [i for i, line in enumerate(lines) if line.startswith("\ufeff")]
    if marked:
        taken = {"", *(field for line in lines for field in split_fields(line)[:1])}
        for i in marked:
            if split_fields(lines[i])[0][1:] not in taken:
                lines[i] = lines[i][1:]
    return lines


def iter_lines(path: StrPath, *, composed: bool = True) -> Iterator[str]:
    """The normalised lines, blank ones included, of a plain or gzipped text file.

    The encoding is UTF-8, UTF-16 with a byte order mark, or else Latin-1 in its Windows form.
    Paths must stay as they are written, so read them with `composed=False`.
    """
    for _, block in iter_blocks(path, composed=composed):
        yield from block.split("\n")


def iter_blocks(path: StrPath, *, composed: bool = True) -> Iterator[tuple[int, str]]:
    """The same lines, many at a time with "\\n" between them, after the number of the first."""
    for number, block in _blocks(path):
        if "\ufeff" in block:
            block = _JOINED_MARK.sub("", block)
        yield number, normalize(block) if composed else block


def _blocks(path: StrPath) -> Iterator[tuple[int, str]]:
    with open(os.fspath(path), "rb") as file:
        # The encoding is known only at the end, so the file is read twice, which a pipe cannot be.
        source = file if file.seekable() else _drain(path, file)
        decoder = codecs.getincrementaldecoder(_encoding(path, source))("surrogateescape")
        lines = io.IncrementalNewlineDecoder(decoder, translate=True)
        number, rest = 1, ""
        for chunk in _chunks(path, source):
            try:
                text = rest + lines.decode(chunk, final=not chunk)
            except UnicodeDecodeError as error:
                raise _undecodable(path, f"line {number} or later", error.reason) from None
            first = text.find("\n")
            if (len(text) if first < 0 else first) > MAX_LINE:
                raise ValueError(f"{path}, line {number}: longer than {MAX_LINE:,} characters")
            if chunk and first < 0:
                rest = text
                continue
            block, _, rest = text.rpartition("\n") if chunk else (text, "", "")
            _check_text(path, number, block)
            yield number, block.removeprefix("\ufeff") if number == 1 else block
            number += block.count("\n") + 1


def _drain(path: StrPath, pipe: BinaryIO) -> BinaryIO:
    copy = io.BytesIO()
    while copy.write(pipe.read(_CHUNK)):
        _check_size(path, copy.tell())
    return copy


def _check_size(path: StrPath, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{path}: holds more than {MAX_BYTES / 2**30:g} GiB of text")


def _chunks(path: StrPath, source: BinaryIO) -> Iterator[bytes]:
    """The decompressed bytes from the start, and lastly an empty chunk."""
    source.seek(0)
    is_gzip = source.read(2) == b"\x1f\x8b"
    source.seek(0)
    stream = gzip.GzipFile(fileobj=source) if is_gzip else source
    size = 0
    try:
        while chunk := stream.read(_CHUNK):
            size += len(chunk)
            _check_size(path, size)
            if is_gzip and size > max(FREE_EXPANSION, MAX_EXPANSION * source.tell()):
                raise ValueError(
                    f"{path}: the gzip data expands more than {MAX_EXPANSION} times, which real "
                    "text does not; if it is sound, decompress it first"
                )
            yield chunk
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    yield b""


def _encoding(path: StrPath, source: BinaryIO) -> str:
    chunks = _chunks(path, source)
    start = next(chunks)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start.startswith(codecs.BOM_UTF8) or b"\0" in start:
        return "utf-8"
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    valid = invalid = 0
    for chunk in chain([start], chunks):
        text = decoder.decode(chunk, final=not chunk)
        if not text.isascii():
            readable = len(text.encode(errors="ignore").decode())
            invalid += len(text) - readable
            valid += readable - len(text.encode("ascii", "ignore"))
    # Latin-1 is seldom valid UTF-8 by chance. So a few stray bytes among many sound characters are
    # damage, and reading them as Latin-1 would garble the rest.
    return "utf-8" if valid >= invalid else "cp1252"


def _check_text(path: StrPath, number: int, block: str) -> None:
    def line_at(position: int) -> str:
        return f"line {number + block.count(chr(10), 0, position)}"

    if (position := block.find("\0")) >= 0:
        raise ValueError(
            f"{path}, {line_at(position)}: holds NUL bytes; the file must be text, such as UTF-8, "
            "and compressed by gzip if at all"
        )
    if block.isascii():
        return
    try:
        block.encode()
    except UnicodeEncodeError as error:
        byte = ord(block[error.start]) & 0xFF
        raise _undecodable(path, line_at(error.start), f"byte {byte:#x}") from None


def _undecodable(path: StrPath, place: str, cause: str) -> ValueError:
    return ValueError(f"{path}, {place}: cannot decode the text ({cause}); save it all as UTF-8")
