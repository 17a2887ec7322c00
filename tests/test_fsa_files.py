"""Graphs as dicts, as text with attributes and as drawings; symbol tables; the manual."""

import pickle
import re
import shutil
import struct
import sys
from pathlib import Path
from xml.etree import ElementTree

import graphviz
import numpy as np
import pytest
import torch

import asrloss.fsa as k2
from asrloss.fsa import Fsa, RaggedTensor, SymbolTable

ROOT = Path(__file__).parents[1]
SYMBOLS = ROOT.parent / "shared" / "data" / "formats" / "symbols"
TEXT = "0 1 7 8 0.5\n1 2 -1 -1 0.25\n2\n"
HALF, QUARTER = struct.unpack("2i", struct.pack("2f", 0.5, 0.25))
ROWS = [[0, 1, 7, HALF], [1, 2, -1, QUARTER]]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def through_a_file(state, folder):
    torch.save(state, folder / "L.pt")
    return Fsa.from_dict(torch.load(folder / "L.pt", weights_only=True))


def test_the_dict_is_that_of_k2(tmp_path):
    fsa = through_a_file({"arcs": ints(ROWS), "aux_labels": ints([8, -1])}, tmp_path)
    assert k2.to_str(fsa) == TEXT
    state = {name: value.tolist() for name, value in fsa.requires_grad_().as_dict().items()}
    assert state == {"arcs": ROWS, "aux_labels": [8, -1]}
    flat = k2.to_tensor(k2.create_fsa_vec([fsa, Fsa.from_str("")]))
    assert flat.tolist() == [2, 0, 0, 3, 3, 0, 2, 2, *ROWS[0], *ROWS[1]]
    for broken in (flat[:-1], flat[1:], flat[:0], ints([-1, 0])):
        with pytest.raises(ValueError, match="not a vector of graphs"):
            Fsa(broken)
    with pytest.raises(TypeError, match="'arcs'"):
        Fsa.from_dict({"model": 1})


def test_dicts_keep_everything(tmp_path):
    fsa = Fsa.from_str(TEXT).convert_attr_to_ragged_("aux_labels")
    fsa.scores = torch.tensor([0.1, -1e300], dtype=torch.float64, requires_grad=True)
    fsa.lm_scores, fsa.labels_sym = fsa.scores * 2, SymbolTable.from_str("a 7")
    empty = Fsa.from_str("")
    for graph in (fsa, empty, k2.create_fsa_vec([fsa, empty, fsa]), k2.create_fsa_vec([])):
        other = through_a_file(graph.as_dict(), tmp_path)
        assert (other.shape, other.to_str()) == (graph.shape, graph.to_str())
        assert other._notes == graph._notes
        for name, value in graph.named_tensor_attr():
            assert getattr(other, name).tolist() == value.tolist()
            assert not getattr(other, name).requires_grad


@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch cannot yet load under another name")
def test_a_ragged_tensor_saved_by_k2(tmp_path, monkeypatch):
    state = ints([0, 2, 2]), "row_ids1", ints([4, 5])
    module = sys.modules[__name__]
    theirs = type("Theirs", (), {"__getstate__": lambda self: state, "__module__": __name__})
    monkeypatch.setattr(module, "Theirs", theirs, raising=False)
    with torch.serialization.safe_globals([(RaggedTensor, f"{__name__}.Theirs")]):
        fsa = through_a_file({"arcs": ints(ROWS), "aux_labels": theirs()}, tmp_path)
    assert fsa.aux_labels.tolist() == [[4, 5], []]


@pytest.mark.parametrize("openfst", [False, True])
def test_text_with_several_attributes(openfst):
    names = {"aux_label_names": ["aux_labels", "b"], "ragged_label_names": ["c", "d"]}
    text = "1 2 -1 -1 -1 [ ] [ ] 0.25\n0 1 7 8 9 [1 2][ 3 ] 0.5\n2"
    fsa = Fsa.from_str(text, **names)
    assert fsa.to_str() == "0 1 7 8 9 [ 1 2 ] [ 3 ] 0.5\n1 2 -1 -1 -1 [ ] [ ] 0.25\n2\n"
    assert k2.to_str_simple(fsa) == TEXT
    other = Fsa.from_str(fsa.to_str(openfst), openfst=openfst, **names)
    assert other.to_str() == fsa.to_str()
    assert (other.b.tolist(), other.c.tolist()) == ([9, -1], [[1, 2], []])


def test_default_names_of_columns():
    assert Fsa.from_str("0 1 -1 4 5\n1", num_aux_labels=2).aux_labels2.tolist() == [5]
    assert Fsa.from_str("0 1 -1 [ 4 5 ] 1\n1").aux_labels.tolist() == [[4, 5]]
    assert Fsa.from_str("0 1 -1 3 [ 4 ]\n1", ragged_label_names=["r"]).aux_labels.tolist() == [3]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("0 1 -1 [ 4 ] [ 5 ]\n1", {}, "line 1: 2 lists"),
        ("0 1 -1 [ 4 ]\n1", {"acceptor": True}, "line 1.*ragged_label_names"),
        ("0 1 -1 [ -2 ]\n1", {}, "line 1.*'-2'"),
        ("0 1 [noise]\n1", {}, "line 1.*replace symbols"),
        ("0 1 -1 7 [ 4 ]\n1", {}, "name of its own"),
        ("0 1 1 [ ]\n1 2 -1 7 [ 4 ]\n2", {}, "line 2: 3 fields must come before"),
        ("0 1 -1 [ 4 ]\n1 [ 4 ]", {}, "line 2.*follow the label"),
        ("0 1 -1 4\n1", {"aux_label_names": ["scores"]}, "name of its own"),
        ("0 1 -1 4\n1", {"aux_label_names": ["a"], "acceptor": True}, "contradicts"),
    ],
)
def test_bad_text_with_attributes(text, options, message):
    with pytest.raises(ValueError, match=message):
        Fsa.from_str(text, **options)


def test_symbol_table(tmp_path):
    table = SymbolTable.from_str("\ufeffb\t5\r\n\r\n<blk> 0\r\n 2\r\ne\u0301 3 \r\n7 1")
    assert (table.eps, len(table), table.ids) == ("<blk>", 5, [0, 1, 2, 3, 5])
    assert table.symbols == [" ", "7", "<blk>", "b", "é"]
    assert [table[k] for k in ("7", "e\u0301", "é", np.int32(5), ints(2))] == [1, 3, 3, "b", " "]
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
        ("a 2\n<eps> 1", "line 2: <eps> must have id 0"),
    ],
)
def test_bad_symbol_files(text, message, tmp_path):
    (tmp_path / "words.txt").write_text(text)
    with pytest.raises(ValueError, match=rf"words\.txt, {message}"):
        SymbolTable.from_file(tmp_path / "words.txt")


def test_an_empty_symbol_file_is_refused(tmp_path):
    (tmp_path / "words.txt").write_text("\n")
    with pytest.raises(ValueError, match=r"words\.txt: the file holds no symbols"):
        SymbolTable.from_file(tmp_path / "words.txt")


@pytest.mark.skipif(not SYMBOLS.is_dir(), reason="the sample files are absent")
@pytest.mark.parametrize("name", ["kaldi_small_words.txt", "wenet_librispeech_bpe_units.txt"])
def test_real_symbol_files(name):
    text = (SYMBOLS / name).read_text(encoding="utf-8")
    assert SymbolTable.from_file(SYMBOLS / name).to_str().split() == text.split()


def test_drawing(tmp_path):
    fsa = Fsa.from_str("0 1 1 [ 1 9 ] 0.5\n0 1 0 [ ] -0.001\n1 2 -1 [ -1 ] -inf\n2")
    fsa.labels_sym, fsa.aux_labels_sym = SymbolTable.from_str("a 1"), SymbolTable.from_str("A 1")
    source = fsa.draw(tmp_path / "graph.gv", title="L").source
    assert source == k2.to_dot(fsa, "L").source == (tmp_path / "graph.gv").read_text("utf-8")
    edges = re.findall(r'(\d) -> (\d) \[label="(.*)"\]', source)
    assert edges == [("0", "1", "a:A 9/0.5"), ("0", "1", "ε:ε/0"), ("1", "2", "-1:-1/-inf")]
    assert "2 [shape=doublecircle]" in source
    with pytest.raises(ValueError, match="suffix"):
        fsa.draw(tmp_path / "graph")
    with pytest.raises(ValueError, match=r"fsas\[0\]"):
        k2.create_fsa_vec([fsa]).draw()


AWKWARD = {"<b>": "<b>", 'a"b': r"a\"b", "\\N\\": r"\\N\\", '\\"': r"\\\"", "&lt;": "&amp;lt;"}


def drawn_with(text):
    fsa = Fsa.from_str("0 1 1 0\n2")
    fsa.labels_sym = SymbolTable.from_str(f"{text} 1")
    return fsa.draw(title=text)


@pytest.mark.parametrize("text", AWKWARD)
def test_symbols_and_titles_are_quoted(text):
    source = drawn_with(text).source
    assert f'label="{AWKWARD[text]}"\n' in source
    assert f'[label="{AWKWARD[text]}/0"]' in source


@pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz's programs are absent")
@pytest.mark.parametrize("text", AWKWARD)
def test_symbols_and_titles_are_shown_as_written(text):
    picture = ElementTree.fromstring(drawn_with(text).pipe(format="svg"))
    shown = {element.text for element in picture.findall(".//{*}text")}
    assert shown == {text, f"{text}/0", "0", "1", "2"}


def test_notebooks(monkeypatch):
    fsa = Fsa.from_str(TEXT)
    monkeypatch.setenv("PATH", "")
    assert fsa._repr_svg_() is None
    monkeypatch.setattr(graphviz.Digraph, "pipe", lambda self, format, encoding: format)
    assert fsa._repr_svg_() == "svg"
    assert Fsa.from_str("0 1 -1\n" * 301 + "1")._repr_svg_() is None
    monkeypatch.setitem(sys.modules, "graphviz", None)
    assert fsa._repr_svg_() is None
    with pytest.raises(ImportError, match=r"asrloss\[draw\]"):
        fsa.draw()
