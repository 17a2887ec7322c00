"""Random graphs, and their meaning found by listing their paths. It uses no graph algorithm."""

import math
import random
from collections import defaultdict

import torch

from asrloss.fsa import Fsa
from asrloss.fsa.ragged import RaggedTensor


def random_graph(seed, *, outputs=None, cyclic=False, labels=(0, 0, 1, 2), shuffle=True):
    """Float64, with epsilons, parallel arcs and dead ends. No cycle has only label 0.

    `outputs` is None, "plain" or "ragged".
    """
    rng = random.Random(seed)
    final = rng.randint(2, 5)
    arcs = []
    for source in range(final):
        for _ in range(rng.randint(1, 3) if source + 1 < final else 0):
            arcs.append((source, rng.randrange(source + 1, final), rng.choice(labels)))
        if cyclic and rng.random() < 0.5:
            arcs.append((source, rng.randint(0, source), rng.choice([1, 2])))
        if rng.random() < (0.9 if source + 1 == final else 0.4):
            arcs.append((source, final, -1))
    middle = list(range(1, final))
    if shuffle:
        rng.shuffle(middle)
    number = [0, *middle, final]
    rng.shuffle(arcs)
    arcs = sorted(((number[s], number[d], x) for s, d, x in arcs), key=lambda arc: arc[0])
    fsa = Fsa.from_str("".join(f"{s} {d} {x} 0.0\n" for s, d, x in arcs) + str(final))
    fsa.scores = torch.tensor([rng.gauss(0, 1) for _ in arcs], dtype=torch.float64)
    if outputs == "plain":
        fsa.aux_labels = torch.tensor([-1 if x < 0 else rng.choice(labels) for _, _, x in arcs])
    elif outputs == "ragged":
        rows = [rng.choices([1, 2], k=rng.choice([0, 0, 1, 2])) for _ in arcs]
        ends = [[-1] * (x < 0 and rng.random() < 0.5) for _, _, x in arcs]
        rows = [row + end for row, end in zip(rows, ends, strict=True)]
        fsa.aux_labels = RaggedTensor(rows, dtype=torch.int32)
    return fsa


def table(fsa):
    return fsa.arcs.values()[:, :3].tolist()


def paths(fsa, longest=math.inf, zero_is_label=False):
    """(labels, aux labels, score, arcs) of each path with at most `longest` labels."""
    leaving = defaultdict(list)
    labels, scores = fsa.labels.tolist(), fsa.scores.tolist()
    outputs = fsa.aux_labels.tolist() if hasattr(fsa, "aux_labels") else labels
    for i, (source, destination, _) in enumerate(table(fsa)):
        assert labels[i] != -1 or destination == fsa.shape[0] - 1
        row = outputs[i] if isinstance(outputs[i], list) else [outputs[i]]
        reads = (labels[i],) * (labels[i] >= (0 if zero_is_label else 1))
        leaving[source].append((i, destination, reads, tuple(x for x in row if x > 0)))
    found, stack = [], [(0, (), (), 0.0, ())]
    while stack:
        state, read, written, score, arcs = stack.pop()
        for i, destination, reads, writes in leaving[state]:
            path = read + reads, written + writes, score + scores[i], (*arcs, i)
            if labels[i] == -1:
                found.append(path)
            elif len(path[0]) <= longest:
                stack.append((destination, *path))
    return found


def total(scores, log):
    best = max(scores, default=-math.inf)
    if not log or best == -math.inf:
        return best
    return best + math.log(sum(math.exp(score - best) for score in scores))


def weights(listed, log):
    """The weight of each pair of labels and aux labels."""
    groups = defaultdict(list)
    for read, written, score, *_ in listed:
        groups[read, written].append(score)
    return {key: total(scores, log) for key, scores in groups.items()}


def assert_equivalent(actual, expected):
    """Two lists of paths mean the same in both semirings."""
    for log in (False, True):
        found, wanted = weights(actual, log), weights(expected, log)
        assert found.keys() == wanted.keys()
        for key, weight in wanted.items():  # pytest.approx would take most of the time.
            assert math.isclose(found[key], weight, rel_tol=0, abs_tol=1e-9), key


def best_paths(listed):
    """For each label sequence, its best path."""
    return {path[0]: path for path in sorted(listed, key=lambda path: path[2])}
