"""A back-off language model as a graph, with a state for each context that can be reached."""

import numpy as np

from asrloss.fsa._fsa import Fsa
from asrloss.lm._trie import Trie

# In `labels`, which has an entry for each symbol of the trie: a symbol that gets no arcs.
NO_LABEL = -2
_MAX_EXACT_ARCS = 100_000_000


def exact_fsa(trie: Trie, labels: np.ndarray) -> Fsa:
    """The deterministic graph, in which every state has its own arc for each possible symbol."""
    contexts, row = _contexts(trie)
    if np.isneginf(trie.backoff[contexts[1:]]).all():
        return epsilon_fsa(trie, labels)  # Nothing backs off, so it has no epsilon.
    symbols = np.flatnonzero(labels != NO_LABEL)
    symbols = symbols[np.argsort(labels[symbols].astype(np.uint32))]
    if len(contexts) * len(symbols) > _MAX_EXACT_ARCS:
        raise ValueError(
            f"the exact graph of {len(contexts):,} contexts and {len(symbols) - 1:,} symbols would "
            f'have over {_MAX_EXACT_ARCS:,} arcs; use a lower order or backoff="epsilon"'
        )
    column = np.zeros(trie.width, np.int64)
    column[symbols] = np.arange(len(symbols))
    scores = np.empty((len(contexts), len(symbols)))
    targets = np.empty(scores.shape, np.int32)
    # A context's row is that of its suffix plus the back-off, under the n-grams that it lists.
    for level in trie.levels():
        nodes = level.start + np.flatnonzero(labels[trie.symbol[level]] != NO_LABEL)
        cells = row[trie.parent[nodes]], column[trie.symbol[nodes]]
        scores[cells], targets[cells] = trie.log_prob[nodes], row[nodes]
        rows = slice(*np.searchsorted(contexts, [level.start, level.stop]))
        suffix = row[trie.link[contexts[rows]]]
        scores[rows] = scores[suffix] + trie.backoff[contexts[rows], None]
        targets[rows] = targets[suffix]
    possible = scores > -np.inf
    arc_labels = np.broadcast_to(labels[symbols], scores.shape)[possible]
    degree = possible.sum(axis=1)
    return _reachable(row[trie.start], degree, targets[possible], arc_labels, scores[possible])


def epsilon_fsa(trie: Trie, labels: np.ndarray) -> Fsa:
    """The compact graph: an arc for each listed n-gram, and one with label 0 for each back-off."""
    contexts, row = _contexts(trie)
    nodes = 1 + np.flatnonzero(labels[trie.symbol[1:]] != NO_LABEL)
    backing = contexts[1:]
    sources = row[np.r_[trie.parent[nodes], backing]]
    targets = row[np.r_[nodes, trie.link[backing]]]
    arc_labels = np.r_[labels[trie.symbol[nodes]], np.zeros(len(backing), np.int32)]
    scores = np.r_[trie.log_prob[nodes], trie.backoff[backing]]
    # As unsigned numbers, labels sort as k2 sorts them: -1 comes last.
    arcs = np.lexsort((arc_labels.astype(np.uint32), sources))
    arcs = arcs[scores[arcs] > -np.inf]
    degree = np.bincount(sources[arcs], minlength=len(contexts))
    return _reachable(row[trie.start], degree, targets[arcs], arc_labels[arcs], scores[arcs])


def _contexts(trie: Trie) -> tuple[np.ndarray, np.ndarray]:
    """The nodes that are contexts, and for every node the index of its context among them."""
    contexts = np.flatnonzero(trie.context == np.arange(len(trie.context)))
    return contexts, np.searchsorted(contexts, trie.context)


def _reachable(
    start: int, degree: np.ndarray, targets: np.ndarray, labels: np.ndarray, scores: np.ndarray
) -> Fsa:
    """The part that `start` reaches, of a graph whose arcs are grouped by their source."""
    ends = np.cumsum(degree)

    def leaving(states: np.ndarray) -> np.ndarray:
        counts = degree[states]
        return np.repeat(ends[states] - np.cumsum(counts), counts) + np.arange(counts.sum())

    number = np.full(len(degree), -1, np.int32)
    frontier, visited, count = np.array([start]), [], 0
    while len(frontier):
        number[frontier] = count + np.arange(len(frontier))
        count += len(frontier)
        visited.append(leaving(frontier))
        reached = np.zeros(len(degree), bool)
        reached[targets[visited[-1]][labels[visited[-1]] != -1]] = True
        frontier = np.flatnonzero(reached & (number < 0))
    kept = np.concatenate(visited)
    arcs = np.empty((len(kept), 3), np.int32)
    arcs[:, 0] = np.repeat(number, degree)[kept]
    arcs[:, 2] = labels[kept]
    arcs[:, 1] = np.where(arcs[:, 2] == -1, count, number[targets[kept]])
    return Fsa._from_arrays(arcs, count + 1, scores[kept])
