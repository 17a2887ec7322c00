"""Corrupt graphs, saved states, lengths and labels give a result or an error of a known type.

A crash ends the run, and under the sanitizers so does any bad access. Each test also requires that
some of its cases got through the checks and that some did not.
"""

import copy
import math
import random
import warnings
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

import asrloss
import asrloss.fsa as k2
from asrloss import Lexicon, NGram, Segments
from asrloss.fsa import Fsa

pytestmark = pytest.mark.sanitized

TEXT = "0 1 1 1 0.5\n0 2 0 2 -1\n1 2 2 0 -2\n1 3 3 3 0\n2 3 1 1 -0.5\n2 4 -1 -1 0\n3 4 -1 -1 0\n4"
WHOLE = [-(2**31), -100, -2, -1, 0, 1, 2, 3, 4, 5, 6, 64, 2**24 + 1, 2**31 - 2, 2**31 - 1]
HUGE = [-(2**63), 2**31, 2**32 + 1, 2**62, 2**63 - 1]
REAL = [math.nan, math.inf, -math.inf, 3e38, -3e38, 0.0, 1e-45]
JUNK = [None, "a", 1.5, -1, 2**70, [], {}, [[1]], True, torch.zeros(0), torch.zeros(2, 2)]
SCORES = torch.randn(6, 2, 5, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
REFUSALS = (ValueError, TypeError)


def corrupt(value, rng):
    """`value` with one change, at any depth."""
    if rng.random() < 0.04:
        return rng.choice(JUNK)
    if isinstance(value, torch.Tensor):
        return torch.from_numpy(corrupt_array(value.detach().numpy(), rng))
    if isinstance(value, np.ndarray):
        return corrupt_array(value, rng)
    if isinstance(value, dict) and value:
        key = rng.choice(list(value))
        return {**value, key: corrupt(value[key], rng)}
    if isinstance(value, list | tuple) and value:
        items, i = list(value), rng.randrange(len(value))
        items[i : i + 1] = rng.choice([[], [items[i]] * 2, *[[corrupt(items[i], rng)]] * 6])
        return type(value)(items)
    if isinstance(value, float):
        return rng.choice(REAL)
    return rng.choice(WHOLE + HUGE) if isinstance(value, int) else rng.choice(JUNK)


def corrupt_array(array, rng):
    array, kind = array.copy(), rng.randrange(10)
    if kind == 0:
        return array[1:].copy()
    if kind == 1:
        return array.astype(np.float64 if array.dtype.kind == "i" else np.float32)
    if kind == 2:
        return array[::-1].copy()
    values = REAL if array.dtype.kind == "f" else WHOLE + HUGE * (array.dtype == np.int64)
    array.flat[rng.randrange(array.size)] = rng.choice(values)
    return array


def outcomes(cases, attempt, *other_errors):
    """Runs `attempt(rng)`, which returns the steps to try on what it has made.

    A step may raise `REFUSALS` or `other_errors`. Any other error fails the test.
    """
    seen = Counter()
    for seed in range(cases):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            steps = [partial(attempt, random.Random(seed))]
            for i, step in enumerate(steps):
                try:
                    result = step()
                except (*REFUSALS, *other_errors):
                    seen["refused"] += 1
                    continue
                if i == 0:
                    steps += result
                else:
                    seen["result"] += 1
    assert min(seen["result"], seen["refused"]) >= cases // 10, seen


def backward(loss):
    loss.sum().backward()


def scores():
    return SCORES.clone().requires_grad_()


def operations(graph):
    sound = Fsa.from_str(TEXT)
    dense = k2.DenseFsaVec(SCORES.transpose(0, 1), torch.tensor([[0, 0, 3], [1, 1, 2]]).int())
    unary = [k2.arc_sort, k2.top_sort, k2.connect, k2.closure, k2.reverse, k2.invert, k2.to_str]
    unary += [k2.remove_epsilon, k2.add_epsilon_self_loops, k2.determinize, copy.deepcopy]
    return [
        *(lambda each=each: each(graph) for each in unary),
        lambda: k2.remove_epsilon(graph, log_semiring=True),
        lambda: k2.compose(graph, sound),
        lambda: k2.intersect(k2.project(sound, "input"), graph),
        lambda: k2.union([graph, sound]),
        lambda: k2.concat([graph, sound]),
        lambda: graph.properties,
        lambda: graph.get_arc_post(True, True),
        lambda: k2.shortest_path(graph, True),
        lambda: k2.random_paths(graph, True, 3),
        lambda: k2.intersect_dense(graph, dense).arcs.values(),
        lambda: k2.intersect_dense_pruned(graph, dense, 9, 9, 1, 9),
        lambda: backward(asrloss.graph_score(graph, scores(), [3, 2])),
        lambda: asrloss.graph_score(graph, SCORES.double(), semiring="tropical", label_offset=1),
        lambda: backward(asrloss.LFMMILoss(graph, num_tokens=4)(scores(), [[1, 3], [1]])),
    ]


def sample(rng):
    graph = Fsa.from_str(TEXT)
    return graph if rng.random() < 0.5 else k2.create_fsa_vec([graph, graph])


def test_saved_dicts():
    outcomes(200, lambda rng: operations(Fsa.from_dict(corrupt(sample(rng).as_dict(), rng))))


def restored(thing, rng):
    other = type(thing).__new__(type(thing))
    other.__setstate__(corrupt(thing.__getstate__(), rng))
    return other


def test_pickled_graphs():
    outcomes(200, lambda rng: operations(restored(sample(rng), rng)), RuntimeError)


def test_graphs_changed_behind_their_checks():
    def attempt(rng):
        graph = sample(rng)
        if rng.random() < 0.5:
            operations(graph)[rng.randrange(20)]()  # to fill a cache
        if rng.random() < 0.2:
            graph.scores.data = torch.zeros(rng.randrange(20))
        else:
            arcs = graph._arcs.numpy()  # `labels` is a view of it
            arcs.flat[rng.randrange(arcs.size)] = rng.choice(WHOLE[:-3])
        return operations(graph)

    outcomes(80, attempt, IndexError)


def test_pickled_ragged_tensors():
    def attempt(rng):
        rows = restored(k2.RaggedTensor([[[1, 2], []], [[3]]]), rng)
        return [rows.tolist, rows.sum, rows.argmax, rows.unique, lambda: k2.linear_fsa(rows[0])]

    outcomes(150, attempt)


LEXICON = Lexicon({"a": [["A"], ["B", "A"]], "b": [["B"]]}, silence="SIL", oov="b")


def losses(lexicon, *arguments):
    criteria = [
        asrloss.CTCLoss(lexicon=lexicon),
        asrloss.CTCLoss(lexicon=lexicon, topology="modified"),
        asrloss.ASGLoss(None if lexicon else 4, lexicon=lexicon, num_replabels=1),
        asrloss.LFMMILoss(num_tokens=None if lexicon else 4, lexicon=lexicon),
    ]
    columns = 4 if lexicon else 5
    return [
        *(
            lambda each=each: backward(each(scores()[..., :columns], *arguments))
            for each in criteria
        ),
        *(lambda each=each: each.align(SCORES[..., :columns], *arguments) for each in criteria),
    ]


def test_lengths_and_labels():
    calls = [
        (torch.tensor([[1, 2, 2], [3, 0, 0]]), torch.tensor([6, 4]), torch.tensor([3, 1])),
        (torch.tensor([1, 2, 2, 3]).int(), [6, 4], [3, 1]),
        ([[1, 2, 2], [3]], (6, 4), None),
    ]

    def attempt(rng):
        arguments, i = list(rng.choice(calls)), rng.randrange(3)
        arguments[i] = corrupt(arguments[i], rng)
        return losses(None, *arguments)

    outcomes(300, attempt)


def test_segments():
    def attempt(rng):
        columns = [[0, 1], [1, 0], [4, 6]]
        if rng.random() < 0.5:
            return losses(None, [[1], [2]], restored(Segments(*columns), rng))
        return losses(None, [[1], [2]], Segments(*corrupt(columns, rng)))

    outcomes(200, attempt, IndexError)


def test_prepared_targets():
    prepare = asrloss.CTCLoss(lexicon=LEXICON).prepare
    samples = [prepare(["a b a", "b"]), prepare([[1, 2], [2]])]

    def attempt(rng):
        return losses(LEXICON, restored(rng.choice(samples), rng))

    outcomes(250, attempt, IndexError, RuntimeError)


def test_pickled_lexicons():
    def attempt(rng):
        lexicon = restored(LEXICON, rng)
        decoder = asrloss.BeamDecoder(asrloss.CTCLoss(lexicon=lexicon))
        return [*losses(lexicon, ["a b c", "a"]), lambda: decoder(SCORES[..., :4], nbest=2)]

    outcomes(200, attempt, KeyError, RuntimeError)


@pytest.mark.parametrize("smoothing", ["witten-bell", None])
def test_pickled_language_models(smoothing):
    sound = NGram.estimate([[1, 2, 1], [2, 3]], 3, smoothing=smoothing)

    def attempt(rng):
        lm = restored(sound, rng)
        return [
            lambda: lm.score([1, 2, 3, 3]),
            lambda: lm.to_fsa("epsilon"),
            lambda: asrloss.BeamDecoder(asrloss.CTCLoss(), lm=lm)(SCORES[..., :4], nbest=2),
            lambda: backward(asrloss.LFMMILoss(lm, num_tokens=4)(scores(), [[1, 2], [2, 3]])),
        ]

    outcomes(150, attempt)
