import gzip
import math
import os

import pytest

from asrloss import _text
from asrloss._text import iter_lines, parse_number, split_fields

TEXT = "déjà d e\n\nvu v y"


def read_lines(path, encoding=None):
    return list(iter_lines(path, encoding))


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        ("\ufeff" + TEXT).encode("utf-16-le"),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        ("\ufeff" + TEXT).encode("utf-32-le"),
        ("\ufeff" + TEXT).encode("utf-32-be"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
    ],
    ids=["utf-8", "bom", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "crlf", "cr"],
)
def test_every_form_gives_the_same_lines(tmp_path, data, compress):
    path = tmp_path / "file"
    path.write_bytes(compress(data))
    assert read_lines(path) == ["déjà d e", "", "vu v y"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("да", "cp1251"), ("it\u2019s", "cp1252"), ("你好", "gbk"), ("ねこ", "shift_jis")],
)
def test_another_encoding_must_be_named(tmp_path, text, encoding):
    path = tmp_path / "file"
    path.write_bytes(f"plain\r\n{text}".encode(encoding))
    with pytest.raises(ValueError, match=r"file, line 2: is not utf-8 text.*encoding="):
        read_lines(path)
    assert read_lines(path, encoding) == ["plain", text]
    path.write_bytes(text.encode("utf-8-sig"))
    assert read_lines(path, encoding) == [text]


@pytest.mark.parametrize("encoding", ["klingon", "hex", "", "utf-16"])
def test_an_encoding_that_cannot_be_used(tmp_path, encoding):
    (tmp_path / "file").write_bytes(b"text")
    with pytest.raises(ValueError, match=f"file: cannot be read with encoding='{encoding}'"):
        read_lines(tmp_path / "file", encoding)


def test_text_stays_as_it_is_written(tmp_path):
    (tmp_path / "file").write_bytes("e\u0301 \u095b".encode())
    assert read_lines(tmp_path / "file") == ["e\u0301 \u095b"]


def test_only_line_breaks_end_a_line(tmp_path):
    (tmp_path / "file").write_bytes("a\x0cb\x85c\u2028d\ne".encode())
    assert read_lines(tmp_path / "file") == ["a\x0cb\x85c\u2028d", "e"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(TEXT.encode())[:-6], "cut short"),
        (b"\x1f\x8bnot gzip at all", "damaged"),
        (TEXT.encode("utf-16-le"), "line 1: is not utf-8 text"),
        (TEXT.encode("utf-16")[:-1], "line 3: is not utf-16-le text"),
        (b"\xef\xbb\xbfd\xe9j\xe0", "line 1: is not utf-8 text"),
    ],
    ids=["short gzip", "not gzip", "unmarked utf-16", "short utf-16", "false mark"],
)
def test_unreadable_files_are_named(tmp_path, data, cause):
    (tmp_path / "bad.txt").write_bytes(data)
    with pytest.raises(ValueError, match=rf"bad\.txt.*{cause}"):
        read_lines(tmp_path / "bad.txt")


def test_fields_end_at_spaces_tabs_and_line_breaks_only():
    text = " a\u00a0b \t c\u3000d\r\ne\u0301 "
    assert split_fields(text) == ["a\u00a0b", "c\u3000d", "e\u0301"]
    assert split_fields(" \t") == []


def test_numbers():
    good = {"1": 1, "-.5": -0.5, "2.": 2, "1E-3": 1e-3, "Infinity": math.inf, "-inf": -math.inf}
    assert {field: parse_number(field) for field in good} == good
    for field in ["nan", "1_0", "0,5", "\u0661", "", "e3", "1.0f"]:
        assert parse_number(field) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("chunk", [3, 4, 5, 7, 11])
def test_chunks_may_end_anywhere(tmp_path, monkeypatch, encoding, chunk):
    monkeypatch.setattr(_text, "_CHUNK", chunk)
    (tmp_path / "file").write_bytes("plain text\r\n\r\nit\u2019s déjà\rvu\r\n".encode(encoding))
    assert read_lines(tmp_path / "file", encoding) == ["plain text", "", "it\u2019s déjà", "vu", ""]
    (tmp_path / "file").write_bytes("plain text\r\n\r\né\rv\0u\n".encode(encoding))
    with pytest.raises(ValueError, match="line 4: is not"):
        read_lines(tmp_path / "file", encoding)


def test_files_that_were_joined(tmp_path):
    parts = [gzip.compress(text.encode("utf-8-sig")) for text in ("a\n", "b")]
    (tmp_path / "file").write_bytes(b"".join(parts))
    assert read_lines(tmp_path / "file") == ["a", "b"]


def test_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, gzip.compress(TEXT.encode("utf-16")))
    os.close(writing)
    assert read_lines(f"/dev/fd/{reading}") == TEXT.split("\n")
    os.close(reading)
