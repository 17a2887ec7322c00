"""Graph text with symbols, tables without ids, and graphs saved by torch."""

import gzip
import math
import os
import sys
from pathlib import Path

import pytest
import torch

import asrloss.fsa as k2
from asrloss.fsa import Fsa, SymbolTable

FST = Path(__file__).parents[2] / "shared" / "data" / "formats" / "fst"
PHONES = {"<eps>": 0, "a": 1, "7": 2, "[1]": 3, "é": 4}
WORDS = SymbolTable.from_str("yes 5\n0.5 6")


def test_symbolic_labels(tmp_path):
    (tmp_path / "phones.txt").write_text("\n".join(PHONES), encoding="utf-8")
    text = "3 0 a yes 0.5\n0 1 7 <eps>\n0 1 [1] 0.5\n1 1 e\u0301 yes\n1 2.0"
    for table in (PHONES, tmp_path / "phones.txt", str(tmp_path / "phones.txt")):
        fsa = Fsa.from_openfst(text, labels_sym=table, aux_labels_sym=WORDS)
        numeric = "3 0 1 5 0.5\n0 1 2 0\n0 1 3 6\n1 1 4 5\n1 2.0"
        assert fsa.to_str() == Fsa.from_openfst(numeric).to_str()
        assert (fsa.labels_sym[3], fsa.aux_labels_sym) == ("[1]", WORDS)


def test_a_table_for_one_side():
    assert Fsa.from_openfst("0 1 a 0.5\n1", labels_sym=PHONES).to_str(True) == "0 1 1 0.5\n1 0.0\n"
    assert Fsa.from_openfst("0 1 7 yes\n1", aux_labels_sym=WORDS).aux_labels.tolist() == [5, -1]
    assert Fsa.from_str("0 1 a\n1 2 -1\n2", labels_sym=PHONES).labels.tolist() == [1, -1]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("0 1 a\n1 2 b\n2", {"labels_sym": PHONES}, "line 2: 'b' is not in labels_sym"),
        ("0 1 1\n1", {"labels_sym": PHONES}, "line 1: '1' is not in labels_sym"),
        ("0 1 a yes\n1", {"labels_sym": PHONES}, "line 1: label 'yes'.*aux_labels_sym="),
        ("0 1 a 5\n1", {"labels_sym": PHONES}, "line 1.*acceptor=True"),
        ("0 1 a\n1", {}, "line 1: label 'a'.* labels_sym="),
        ("0", {"aux_labels_sym": WORDS, "acceptor": True}, "contradicts aux_labels_sym"),
        ("0", {"labels_sym": {"a": 1, "b": 1}}, "both have id 1"),
        ("G.fst.txt", {}, "pass a pathlib.Path"),
    ],
)
def test_bad_symbolic_text(text, options, message):
    with pytest.raises(ValueError, match=message):
        Fsa.from_openfst(text, **options)


def test_a_table_without_ids():
    assert SymbolTable.from_str("<blank>\n7\na\n\n").to_str() == "<blank> 0\n7 1\na 2\n"
    for text in ("a,1\nb,2", "symbol;id\na;1", "a\u00a01\nb\u00a02", "words.txt"):
        with pytest.raises(ValueError, match="line 1: expected a symbol and its id"):
            SymbolTable.from_str(text)


def test_a_byte_order_mark_that_is_part_of_a_symbol(tmp_path):
    text = "\ufeffthe 1\n\ufeffthe 2\n\ufeff 3\n\ufeffjoined 4\n"
    (tmp_path / "words.txt").write_text(text, encoding="utf-8")
    table = SymbolTable.from_file(tmp_path / "words.txt")
    assert [table[i] for i in range(1, 5)] == ["the", "\ufeffthe", "\ufeff", "joined"]


def real_graphs():
    yield FST / "wsj_lfmmi_num.txt", None, None
    yield FST / "wsj_lfmmi_den.txt.gz", None, None
    yield FST / "mfa_lexicon/lexicon.text.fst", "phones.txt", "words.txt"
    for name in ("A", "B", "fstcompose"):
        yield FST / f"sphinx4/compose/{name}.fst.txt", f"{name}.input.syms", f"{name}.output.syms"
    # Only the result comes with tables. A reads its input, B writes its output, and A's output
    # and B's input are among the former.
    inputs, outputs = "fstcomposeeps.input.syms", "fstcomposeeps.output.syms"
    for name, aux in (("A", inputs), ("B", outputs), ("fstcomposeeps", outputs)):
        yield FST / f"sphinx4/composeeps/{name}.fst.txt", inputs, aux


@pytest.mark.skipif(not FST.is_dir(), reason="the sample files are absent")
@pytest.mark.parametrize(("path", "inputs", "outputs"), list(real_graphs()))
def test_every_arc_of_the_real_graphs(path, inputs, outputs):
    data = path.read_bytes()
    rows = (gzip.decompress(data) if path.suffix == ".gz" else data).decode().splitlines()
    rows = [row.split() for row in rows if row.strip()]
    tables = [name and path.parent / name for name in (inputs, outputs)]
    ids = [dict(map(str.split, t.read_text().splitlines())) if t else {} for t in tables]
    fsa = Fsa.from_openfst(path, labels_sym=tables[0], aux_labels_sym=tables[1])
    expected = []
    for row in rows:
        if len(row) > 2:
            labels = [int(table.get(s, s)) for table, s in zip(ids, row[2:4], strict=True)]
            expected.append([int(row[0]), int(row[1]), *labels, -float([*row, 0][4])])
        elif (cost := float([*row, 0][1])) < math.inf:
            expected.append([int(row[0]), fsa.shape[0] - 1, -1, -1, -cost])
    expected = torch.tensor(sorted(expected, key=lambda arc: (arc[0], arc[2] == -1)))
    found = torch.column_stack([fsa.arcs.values()[:, :3], fsa.aux_labels, fsa.scores])
    assert rows[0][0] == "0" and torch.equal(found, expected)


@pytest.mark.skipif(not FST.is_dir(), reason="the sample files are absent")
def test_the_real_tables_of_labels_and_states():
    for path in [*FST.rglob("*.syms"), *FST.glob("mfa_lexicon/*.txt")]:
        table = SymbolTable.from_file(path)
        expected = {s: int(i) for s, i in map(str.split, path.read_text().splitlines())}
        assert {symbol: table[symbol] for symbol in table.symbols} == expected


@pytest.fixture
def graph():
    fsa = Fsa.from_str("0 1 1 [ 5 6 ] 0.5\n1 2 -1 [ ] 0\n2")
    fsa.aux_labels_sym = WORDS
    return fsa


def test_load(tmp_path, graph):
    torch.save(graph.as_dict(), tmp_path / "L.pt")
    loaded = Fsa.load(tmp_path / "L.pt")
    assert (loaded.to_str(), loaded.aux_labels_sym) == (graph.to_str(), WORDS)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch cannot yet load under another name")
def test_load_with_the_ragged_tensor_of_k2(tmp_path, graph, monkeypatch):
    state = torch.tensor([0, 2, 2]).int(), "row_ids1", torch.tensor([5, 6]).int()
    members = {"__getstate__": lambda self: state, "__module__": "_k2.ragged"}
    theirs = type("RaggedTensor", (), members)
    with monkeypatch.context() as patch:
        for name in ("_k2", "_k2.ragged"):
            patch.setitem(sys.modules, name, type(sys)(name))
        sys.modules["_k2.ragged"].RaggedTensor = theirs
        torch.save({"arcs": k2.to_tensor(graph), "aux_labels": theirs()}, tmp_path / "HLG.pt")
    assert Fsa.load(tmp_path / "HLG.pt").to_str() == graph.to_str()


def test_load_runs_no_code(tmp_path, graph):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for zipped, message in ((True, "could run code"), (False, "not a file of torch.save")):
        state = {**graph.as_dict(), "note": MakesAFolder()}
        torch.save(state, tmp_path / "L.pt", _use_new_zipfile_serialization=zipped)
        with pytest.raises(ValueError, match=rf"L\.pt: .*{message}"):
            Fsa.load(tmp_path / "L.pt")
    assert not (tmp_path / "made").exists()


def test_load_names_a_file_that_is_no_graph(tmp_path):
    torch.save({"model": torch.zeros(9)}, tmp_path / "L.pt")
    with pytest.raises(ValueError, match=r"L\.pt: .*'arcs'"):
        Fsa.load(tmp_path / "L.pt")
    (tmp_path / "L.pt").write_bytes((tmp_path / "L.pt").read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"L\.pt: the file is damaged or cut short"):
        Fsa.load(tmp_path / "L.pt")


@pytest.mark.parametrize("name", ["_arcs", "_num_states", "_derived", "__class__", "shape", 3])
def test_a_dict_cannot_overwrite_what_was_checked(graph, name):
    with pytest.raises(ValueError, match="cannot be the name of a saved attribute"):
        Fsa.from_dict({**graph.as_dict(), name: torch.zeros(2, 3)})
