"""Input past a limit is refused before it takes the memory, and caches stay bounded."""

import gzip
import pickle

import pytest
import torch

import asrloss
import asrloss.fsa as k2
from asrloss import Lexicon, NGram, _text
from asrloss.fsa import Fsa


def ring(size):
    return Fsa.from_openfst("".join(f"{i} {(i + 1) % size} 1\n" for i in range(size)) + "0")


def ladder(size):
    """Any symbol can be skipped, so that without epsilons each state leads to all later ones."""
    return Fsa.from_openfst(
        "".join(f"{i} {i + 1} {j}\n" for i in range(size) for j in (0, 1)) + f"{size}"
    )


@pytest.mark.parametrize(
    "read", [Lexicon.from_file, NGram.from_arpa, k2.SymbolTable.from_file, Fsa.from_str]
)
def test_a_gzip_that_expands_without_end(tmp_path, read):
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b"a b\n".rjust(64) * 2**14) * 4096)
    with pytest.raises(ValueError, match=r"bomb\.gz: the gzip data expands more than 100 times"):
        read(tmp_path / "bomb.gz")


def test_the_size_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(_text, "MAX_FILE", 2**10)
    (tmp_path / "file").write_bytes(gzip.compress(b"a" * 2**10))
    assert list(_text.iter_lines(tmp_path / "file")) == ["a" * 2**10]
    (tmp_path / "file").write_bytes(gzip.compress(b"a" * (2**10 + 1)))
    with pytest.raises(ValueError, match="more than 1,024 characters"):
        list(_text.iter_lines(tmp_path / "file"))


def test_the_length_of_a_line(tmp_path):
    (tmp_path / "file").write_bytes(b"a\n" + b"b" * 2**24 + b"\n" + b"c" * (2**24 + 1) + b"\n")
    with pytest.raises(ValueError, match="line 3: longer than 16,777,216 characters"):
        list(_text.iter_lines(tmp_path / "file"))


def test_the_order_of_a_model(tmp_path):
    (tmp_path / "lm").write_text("\\data\\\n" + "".join(f"ngram {n}=0\n" for n in range(1, 200)))
    with pytest.raises(ValueError, match="line 102: the order is above the limit of 100"):
        NGram.from_arpa(tmp_path / "lm")
    with pytest.raises(ValueError, match="order must be at most 100"):
        NGram.estimate([[1]], 10**9)


def test_many_graphs_cannot_each_take_their_spare_states():
    count = 20_000
    states = torch.arange(count + 1) * 100_000
    with pytest.raises(ValueError, match="2000000000 states are too many for 0 arcs"):
        Fsa(torch.cat([torch.tensor([count, 0]), states, 0 * states]).int())


def test_the_size_of_an_intersection():
    a, b = ring(30), ring(31)
    a.aux_labels = a.labels.clone()
    for operation in (
        lambda **limit: k2.intersect(a, b, **limit),
        lambda **limit: k2.compose(a, b, **limit),
        lambda **limit: k2.intersect_device(a, b, torch.tensor([0]), **limit),
    ):
        assert operation(max_arcs=931).num_arcs == 931
        with pytest.raises(ValueError, match="larger than max_arcs=930"):
            operation(max_arcs=930)
    with pytest.raises(TypeError, match="max_arcs must be an integer"):
        k2.intersect(a, b, max_arcs=1e9)


def test_a_result_that_is_too_large_is_also_a_runtime_error():
    """icefall catches that, prunes its lattice and tries again."""
    dense = k2.DenseFsaVec(torch.zeros(1, 9, 2), torch.tensor([[0, 0, 9]]))
    for operation in (
        lambda: k2.intersect_device(ring(30), ring(31), torch.tensor([0]), max_arcs=9),
        lambda: k2.remove_epsilon(ladder(100), max_arcs=9),
        lambda: k2.intersect_dense(k2.ctc_topo(1), dense, max_states=9).labels,
    ):
        with pytest.raises(RuntimeError, match="max_") as caught:
            operation()
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), ValueError)
    with pytest.raises(ValueError, match="b_to_a_map") as caught:
        k2.intersect_device(ring(2), ring(2), torch.tensor([1]))
    assert not isinstance(caught.value, RuntimeError)


def test_the_default_size_of_an_intersection_follows_the_memory(monkeypatch):
    loops = Fsa.from_openfst("0 0 1\n" * 49_999 + "0")
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 100_000, "SC_PAGE_SIZE": 4096}.get)
    with pytest.raises(ValueError, match="max_arcs=3200000"):
        k2.intersect(loops, loops)
    monkeypatch.setattr("resource.getrlimit", lambda kind: (51_200_000, -1))
    with pytest.raises(ValueError, match="max_arcs=2050000"):
        k2.intersect(loops, loops)


@pytest.mark.parametrize("log_semiring", [False, True])
def test_the_size_without_epsilons(log_semiring):
    assert k2.remove_epsilon(ladder(100), log_semiring=log_semiring).num_arcs == 2717
    for remove in (k2.remove_epsilon, k2.remove_epsilon_and_add_self_loops):
        with pytest.raises(ValueError, match="max_arcs=2700"):
            remove(ladder(100), log_semiring=log_semiring, max_arcs=2700)


def test_the_size_of_a_topology():
    with pytest.raises(ValueError, match="modified=True"):
        k2.ctc_topo(40_000)


@pytest.mark.parametrize("tokens", [16_385, 40_000, 10**6])
@pytest.mark.parametrize("make", [asrloss.ASGLoss, asrloss.LFMMILoss, asrloss.LearnedBigram])
def test_a_weight_for_each_pair_of_too_many_tokens(make, tokens):
    replabels = make is asrloss.ASGLoss
    with pytest.raises(ValueError, match=f"each pair of {tokens + replabels} "):
        make(num_tokens=tokens)


def test_the_size_of_the_workspace():
    scores = torch.zeros(1, 1, 1001, requires_grad=True).expand(10**7, 1, 1001)
    with pytest.raises(ValueError, match="over the limit of 32 GiB"):
        asrloss.CTCLoss()(scores, [list(range(1, 1001))])


def test_exponentially_many_pronunciations_stay_linear():
    lexicon = Lexicon({"a": [["A"], ["B"], ["A", "C"]]}, silence="SIL")
    criterion = asrloss.CTCLoss(lexicon=lexicon)
    sizes = [len(criterion.prepare(["a " * words])._labels) for words in (200, 400, 2000)]
    assert sizes[2] - sizes[0] == 9 * (sizes[1] - sizes[0]) > 0


def test_what_is_derived_from_a_graph_is_bounded():
    graph, scores = Fsa.from_str("0 1 100\n1 2 -1\n2"), torch.arange(101.0)[None]
    for offset in range(100):
        assert asrloss.graph_score(graph, scores, label_offset=offset) == 100 - offset
    assert len(graph._cache) <= 16


def test_ids_and_columns():
    with pytest.raises(ValueError, match="2000000000, outside 0 to 16777216"):
        Lexicon({"a": [["A"]]}, tokens={"A": 2_000_000_000})
    with pytest.raises(ValueError, match="limit of 1000"):
        Fsa.from_str("", num_aux_labels=10**7)
