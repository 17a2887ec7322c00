"""`SymbolTable`, and its files."""

import pickle

import numpy as np
import pytest
import torch
from shared_data import FORMATS, needs_samples

from asrloss.fsa import SymbolTable

SYMBOLS, FST = FORMATS / "symbols", FORMATS / "fst"


def test_symbol_table(tmp_path):
    table = SymbolTable.from_str("\ufeffb\t5\r\n\r\n<blk> 0\r\n 2\r\ne\u0301 3 \r\n7 1")
    assert (table.eps, len(table), table.ids) == ("<blk>", 5, [0, 1, 2, 3, 5])
    assert table.symbols == [" ", "7", "<blk>", "b", "e\u0301"]
    keys = "7", "e\u0301", "é", np.int32(5), torch.tensor(2).int()
    assert [table[k] for k in keys] == [1, 3, 3, "b", " "]
    assert "b" in table and 5 in table and 7 not in table
    assert [table.add("c"), table.add("b"), table.add("d", 4), table.add("f")] == [6, 5, 4, 7]
    table.to_file(tmp_path / "words.txt")
    assert SymbolTable.from_file(tmp_path / "words.txt") == table != SymbolTable()
    assert pickle.loads(pickle.dumps(table)).add("g") == 8
    with pytest.raises(KeyError):
        table["g"]
    with pytest.raises(ValueError, match="'b' has it"):
        table.add("g", 5)
    with pytest.raises(TypeError, match="taken for an id"):
        table.add(3)
    with pytest.raises(ValueError, match="format 2"):
        table.__setstate__({"version": 2})
    table.add("two words")
    with pytest.raises(ValueError, match="'two words'"):
        table.to_str()


def test_merging_tables():
    first = SymbolTable.from_str("a 1")
    assert first.merge(SymbolTable.from_str("b 3\na 1")).to_str() == "<eps> 0\na 1\nb 3\n"
    assert len(first) == 2
    for text, message in (("a 2", "'a' is 1 in one"), ("b 1", "'a' has it")):
        with pytest.raises(ValueError, match=message):
            first.merge(SymbolTable.from_str(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 1\nb", "line 2: expected a symbol and its id"),
        ("a,1", "line 1: expected"),
        ("a b 1", "line 1: expected"),
        ("a -1", "line 1.*'-1'"),
        ("a 2147483648", "line 1.*'2147483648'"),
        ("symbol id\na 1", "line 1.*'id'"),
        ("a 1\n\na 2", "line 3: the symbol 'a' is already on line 1"),
        ("a 1\nb 01", "line 2: the id 1 is already on line 1"),
        ("Version 7\n<eps> 0\na 1", "line 1: 'Version' may be a title"),
        ("phones: 2\na 0\nb 1", "line 1: 'phones:' may be a title"),
        ("Tokens\na\nb", "line 1: 'Tokens' may be a title"),
        ("a 2\n<eps> 1", "line 2: <eps> must have id 0"),
    ],
)
def test_bad_symbol_files(text, message, tmp_path):
    (tmp_path / "words.txt").write_text(text)
    with pytest.raises(ValueError, match=rf"words\.txt, {message}"):
        SymbolTable.from_file(tmp_path / "words.txt")


def test_a_symbol_that_is_named_like_a_title():
    assert SymbolTable.from_str("word 0\nversion 1").symbols == ["version", "word"]
    assert SymbolTable.from_str("blank\nword").symbols == ["blank", "word"]


def test_an_empty_symbol_file_is_refused(tmp_path):
    (tmp_path / "words.txt").write_text("\n")
    with pytest.raises(ValueError, match=r"words\.txt: the file holds no symbols"):
        SymbolTable.from_file(tmp_path / "words.txt")


def test_a_table_without_ids():
    assert SymbolTable.from_str("<blank>\n7\na\n\n").to_str() == "<blank> 0\n7 1\na 2\n"
    for text in (
        "a,1\nb,2",
        "a,1\nAH0,2",
        "a;1\n#0;2",
        "symbol;id\na;1",
        "a\u00a01\nb\u00a02",
        "words.txt",
    ):
        with pytest.raises(ValueError, match="line 1: expected a symbol and its id"):
            SymbolTable.from_str(text)


def test_a_byte_order_mark_that_is_part_of_a_symbol(tmp_path):
    text = "\ufeffthe 1\n\ufeffthe 2\n\ufeff 3\n\ufeffjoined 4\n"
    (tmp_path / "words.txt").write_text(text, encoding="utf-8")
    table = SymbolTable.from_file(tmp_path / "words.txt")
    assert [table[i] for i in range(1, 5)] == ["the", "\ufeffthe", "\ufeff", "joined"]


@needs_samples
@pytest.mark.parametrize("name", ["kaldi_small_words.txt", "wenet_librispeech_bpe_units.txt"])
def test_real_symbol_files(name):
    text = (SYMBOLS / name).read_text(encoding="utf-8")
    assert SymbolTable.from_file(SYMBOLS / name).to_str().split() == text.split()


@needs_samples
def test_the_real_tables_of_labels_and_states():
    for path in [*FST.rglob("*.syms"), *FST.glob("mfa_lexicon/*.txt")]:
        table = SymbolTable.from_file(path)
        expected = {s: int(i) for s, i in map(str.split, path.read_text().splitlines())}
        assert {symbol: table[symbol] for symbol in table.symbols} == expected
