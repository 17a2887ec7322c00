"""Attributes on graphs, and how they follow the arcs."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

import asrloss.fsa as k2
from asrloss.fsa import Fsa, RaggedTensor, fsa_properties
from asrloss.fsa.algorithms._arc_maps import Output

CHAIN = [[0, 1, 3], [1, 2, 0], [2, 3, 0], [3, 4, -1]], [0, 4], [5]


def plain():
    return Fsa.from_str("0 1 1 5 1\n0 2 2 0 2\n1 2 3 6 4\n2 3 -1 -1 8\n3")


def decorated():
    fsa = plain()
    fsa.lm_scores = torch.tensor([10.0, 20, 40, 80], requires_grad=True)
    fsa.phones, fsa.phones_filler = torch.tensor([7, 9, 0, 9], dtype=torch.int32), 9
    fsa.words = RaggedTensor([[1, 2], [], [3], []])
    fsa.labels_sym = k2.SymbolTable.from_str("a 1\nb 2\nc 3")
    return fsa


def columns(fsa):
    return {name: value.tolist() for name, value in fsa.named_tensor_attr()}


def test_setting_and_deleting():
    fsa = decorated()
    assert [name for name, _ in fsa.named_non_tensor_attr()] == ["phones_filler", "labels_sym"]
    assert {"words", "labels_sym", "scores"} <= set(dir(fsa))
    fsa._is_repeat_token_ = torch.tensor([True, False, False, False])
    chain = Output(*CHAIN, [1, 0, -1, 3]).following(fsa)
    assert chain._is_repeat_token_.tolist() == [0, 1, 0, 0]
    del fsa._is_repeat_token_
    fsa.words = "now a note"
    del fsa.aux_labels, fsa.labels_sym
    assert list(columns(fsa)) == ["scores", "lm_scores", "phones"]
    assert fsa.words == "now a note"
    assert not hasattr(fsa, "aux_labels") and not hasattr(fsa, "labels_sym")
    for name in ("scores", "labels", "aux_labels"):
        with pytest.raises(AttributeError, match=name):
            delattr(fsa, name)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("extra", torch.zeros(3), ValueError, "extra must have 4 rows"),
        ("extra", torch.tensor(1.0), ValueError, "extra must have 4 rows"),
        ("extra", RaggedTensor([[1]]), ValueError, "extra must have 4 rows"),
        ("aux_labels", [1, 2, 3, -1], TypeError, "aux_labels must be a tensor"),
        ("aux_labels", RaggedTensor([[0.5]] * 4), TypeError, "integers"),
        ("aux_labels_filler", -1, ValueError, "always 0"),
        ("properties", 1, AttributeError, "cannot be set"),
        ("clone", 1, AttributeError, "cannot be set"),
    ],
)
def test_bad_attributes(name, value, error, message):
    with pytest.raises(error, match=message):
        setattr(plain(), name, value)


def test_clone_detach_and_to():
    fsa = decorated().requires_grad_()
    before, clone, detached = columns(fsa), fsa.clone(), fsa.detach()
    assert columns(clone) == columns(detached) == before
    assert clone.labels_sym is detached.labels_sym is fsa.labels_sym
    (clone.scores + clone.lm_scores).sum().backward()
    assert fsa.grad.tolist() == fsa.lm_scores.grad.tolist() == [1] * 4
    assert not detached.requires_grad and not detached.lm_scores.requires_grad
    clone.labels[0] = clone.aux_labels[0] = clone.words.values[0] = clone.scores[0] = 99
    del detached.words
    assert (columns(fsa), fsa.labels[0]) == (before, 1)
    assert fsa.to("cpu") is fsa.to_(torch.device("cpu")) is fsa
    assert (fsa.device.type, fsa.is_cpu(), fsa.is_cuda()) == ("cpu", True, False)


def test_everything_but_the_structure_moves():
    fsa = decorated()
    for moved in (fsa.to("meta"), fsa.clone().to_("meta")):
        parts = [moved, moved.labels, moved.arcs.shape(), *dict(moved.named_tensor_attr()).values()]
        assert {part.device.type for part in parts} == {"meta"}
        assert moved._arcs.tolist() == fsa._arcs.tolist()
        moved.extra = torch.zeros(4)
        assert moved.extra.is_meta


@pytest.mark.parametrize("on_host", [True, False])
def test_writing_into_labels(on_host, monkeypatch):
    # Off the host, `labels` is a copy that the structure has to keep up with.
    monkeypatch.setattr(Fsa, "is_cpu", lambda self: on_host)
    fsa = plain()
    assert fsa.properties & fsa_properties.EPSILON_FREE
    fsa.labels[fsa.labels >= 3] = 0
    fsa.__dict__["_properties"] = None
    assert not fsa.properties & fsa_properties.EPSILON_FREE
    labels = fsa.labels
    labels[0] = 4
    fsa.labels = labels
    labels[1] = 5
    assert fsa.clone().arcs.values()[:, 2].tolist() == [4, 5, 0, -1]


@pytest.mark.parametrize(
    ("arcs", "lacks"),
    [
        ("0 1 1;0 2 -1;1 2 -1;2", ""),
        ("0 2 -1;0 1 1;1 2 -1;2", "ArcSorted ArcSortedAndDeterministic"),
        ("0 1 1;0 2 1;1 2 0;2 3 -1;3", "ArcSortedAndDeterministic EpsilonFree"),
        ("0 2 1;0 1 1;1 2 2;2 3 -1;3", "ArcSorted ArcSortedAndDeterministic"),
        ("0 0 1;0 1 -1;1", "TopSortedAndAcyclic"),
        ("0 1 1;1 0 1;1 2 -1;2", "TopSorted TopSortedAndAcyclic"),
        ("0 2 -1;1 2 -1;2", "MaybeAccessible"),
        ("0 1 1;0 2 -1;2", "MaybeCoaccessible"),
        ("", "Nonempty"),
    ],
)
def test_properties(arcs, lacks):
    fsa = Fsa.from_str(arcs.replace(";", "\n"))
    vector = k2.create_fsa_vec([plain(), fsa, plain()])
    assert vector.properties == fsa.properties
    missing = fsa_properties.to_str(fsa_properties.ALL - fsa.properties)
    assert missing.strip('"').replace("|", " ") == lacks
    assert fsa.properties_str.startswith('"Valid|')


def test_invert():
    fsa = decorated()
    fsa.aux_labels[-1] = 0
    inverse = fsa.invert()
    assert (inverse.labels.tolist(), inverse.aux_labels.tolist()) == ([5, 0, 6, -1], [1, 2, 3, -1])
    assert inverse.aux_labels_sym is fsa.labels_sym and not hasattr(inverse, "labels_sym")
    assert inverse.invert_() is inverse
    assert inverse.to_str() == decorated().to_str()
    fsa.aux_labels[0] = -5
    with pytest.raises(ValueError, match=r"arc 0.*below -1"):
        fsa.invert_()
    with pytest.raises(ValueError, match=r"invert\(fsa\)"):
        fsa.convert_attr_to_ragged_("aux_labels").invert()
    assert fsa.aux_labels.tolist() == [[-5], [], [6], []]
    with pytest.raises(ValueError, match="acceptor"):
        Fsa.from_str("").invert()


def test_rename():
    fsa = decorated().rename_tensor_attribute_("phones", "tokens")
    assert (fsa.tokens.tolist(), fsa.get_filler("tokens")) == ([7, 9, 0, 9], 9)
    assert not hasattr(fsa, "phones") and not hasattr(fsa, "phones_filler")
    fsa.rename_tensor_attribute_("labels", "old").rename_tensor_attribute_("aux_labels", "labels")
    assert (fsa.old.tolist(), fsa.labels.tolist()) == ([1, 2, 3, -1], [5, 0, 6, -1])
    with pytest.raises(ValueError, match="'phones'"):
        fsa.rename_tensor_attribute_("phones", "x")


def test_stochastic_scores():
    fsa = k2.create_fsa_vec([plain(), Fsa.from_str(""), plain()])
    odds = torch.tensor([1, 3, 7, 2, 1, 1, 5, 5], dtype=torch.float64)

    def scores(values):
        fsa.set_scores_stochastic_(values)
        return fsa.scores

    assert scores(odds.log()).exp().tolist() == pytest.approx([0.25, 0.75, 1, 1, 0.5, 0.5, 1, 1])
    assert torch.autograd.gradcheck(scores, odds.requires_grad_())
    assert scores(torch.full((8,), -math.inf)).tolist() == [-math.inf] * 8
    elsewhere = plain().to("meta")
    elsewhere.set_scores_stochastic_(torch.zeros(4, requires_grad=True))
    assert elsewhere.scores.is_meta and elsewhere.requires_grad
    with pytest.raises(ValueError, match=r"shape \(8,\)"):
        scores(torch.zeros(3))


def test_word_sequences_are_read_as_in_icefall():
    paths = k2.create_fsa_vec([plain(), Fsa.from_str(""), plain()])
    shape = paths.arcs.shape()
    assert shape.row_splits(2).tolist() == [0, 2, 3, 4, 4, 6, 7, 8, 8]
    words = RaggedTensor(shape.remove_axis(1), paths.aux_labels).remove_values_leq(0)
    assert words.tolist() == [[5, 6], [], [5, 6]]
    kept = paths.convert_attr_to_ragged_("aux_labels").aux_labels.remove_values_leq(0)
    shape = shape.compose(kept.shape).remove_axis(1).remove_axis(1)
    assert RaggedTensor(shape, kept.values) == words
    arcs = paths.arcs
    assert (arcs.dim0(), arcs.num_axes(), arcs.tot_size(1), arcs.num_elements()) == (3, 3, 8, 8)
    assert Fsa(arcs, paths.aux_labels).to_str() == paths.to_str()


def test_vectors_keep_attributes():
    rich, bare = decorated(), Fsa.from_str("0 1 0 0.5\n1 2 -1 0.5\n2")
    rich.convert_attr_to_ragged_("aux_labels")
    vector = k2.create_fsa_vec([bare, rich])
    assert columns(vector[1]) == columns(rich)
    assert vector[1].labels_sym is rich.labels_sym
    assert columns(vector[0]) == {
        "scores": [0.5, 0.5],
        "aux_labels": [[], [-1]],
        "lm_scores": [0, 0],
        "phones": [9, 9],
        "words": [[], []],
    }
    vector[1].lm_scores.sum().backward()
    assert rich.lm_scores.grad.tolist() == [1] * 4
    bare.phones = torch.zeros(2)
    with pytest.raises(ValueError, match=r"phones has .* integers in graph 1"):
        k2.create_fsa_vec([bare, rich])
    del bare.phones
    bare.labels_sym = k2.SymbolTable()
    with pytest.raises(ValueError, match=r"fsas\[1\].labels_sym differs"):
        k2.create_fsa_vec([bare, rich])


def test_index_fsa_and_cat():
    first, second = decorated().requires_grad_(), decorated()
    second.labels[0] = 4
    vector = k2.create_fsa_vec([first, second])
    chosen = k2.index_fsa(vector, torch.tensor([1, 0, -1, 0], dtype=torch.int32))
    assert [g.to_str() for g in chosen] == [second.to_str(), first.to_str(), "", first.to_str()]
    assert k2.index(vector, torch.tensor([], dtype=torch.int32)).shape == (0, None, None)
    joined = k2.cat([chosen, k2.create_fsa_vec([plain()])])
    assert [g.shape[0] for g in joined] == [4, 4, 0, 4, 4]
    assert (list(columns(joined)), joined.labels_sym) == (
        ["scores", "aux_labels"],
        first.labels_sym,
    )
    assert columns(k2.cat([vector, chosen])[3]) == columns(first)
    joined.scores.sum().backward()
    assert first.grad.tolist() == [2] * 4
    assert k2.cat([]).shape == (0, None, None)
    with pytest.raises(ValueError, match=r"indexes\[0\] is 2"):
        k2.index_fsa(vector, torch.tensor([2]))
    with pytest.raises(ValueError, match="single graph"):
        k2.index_fsa(first, torch.tensor([0]))
    with pytest.raises(ValueError, match=r"srcs\[1\] is a single graph"):
        k2.cat([vector, first])


def test_index_of_tensors():
    values, picks = torch.tensor([1, 2, 4], dtype=torch.int32), torch.tensor([2, -1, 0])
    lists, groups = RaggedTensor([[1], [], [2, 3]]), RaggedTensor([[2, 0], []])
    assert k2.index_select(values, picks, default_value=-1).tolist() == [4, -1, 1]
    assert k2.index_select(values[:0], picks[1:2]).tolist() == [0]
    assert k2.index(values, picks).tolist() == [4, 0, 1]
    assert k2.index(values, groups).tolist() == [[4, 1], []]
    assert k2.index(values.float(), groups).tolist() == [5, 0]
    assert k2.index(lists, picks).tolist() == [[2, 3], [], [1]]
    assert k2.index(lists, groups).tolist() == [[2, 3, 1], []]
    matrix = torch.rand(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: k2.index_select(x, picks.repeat(2), 5), matrix)
    with pytest.raises(ValueError, match=r"index\[0\] is -2"):
        k2.index_select(values, torch.tensor([-2]))


def test_gradients_are_added_in_order_and_in_double_precision():
    rng = np.random.default_rng(0)
    index, upstream = rng.integers(-1, 3, 100_000), rng.normal(size=100_000).astype(np.float32)
    values = torch.zeros(3, requires_grad=True)
    k2.index_select(values, torch.from_numpy(index)).backward(torch.from_numpy(upstream))
    expected = [np.cumsum(upstream[index == i], dtype=np.float64)[-1] for i in range(3)]
    assert torch.equal(values.grad, torch.tensor(expected).float())


def test_following_one_arc():
    fsa = decorated()
    assert columns(Output(*CHAIN, [2, -1, 3, -1]).following(fsa)) == {
        "scores": [4, 0, 8, 0],
        "aux_labels": [6, 0, 0, -1],
        "lm_scores": [40, 0, 80, 0],
        "phones": [0, 9, 9, 9],
        "words": [[3], [], [], []],
    }
    fsa.convert_attr_to_ragged_("aux_labels")
    chain = Output(*CHAIN, [2, -1, 3, 3]).following(fsa)
    assert chain.aux_labels.tolist() == [[6], [], [], [-1]]


def test_following_several_arcs():
    result = Output(*CHAIN, [0, 2, 1, -1, 2, 3], map_splits=[0, 2, 2, 4, 6]).summing(decorated())
    assert columns(result) == {
        "scores": [5, 0, 2, 12],
        "aux_labels": [[5, 6], [], [], [6]],
        "lm_scores": [50, 0, 20, 120],
        "phones": [[7, 0], [], [], [0]],
        "words": [[1, 2, 3], [], [], [3]],
    }


def test_following_two_graphs():
    a, b = plain(), decorated()
    a.lm_scores, a.labels_sym = torch.ones(4), "first"
    output = Output(*CHAIN, [0, -1, 2, 3], extra=[-1, 0, 1, 3])
    result = output.pairing(a, b, is_vector=False, skip=["aux_labels"])
    assert (result.labels_sym, result.phones_filler) == ("first", 9)
    assert columns(result) == {
        "scores": [1, 1, 6, 16],
        "lm_scores": [1, 10, 21, 81],
        "phones": [9, 7, 9, 9],
        "words": [[], [1, 2], [], []],
    }
    with pytest.raises(ValueError, match="both graphs have aux_labels"):
        output.pairing(a, b, is_vector=False)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_keep_attributes(clone):
    fsa = decorated().clone()
    assert columns(clone(fsa)) == columns(fsa)
    assert dict(clone(fsa).named_non_tensor_attr()) == dict(fsa.named_non_tensor_attr())
    assert b"fsa._" not in pickle.dumps(fsa)
