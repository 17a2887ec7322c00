"""Criteria written with the toolkit. `GraphLoss` also runs the whole contract suite."""

import math

import pytest
import torch
from criteria import BigramGraphs, Mmi, exact_randn
from harness import both_dtypes

import asrloss
import asrloss.fsa as k2

TARGETS, LENGTHS = [[1, 2, 2], [3], [], [2, 1, 3, 1]], [9, 12, 4, 11]
SEGMENTS = torch.tensor([[n, 0, length] for n, length in enumerate(LENGTHS)])


def draw(dtype=torch.float64):
    return exact_randn((4, 12, 4), 0).to(dtype).requires_grad_()


def ctc_graph(target):
    return k2.ctc_graph([target])


def assert_same(found, wanted, leaves, other_leaves=None):
    """In value, and in gradient."""
    tolerance = 1e-5 if wanted.dtype == torch.float32 else 1e-10
    upstream = torch.linspace(-1, 2, wanted.numel()).to(wanted).reshape(wanted.shape)
    ours = torch.autograd.grad(found, leaves, upstream)
    theirs = torch.autograd.grad(wanted, other_leaves or leaves, upstream, retain_graph=True)
    torch.testing.assert_close((found, ours), (wanted, theirs), rtol=tolerance, atol=tolerance)


@both_dtypes
@pytest.mark.parametrize("modified", [False, True])
def test_ctc_by_hand(dtype, modified):
    scores, topology = draw(dtype), "modified" if modified else "standard"
    criterion = asrloss.CTCLoss(reduction="none", topology=topology, batch_first=True)
    wanted, dense = criterion(scores, TARGETS, LENGTHS), k2.DenseFsaVec(scores, SEGMENTS)
    composed = k2.compose(k2.ctc_topo(3, modified), k2.linear_fsa(TARGETS))
    for graphs in (composed, k2.ctc_graph(TARGETS, modified)):
        for lattice in (
            k2.intersect_dense(graphs, dense, 10),
            k2.intersect_dense_pruned(graphs, dense, 1e9, 1e9, 0, 1000),
        ):
            assert_same(-lattice.get_tot_scores(dtype == torch.float64, True), wanted, [scores])


@both_dtypes
@pytest.mark.parametrize("built", [False, True])
def test_lfmmi_by_hand(dtype, built):
    scores, criterion = draw(dtype), Mmi().build(reduction="none", batch_first=True).to(dtype)
    graphs = BigramGraphs(3).to(dtype)
    graphs.load_state_dict(criterion.lm.state_dict())
    dense = k2.DenseFsaVec(scores, SEGMENTS)
    numerators = k2.create_fsa_vec([graphs.numerator(target) for target in TARGETS])
    lattices = [k2.intersect_dense(each, dense, 10) for each in (numerators, graphs())]
    num, den = ((x.clone() if built else x).get_tot_scores(True, True) for x in lattices)
    wanted = criterion(scores, TARGETS, LENGTHS)
    assert_same(
        (den - num).to(dtype), wanted, [scores, graphs.scores], [scores, criterion.lm.scores]
    )


@both_dtypes
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_k2s_ctc_loss_and_graph_loss_equal_ctc(dtype, reduction):
    scores, sizes = draw(dtype), torch.tensor([len(target) for target in TARGETS])
    wanted = asrloss.CTCLoss(reduction=reduction, batch_first=True)(scores, TARGETS, LENGTHS)
    inputs = k2.ctc_graph(TARGETS), k2.DenseFsaVec(scores, SEGMENTS)
    for found in (
        k2.ctc_loss(*inputs, reduction=reduction, target_lengths=sizes),
        k2.CtcLoss(10, reduction)(*inputs, target_lengths=sizes),
        asrloss.GraphLoss(ctc_graph, reduction=reduction, batch_first=True)(
            scores, TARGETS, LENGTHS
        ),
    ):
        assert_same(found, wanted, [scores])


@pytest.mark.parametrize("marked", [False, True])
def test_the_delay_penalty(marked):
    graph, scores = k2.ctc_graph([[1]]), draw()
    if marked:
        graph._is_repeat_token_ = graph.labels != graph.aux_labels
        del graph.aux_labels
    found = k2.ctc_loss(graph, k2.DenseFsaVec(scores, torch.tensor([[2, 1, 5]])), delay_penalty=0.3)
    paths = [
        sum(scores[2, 1 + t, int(first <= t <= last)] for t in range(5)) + 0.3 * (2 - first)
        for first in range(5)
        for last in range(first, 5)
    ]
    assert_same(found, -torch.stack(paths).logsumexp(0), [scores])


def test_a_fixed_denominator_with_a_scale_and_ragged_labels():
    scores, topology = draw(), k2.ctc_topo(3).convert_attr_to_ragged_("aux_labels")
    options = {"reduction": "none", "batch_first": True}
    criterion = asrloss.GraphLoss(ctc_graph, topology, den_scale=0.5, **options)
    ctc = asrloss.CTCLoss(**options)
    free = torch.stack([scores[n, :size].logsumexp(1).sum() for n, size in enumerate(LENGTHS)])
    wanted = 0.5 * free + ctc(scores, TARGETS, LENGTHS)
    assert_same(criterion(scores, TARGETS, LENGTHS), wanted, [scores])
    assert criterion.decode(scores, LENGTHS) == ctc.decode(scores, LENGTHS)


def test_a_string_comes_as_ids_unless_it_has_a_choice():
    lexicon, seen = asrloss.Lexicon({"a": [["x", "y"]], "b": [["x"], ["y"]]}), []
    criterion = asrloss.GraphLoss(lambda t: seen.append(t) or ctc_graph([1]), lexicon=lexicon)
    criterion(torch.zeros(5, 3, criterion.num_outputs), ["a a", "", "b"])
    assert seen[:2] == [[1, 2, 1, 2], []]
    assert sorted(set(seen[2].labels.tolist())) == [-1, 1, 2]


def test_a_method_brings_its_modules_parameters_and_an_empty_batch_reaches_them():
    graphs = BigramGraphs(3)
    criterion = asrloss.GraphLoss(graphs.numerator, num_tokens=3)
    assert [id(each) for each in criterion.parameters()] == [id(graphs.scores)]
    criterion(torch.zeros(5, 0, 4), []).backward()
    assert graphs.scores.grad.tolist() == [[0] * 4] * 4
    assert asrloss.gradcheck(criterion, max_entries=8)


def test_gradcheck_makes_up_inputs_when_nothing_is_known():
    assert asrloss.gradcheck(asrloss.GraphLoss(ctc_graph), max_entries=8)


def test_an_empty_graph_has_no_path():
    criterion = asrloss.GraphLoss(lambda target: k2.Fsa.from_str(""))
    loss, stats = criterion(torch.zeros(5, 2, 4), [[1], [2]], return_stats=True)
    assert (loss, stats.status) == (math.inf, [asrloss.Status.NOT_ALLOWED] * 2)


def test_bad_graphs_and_arguments():
    scores, make, two = torch.zeros(5, 2, 4), asrloss.GraphLoss, k2.ctc_graph([[1], [2]])
    dense = k2.DenseFsaVec(draw(), SEGMENTS)
    for call, message in [
        (lambda: make(two), "numerator must be a function"),
        (lambda: make(ctc_graph, 3), "denominator must be"),
        (lambda: make(ctc_graph, two), "denominator must be one graph"),
        (lambda: make(ctc_graph, den_scale=-1), "den_scale"),
        (lambda: make(list)(scores, [[1], [2]]), "utterance 0: the result must be an Fsa"),
        (
            lambda: make(lambda t: two)(scores, [[1], [2]]),
            "utterance 0: the result must be one graph",
        ),
        (lambda: make(k2.Fsa.from_str)(scores, [[1], [2]]), r"utterance 0, \[1\]: s must be"),
        (lambda: make(ctc_graph)(scores, [[1], [4]]), "utterance 1: .* label 4, but scores has"),
        (lambda: make(ctc_graph)(scores, [[1], [-1]]), "utterance 1: label -1"),
        (lambda: make(ctc_graph, num_outputs=5)(scores, [[1], [2]]), "needs 5"),
        (lambda: make(ctc_graph).decode(scores), "needs a denominator"),
        (lambda: k2.ctc_loss(k2.ctc_graph(TARGETS), dense, reduction="mean"), "target_lengths"),
        (lambda: k2.ctc_loss(k2.linear_fsa([1]), dense, delay_penalty=1), "aux_labels"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
