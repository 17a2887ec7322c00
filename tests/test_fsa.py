import copy
import gzip
import math
import pickle
import random
from pathlib import Path

import pytest
import torch

import asrloss.fsa
from asrloss.fsa import Fsa, create_fsa_vec

FORMATS = Path(__file__).parents[2] / "shared" / "data" / "formats"
ACCEPTOR = "0 1 1 0.5\n0 2 2 -0.25\n1 2 3 0.0\n2 3 -1 1.5\n3\n"
TRANSDUCER = "0 1 7 8 0.5\n1 2 -1 -1 0.25\n2\n"


def arcs(fsa):
    return [(*arc, s) for arc, s in zip(fsa._arcs.tolist(), fsa.scores.tolist(), strict=True)]


def test_public_classes_go_by_their_public_module():
    for module in (asrloss.fsa, asrloss.fsa.ragged):
        for name in module.__all__:
            value = getattr(module, name)
            assert not isinstance(value, type) or "._" not in value.__module__


def test_k2_acceptor():
    fsa = Fsa.from_str(ACCEPTOR)
    assert arcs(fsa) == [(0, 1, 1, 0.5), (0, 2, 2, -0.25), (1, 2, 3, 0), (2, 3, -1, 1.5)]
    assert (fsa.shape, fsa.num_arcs) == ((4, None), 4)
    assert (fsa.labels.dtype, fsa.scores.dtype) == (torch.int32, torch.float32)
    assert not hasattr(fsa, "aux_labels")
    assert fsa.to_str() == str(fsa) == ACCEPTOR


@pytest.mark.parametrize("options", [{}, {"acceptor": False}, {"num_aux_labels": 1}])
def test_k2_transducer(options):
    fsa = Fsa.from_str(TRANSDUCER, **options)
    assert arcs(fsa) == [(0, 1, 7, 0.5), (1, 2, -1, 0.25)]
    assert fsa.aux_labels.tolist() == [8, -1]
    assert fsa.to_str() == TRANSDUCER


def test_arcs_are_ordered_by_source_and_then_as_given():
    fsa = Fsa.from_str("\ufeff\n 1\t2 9 4 1\r\n0 2 5 3 2\r\n2 3 -1 -1\r\n\r\n0 1 4 2 3 \r\n3")
    assert arcs(fsa) == [(0, 2, 5, 2), (0, 1, 4, 3), (1, 2, 9, 1), (2, 3, -1, 0)]
    assert fsa.aux_labels.tolist() == [3, 2, 4, -1]


def test_whole_numbers_are_scores_in_k2_text():
    assert Fsa.from_str("0 1 1 10\n1 2 -1 0\n2").scores.tolist() == [10, 0]


@pytest.mark.parametrize(
    ("text", "openfst", "weight"), [("0 1 1 5\n1", True, -5), ("0 1 1 5\n1 2 -1 -1\n2", False, 5)]
)
def test_four_ambiguous_columns(text, openfst, weight):
    with pytest.raises(ValueError, match=r"line 1.*'5'.*acceptor=True"):
        Fsa.from_str(text, openfst=openfst)
    assert Fsa.from_str(text, acceptor=True, openfst=openfst).scores[0] == weight
    transducer = Fsa.from_str(text, acceptor=False, openfst=openfst)
    assert (transducer.aux_labels.tolist(), transducer.scores.tolist()) == ([5, -1], [0, 0])


@pytest.mark.parametrize(
    ("other", "aux", "score"),
    [
        ("0 1 2 0.5", False, -5),
        ("0 1 2 -1", False, -5),
        ("0 1 2 Infinity", False, -5),
        ("0 1 2", False, -5),
        ("0 1 2 3 1", True, 0),
    ],
)
def test_another_line_settles_four_columns(other, aux, score):
    fsa = Fsa.from_openfst(f"0 1 1 5\n{other}\n1")
    assert (hasattr(fsa, "aux_labels"), fsa.scores[0]) == (aux, score)


def test_openfst_start_finals_and_costs():
    fsa = Fsa.from_openfst("2 0 1 0.5\n0 1.5\n0 1 2\n1 2 3 Infinity\n2 Infinity\n1\n1 0\n")
    assert fsa.shape == (4, None)
    assert arcs(fsa) == [
        (0, 2, 1, -0.5),
        (1, 0, 3, -math.inf),
        (1, 3, -1, 0),
        (2, 1, 2, 0),
        (2, 3, -1, -1.5),
    ]


def test_openfst_can_start_on_a_final_line():
    assert arcs(Fsa.from_openfst("1 2\n0 1 4\n")) == [(0, 2, -1, -2), (1, 0, 4, 0)]
    assert arcs(Fsa.from_openfst("0")) == [(0, 1, -1, 0)]


def test_openfst_without_finals_accepts_nothing():
    fsa = Fsa.from_openfst("0 1 4")
    assert (fsa.shape, arcs(fsa)) == ((3, None), [(0, 1, 4, 0)])


@pytest.mark.parametrize("openfst", [False, True])
def test_empty_graph(openfst):
    fsa = Fsa.from_str(" \n", openfst=openfst)
    assert (fsa.shape, fsa.num_arcs, fsa.to_str(openfst)) == ((0, None), 0, "")
    assert Fsa.from_str("", acceptor=False, openfst=openfst).aux_labels.shape == (0,)


def paths(rows, start, finals, length):
    """Every accepted (labels, weight) of up to `length` arcs."""
    found, partial = [], [(start, (), 0.0)]
    for _ in range(length + 1):
        found += [(labels, w + finals[s]) for s, labels, w in partial if s in finals]
        partial = [
            (to, (*labels, label), w + score)
            for s, labels, w in partial
            for at, to, label, score in rows
            if at == s and label != -1
        ]
    return sorted(found)


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_keep_their_paths_through_both_forms(seed):
    rng = random.Random(seed)
    rows = [(*rng.choices(range(4), k=3), rng.randrange(-8, 8) / 4) for _ in range(7)]
    finals = {state: rng.randrange(-8, 8) / 4 for state in rng.sample(range(4), 2)}
    lines = [f"{a} {b} {label} {-score}" for a, b, label, score in rows]
    lines += [f"{state} {-score}" for state, score in finals.items()]
    rng.shuffle(lines)
    expected = paths(rows, int(lines[0].split()[0]), finals, 4)
    fsa = Fsa.from_openfst("\n".join(lines))
    for graph in (fsa, Fsa.from_str(fsa.to_str()), Fsa.from_openfst(fsa.to_str(openfst=True))):
        ends = {at: score for at, _, label, score in arcs(graph) if label == -1}
        assert paths(arcs(graph), 0, ends, 4) == expected


@pytest.mark.parametrize("openfst", [False, True])
def test_text_keeps_every_bit_of_the_scores(openfst):
    fsa = Fsa.from_str(ACCEPTOR)
    fsa.scores = torch.tensor([1 / 3, -math.inf, 1e-30, -3e38])
    assert arcs(Fsa.from_str(fsa.to_str(openfst), openfst=openfst)) == arcs(fsa)


def test_openfst_text_of_awkward_graphs():
    assert Fsa.from_str("1 2 -1 0.5\n2").to_str(openfst=True) == "0 Infinity\n1 -0.5\n"
    assert Fsa.from_str(TRANSDUCER).to_str(openfst=True) == "0 1 7 8 -0.5\n1 -0.25\n"
    with pytest.raises(ValueError, match="state 0 has several final arcs"):
        Fsa.from_str("0 1 -1 0.5\n0 1 -1 0.25\n1").to_str(openfst=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1 1 0.5\n1 2 -1 0", "line 2.*without a line"),
        ("0 1 1 0.5\n\n1 2 1 0\n2", "line 3.*needs label -1"),
        ("0 1 -1 0.5\n1 2 -1 0\n2", "line 1.*does not enter the final"),
        ("0 1 -1 0.5\n1 0 1 0\n1", "line 2.*leaves the final"),
        ("0 5 1 0.5\n0 1 -1 0\n1", "line 1.*above the final"),
        ("0 1 -1 0.5\n1\n1", "line 3.*one final state"),
        ("0 1 -1 0.5\n1 0.5", "line 2.*from_openfst"),
        ("0", "line 1.*start state"),
        ("0 1 -2 0.5\n1", "line 1.*label '-2'"),
        ("0 1 2147483648 0.5\n2", "line 1.*label '2147483648'"),
        ("0 1 -1 nan\n1", "line 1.*'nan' is not a number"),
        ("0 1 -1 1e39\n1", r"line 1.*\+inf"),
        ("0 -1 1 0.5\n1", "line 1.*'-1' is not a state"),
        ("0 1 1\n1 2 -1 -1 0\n2", "line 1.*4 or 5 fields, not 3"),
        ("0 1 -1 -1 -1 0\n1", "line 1.*not 6"),
        ("0 2000000000 -1 0\n2000000000", "line 1.*too large"),
        ("G.txt", "line 1.*'G.txt' is not a state"),
    ],
)
def test_bad_k2_text(text, message):
    with pytest.raises(ValueError, match=message):
        Fsa.from_str(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1 a b 0.5\n1", "line 1.*replace symbols"),
        (ACCEPTOR, "line 4.*from_str"),
        ("0 1 1\n1 0.5\n1 2", "line 3.*another final weight"),
        ("0 1 1 -Infinity\n1", r"line 1.*\+inf"),
        ("0 1 1 1 0.5,2.0\n1", "line 1.*not a number"),
        ("0 1 1\n2000000000", "line 2.*too large"),
    ],
)
def test_bad_openfst_text(text, message):
    with pytest.raises(ValueError, match=message):
        Fsa.from_openfst(text)


def test_bad_arguments():
    with pytest.raises(ValueError, match="contradicts"):
        Fsa.from_str(ACCEPTOR, acceptor=True, num_aux_labels=1)
    with pytest.raises(ValueError, match="num_aux_labels"):
        Fsa.from_str(ACCEPTOR, num_aux_labels=2)
    with pytest.raises(ValueError, match=r"line 1.*acceptor has 3 or 4"):
        Fsa.from_str(TRANSDUCER, acceptor=True)
    with pytest.raises(TypeError, match="bytes"):
        Fsa.from_str(ACCEPTOR.encode())
    with pytest.raises(TypeError, match="from_str"):
        Fsa(ACCEPTOR)


def test_files(tmp_path):
    path = tmp_path / "graph.gz"
    path.write_bytes(gzip.compress(ACCEPTOR.encode("utf-16")))
    assert Fsa.from_str(path).to_str() == ACCEPTOR
    with pytest.raises(ValueError, match=r"graph\.gz, line 4"):
        Fsa.from_openfst(path)


def test_from_a_tensor():
    bits = torch.tensor([0.5, 0.25]).view(torch.int32).tolist()
    table = torch.tensor([[0, 1, 7, bits[0]], [1, 2, -1, bits[1]]], dtype=torch.int32)
    assert Fsa(table, torch.tensor([8, -1])).to_str() == TRANSDUCER
    assert Fsa(table[:0]).shape == (0, None)
    with pytest.raises(ValueError, match=r"arc 1.*order of their source"):
        Fsa(table.flip(0))
    table[1, 1] = 2_000_000_000
    with pytest.raises(ValueError, match="too large"):
        Fsa(table)


def test_scores_keep_their_history():
    fsa = Fsa.from_str(ACCEPTOR)
    weights = torch.arange(4.0, dtype=torch.float64, requires_grad=True)
    fsa.scores = weights**2
    fsa.scores.sum().backward()
    assert fsa.requires_grad
    assert weights.grad.tolist() == [0, 2, 4, 6]
    with pytest.raises(ValueError, match=r"scores must have shape \(4,\)"):
        fsa.scores = torch.zeros(3)
    with pytest.raises(TypeError, match="float16"):
        fsa.scores = torch.zeros(4, dtype=torch.float16)


@pytest.mark.parametrize("inference", [False, True])
def test_relabelling_empties_the_cache(inference):
    with torch.inference_mode(inference):
        fsa = Fsa.from_str(ACCEPTOR)
        fsa._cache["plan"] = 1
        fsa.scores = torch.zeros(4)
        assert fsa._cache == {"plan": 1}
        fsa.labels[0] = 9
        assert fsa._cache == {}
        fsa._cache["plan"] = 2
        fsa.labels = torch.tensor([4, 5, 6, -1])
        assert (fsa._cache, fsa.labels.tolist()) == ({}, [4, 5, 6, -1])


def test_relabelling_cannot_break_the_graph():
    fsa = Fsa.from_str(ACCEPTOR)
    with pytest.raises(ValueError, match=r"arc 3.*needs label -1"):
        fsa.labels = fsa.labels + 1
    with pytest.raises(ValueError, match="int32"):
        fsa.labels = torch.tensor([2**32, 1, 1, -1])
    assert fsa.to_str() == ACCEPTOR
    fsa.labels[1] = -1
    with pytest.raises(ValueError, match=r"arc 1.*does not enter"):
        _ = fsa._cache


def test_vector():
    vector = create_fsa_vec([Fsa.from_str(text) for text in (TRANSDUCER, "", ACCEPTOR)])
    assert (vector.shape, vector.num_arcs) == ((3, None, None), 6)
    assert vector._arc_splits.tolist() == [0, 2, 2, 6]
    assert vector._num_states.tolist() == [3, 0, 4]
    assert vector.aux_labels.tolist() == [8, -1, 1, 2, 3, -1]
    assert [graph.shape for graph in vector] == [(3, None), (0, None), (4, None)]
    assert arcs(vector[-1]) == arcs(Fsa.from_str(ACCEPTOR))
    assert vector.to_str().startswith(f"FsaVec[0]:\n{TRANSDUCER}FsaVec[1]:\nFsaVec[2]:\n")
    assert create_fsa_vec([]).shape == (0, None, None)
    with pytest.raises(IndexError, match="3 graphs"):
        vector[3]
    with pytest.raises(TypeError, match="single graph"):
        vector[0][0]
    with pytest.raises(ValueError, match=r"fsas\[0\] is already a vector"):
        create_fsa_vec([vector])
    with pytest.raises(TypeError, match=r"fsas\[0\]"):
        create_fsa_vec([ACCEPTOR])


def test_gradients_reach_the_members_of_a_vector():
    first, second = Fsa.from_str(TRANSDUCER).requires_grad_(True), Fsa.from_str(ACCEPTOR)
    second.scores = second.scores.double().requires_grad_()
    vector = Fsa.from_fsas([first, second, first])
    assert vector.scores.dtype == torch.float64
    ((vector.scores * torch.arange(8)).sum() + 10 * vector[1].scores[0]).backward()
    assert first.grad.tolist() == [6, 8]
    assert second.grad.tolist() == [12, 3, 4, 5]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_equal_and_independent(clone):
    member = Fsa.from_str(TRANSDUCER).requires_grad_()
    for fsa in (member, create_fsa_vec([member, Fsa.from_str(""), member])):
        fsa._cache["plan"] = lambda: "cannot be pickled"
        text, other = fsa.to_str(), clone(fsa)
        assert (other.to_str(), other.shape, other._cache) == (text, fsa.shape, {})
        assert other.scores.is_leaf and other.requires_grad
        other.labels[0] = other.aux_labels[0] = other.scores.data[0] = 3
        assert fsa.to_str() == text


def test_a_copied_module_still_shares_its_parameter_with_its_graph():
    module = torch.nn.Module()
    module.graph = Fsa.from_str(ACCEPTOR)
    module.graph.scores = module.weights = torch.nn.Parameter(torch.zeros(4))
    other = copy.deepcopy(module)
    assert other.graph.scores is other.weights is not module.weights
    assert copy.copy(module.graph).scores is module.weights


def test_a_newer_format_is_refused():
    fsa = Fsa.from_str(ACCEPTOR)
    with pytest.raises(ValueError, match="format 2"):
        fsa.__setstate__({**fsa.__getstate__(), "version": 2})


@pytest.mark.skipif(not FORMATS.is_dir(), reason="the sample files are absent")
@pytest.mark.parametrize("name", ["wsj_lfmmi_den.txt.gz", "wsj_lfmmi_num.txt"])
def test_kaldi_graphs(name):
    path = FORMATS / "fst" / name
    data = gzip.decompress(path.read_bytes()) if name.endswith("gz") else path.read_bytes()
    rows = [line.split() for line in data.decode().splitlines()]
    final = 1 + max(int(row[1]) for row in rows if len(row) > 2)
    expected = [
        (int(r[0]), *((int(r[1]), int(r[2])) if len(r) > 2 else (final, -1)), -float(r[-1]))
        for r in rows
    ]
    expected.sort(key=lambda arc: (arc[0], arc[2] == -1))
    fsa = Fsa.from_openfst(path)
    assert fsa._arcs.tolist() == [list(arc[:3]) for arc in expected]
    assert torch.equal(fsa.scores, torch.tensor([arc[3] for arc in expected]))
