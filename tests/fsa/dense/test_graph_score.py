"""`graph_score` on random graphs with cycles and non-emitting arcs, and its own contract."""

import math
import random
from functools import cache

import oracle
import pytest
import recursion
import torch
from criteria import exact_randn, to_fsa
from harness import TOLERANCES, assert_within, both_dtypes, using_threads
from oracle import END
from torch.nn.utils.rnn import pack_padded_sequence

from asrloss import Fsa, Segments, graph_score

pytestmark = pytest.mark.sanitized

semirings = pytest.mark.parametrize("semiring", ["log", "tropical"])
sharing = pytest.mark.parametrize("shared", [True, False], ids=["shared", "own"])


@cache
def random_walks(seed, states, arcs, columns, label_offset):
    """Non-emitting arcs follow a random order of the states, not that of their numbers."""
    rng = random.Random(seed)
    found = [
        (rng.randrange(states), rng.randrange(states), label_offset + rng.randrange(columns))
        for _ in range(arcs)
    ]
    found += [(0, rng.randrange(states), label_offset)]
    found += [(rng.randrange(states), states, END) for _ in range(2 + states // 8)]
    order = rng.sample(range(states), states)
    for _ in range(states if label_offset and states > 1 else 0):
        first, second = sorted(rng.sample(range(states), 2))
        found.append((order[first], order[second], 0))
    found.sort(key=lambda arc: arc[0])
    return oracle.Walks(oracle.Graph(tuple(found), 0 if label_offset else None), label_offset)


def check(backend, definitions, weights, scores, lengths, semiring="log", term=oracle.term):
    """Compares totals and both gradients. One definition is shared; several get one row each."""
    for_total, for_gradient = TOLERANCES[scores.dtype]
    leaves = [each.to(scores.dtype, copy=True).requires_grad_() for each in weights]
    graphs = [to_fsa(d.graph, torch.zeros(len(d.graph.arcs))) for d in definitions]
    for graph, leaf in zip(graphs, leaves, strict=True):
        graph.scores = leaf
    options = {"semiring": semiring, "label_offset": definitions[0].label_offset}
    given = graphs[0] if len(graphs) == 1 else graphs if len(graphs) % 2 else Fsa.from_fsas(graphs)
    leaf = scores.to(backend.device, copy=True).requires_grad_()
    totals = graph_score(given, leaf, lengths, **options)
    upstream = torch.linspace(-1, 0.75, len(lengths), dtype=scores.dtype)
    score_grad, *arc_grads = torch.autograd.grad(totals, [leaf, *leaves], upstream.to(leaf.device))

    wanted, wanted_grad = [], torch.zeros(scores.shape, dtype=torch.float64)
    counts = [torch.zeros(2, len(each), dtype=torch.float64) for each in weights]
    for n, frames in enumerate(lengths):
        k, factor = n % len(definitions), upstream[n].item()
        inputs = (scores[:frames, n].double().numpy(), weights[k].numpy())
        found = term(definitions[k], *inputs, semiring=semiring)
        wanted.append(found.total)
        wanted_grad[:frames, n] = factor * torch.from_numpy(found.score_counts)
        counts[k][0] += factor * torch.from_numpy(found.weight_counts)
        counts[k][1] += abs(factor) * torch.from_numpy(found.weight_counts)
    assert totals.dtype == scores.dtype
    assert_within(totals, wanted, for_total, what="total")
    with torch.no_grad():
        assert_within(graph_score(given, leaf, lengths, **options), wanted, for_total, what="total")
    if semiring == "log" or term is oracle.term:
        assert_within(score_grad, wanted_grad, for_gradient, what="score gradient")
        for grad, (signed, size) in zip(arc_grads, counts, strict=True):
            assert_within(grad, signed, for_gradient, size, "arc gradient")
    else:  # A path's score is the sum of what it collects.
        pairs = [(score_grad.cpu(), scores), *zip(arc_grads, weights, strict=True)]
        collected = sum((grad.double() * values).sum() for grad, values in pairs)
        kept = torch.tensor(wanted).nan_to_num(neginf=0.0)
        assert_within(collected, kept @ upstream.double(), for_total, kept.abs().sum())
    return totals


def _random_problem(seeds, states, arcs, columns, label_offset):
    definitions = [random_walks(s, states, arcs, columns, label_offset) for s in seeds]
    return definitions, [exact_randn(len(d.graph.arcs), k) for k, d in enumerate(definitions)]


@semirings
@sharing
@pytest.mark.parametrize("seed", range(12))
def test_small_graphs_equal_enumeration(backend, semiring, shared, seed):
    rng = random.Random(seed)
    lengths = [4, 0, 1, *(rng.randint(2, 4) for _ in range(rng.randint(1, 2)))]
    seeds = [10 * seed + k for k in range(1 if shared else len(lengths))]
    states = 1 + seed // 2 % 4
    definitions, weights = _random_problem(seeds, states, states + 2, 3, seed % 2)
    scores = exact_randn((4, len(lengths), 3), seed) * rng.choice([1, 1, 64])
    if seed % 3 == 0:
        scores.view(-1)[rng.sample(range(scores.numel()), 5)] = -math.inf
        weights[0][rng.randrange(len(weights[0]))] = -math.inf
    for dtype in TOLERANCES:
        check(backend, definitions, weights, scores.to(dtype), lengths, semiring)


@both_dtypes
@semirings
@sharing
@pytest.mark.parametrize("label_offset", [0, 1])
@pytest.mark.parametrize(("states", "arcs", "spread"), [(37, 150, 1), (37, 80, 64), (9, 200, 1)])
def test_larger_graphs_equal_the_recursion(
    backend, dtype, semiring, shared, label_offset, states, arcs, spread
):
    lengths = [20 - 7 * n % 17 for n in range(19 if shared else 3)]
    seeds = range(1 if shared else len(lengths))
    definitions, weights = _random_problem(seeds, states, arcs, 21, label_offset)
    scores = (spread * exact_randn((20, len(lengths), 21), 0)).to(dtype)
    weights = [spread * each for each in weights]
    totals = check(backend, definitions, weights, scores, lengths, semiring, recursion.term)
    assert totals.isfinite().any()


LOOPS = "0 0 0 -0.5\n0 1 1 -1\n1 1 2 0.25\n1 0 1 -2\n1 2 -1 -0.125\n2"


def _score(graph, scores, *arguments, **options):
    leaf = scores.detach().requires_grad_()
    totals = graph_score(graph, leaf, *arguments, **options)
    return totals.detach(), torch.autograd.grad(totals.sum(), leaf)[0]


@semirings
def test_input_forms(backend, semiring):
    graph, lengths = Fsa.from_str(LOOPS), [4, 6, 5]
    scores = exact_randn((6, 3, 3), 0).to(backend.device)
    totals, grad = _score(graph, scores, lengths, semiring=semiring)
    for found in [
        graph_score(graph, scores.transpose(0, 1), lengths, semiring=semiring, batch_first=True),
        graph_score(graph, pack_padded_sequence(scores, lengths, False, False), semiring=semiring),
        graph_score(graph, scores, Segments([2, 1, 0], [0] * 3, [5, 6, 4]), semiring=semiring).flip(
            0
        ),
        graph_score([graph] * 3, scores, torch.tensor(lengths), semiring=semiring),
    ]:
        torch.testing.assert_close(found, totals)
    half, half_grad = _score(graph, scores.bfloat16(), lengths, semiring=semiring)
    assert (half.dtype, half_grad.dtype) == (torch.float32, torch.bfloat16)
    scores[4:, 0] = math.nan
    torch.testing.assert_close(_score(graph, scores, lengths, semiring=semiring), (totals, grad))


@both_dtypes
@semirings
@sharing
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_is_never_hidden_and_never_spreads(backend, dtype, semiring, shared, poison):
    graph = Fsa.from_str(LOOPS).requires_grad_(True)
    graphs = graph if shared else [graph] * 3
    scores = exact_randn((6, 3, 4), 0).to(backend.device, dtype)
    clean, clean_grad = _score(graphs, scores, semiring=semiring)
    scores[0, 0, 2] = poison  # Named by the graph, though no path reads it this early.
    scores[:, 1, 3] = poison  # Not named.
    totals, grad = _score(graphs, scores, semiring=semiring)
    assert totals[0].isnan()
    assert grad[:, 0].isnan().any()
    torch.testing.assert_close((totals[1:], grad[:, 1:]), (clean[1:], clean_grad[:, 1:]))
    graph_score(graphs, scores, semiring=semiring).sum().backward()
    assert graph.grad.isnan().any()


@both_dtypes
@semirings
@sharing
def test_a_nan_arc_score_is_not_hidden(backend, dtype, semiring, shared):
    graph = Fsa.from_str(LOOPS)
    graph.scores = torch.tensor([0, 0, 0, math.nan, 0], dtype=dtype)
    scores = exact_randn((6, 2, 3), 0).to(backend.device, dtype)
    assert graph_score(graph if shared else [graph] * 2, scores, semiring=semiring).isnan().all()


@both_dtypes
@semirings
def test_graphs_without_a_path(backend, dtype, semiring):
    graphs = [Fsa.from_str(text) for text in ("", "0 0 1 0\n1 2 -1 0\n2", "0 1 -1 0\n1")]
    scores = exact_randn((3, 3, 3), 0).to(backend.device, dtype)
    for given in (graphs, *graphs):
        totals, grad = _score(given, scores, semiring=semiring)
        assert totals.tolist() == [-math.inf] * 3
        assert not grad.any()


@both_dtypes
def test_edits_to_a_used_graph_are_seen(backend, dtype):
    graph, scores = Fsa.from_str(LOOPS), exact_randn((6, 2, 3), 0).to(backend.device, dtype)
    seen = [graph_score(graph, scores)]
    for edit in [
        lambda: setattr(graph, "scores", 2 * graph.scores),
        lambda: graph.scores.sub_(1),
        lambda: graph.scores.data.mul_(0.5),
        lambda: setattr(graph, "labels", torch.tensor([2, 0, 1, 1, -1], dtype=torch.int32)),
    ]:
        edit()
        seen.append(graph_score(graph, scores))
        assert not torch.allclose(seen[-1], seen[-2])
        torch.testing.assert_close(seen[-1], graph_score(Fsa.from_str(graph.to_str()), scores))


@both_dtypes
@semirings
@sharing
def test_results_repeat_bitwise_across_thread_counts(backend, dtype, semiring, shared):
    (definition,), (weights,) = _random_problem([0], 37, 150, 21, 1)
    graph = to_fsa(definition.graph, weights).requires_grad_(True)
    frames = 14 if backend.name == "emulated" else 60  # There the threads share only the graphs.
    scores = exact_randn((frames, 35, 21), 0).to(backend.device, dtype).requires_grad_()
    lengths, results = [frames - 7 * n % (frames // 2 + 1) for n in range(35)], []
    for threads in (1, 2, 3):
        with using_threads(threads):
            graphs = graph if shared else [graph] * 35
            totals = graph_score(graphs, scores, lengths, semiring=semiring, label_offset=1)
            results.append((totals, torch.autograd.grad(totals.sum(), [scores, graph.scores])))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("graphs", "options", "message"),
    [
        (Fsa.from_str("0 1 7 0\n1 2 -1 0\n2"), {}, "7"),
        (Fsa.from_str("0 1 1 0\n1 2 -1 0\n2"), {"label_offset": 2}, "label"),
        (Fsa.from_str("0 1 0 0\n1 0 0 0\n1 2 -1 0\n2"), {"label_offset": 1}, "cycle"),
        (Fsa.from_str("0 0 0 0\n0 1 -1 0\n1"), {"label_offset": 1}, "cycle"),
        (Fsa.from_str(LOOPS), {"semiring": "real"}, "semiring"),
        ([Fsa.from_str(LOOPS)] * 3, {}, "graphs"),
        (LOOPS, {}, "graphs"),
    ],
)
def test_bad_arguments(graphs, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        graph_score(graphs, torch.zeros(4, 2, 3), **options)
