"""A back-off language model as arrays.

Each node is an n-gram and node 0 is the empty one. With V words, the symbols are 0..V-1, then the
sentence end, then the sentence start; the root has a child for every one. A node's key is
`parent * width + symbol`. Nodes are in order of their keys, so n-grams of one length lie
together and a child is found by bisection.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

MAX_ORDER = 100


class Trie:
    """log P(w | h) is `log_prob[hw]` if that node exists, else `backoff[h]` + log P(w | link[h]).

    A NaN in `log_prob` marks an n-gram that is there only as the prefix of a longer one. It is
    replaced by the value that backing off gives.
    """

    def __init__(
        self, order: int, width: int, keys: np.ndarray, log_prob: np.ndarray, backoff: np.ndarray
    ) -> None:
        self.order, self.width = order, width
        self.end, self.begin = width - 2, width - 1
        self.keys, self.log_prob, self.backoff = keys, log_prob, backoff
        self.parent, self.symbol = np.divmod(keys, width)
        # The longest proper suffix that is a node.
        self.link = np.zeros(len(keys), np.int64)
        # The longest suffix that bears on the next symbol: all that a history needs to remember.
        self.context = np.arange(len(keys))
        matters = backoff != 0
        matters[self.parent[1:]] = True
        for length, level in enumerate(self.levels(), 1):
            lower = np.array(-np.inf)
            if length > 1:
                parent = self.parent[level]
                lower, self.link[level] = self.step(self.link[parent], self.symbol[level])
                lower += backoff[parent]
            log_prob[level] = np.where(np.isnan(log_prob[level]), lower, log_prob[level])
            self.context[level] = np.where(
                matters[level] & (length < order),
                self.context[level],
                self.context[self.link[level]],
            )
        self.start = int(self.context[1 + self.begin])

    def levels(self) -> Iterator[slice]:
        """The nodes of the unigrams, then of the bigrams, and so on."""
        first = 1
        while first < len(self.keys):
            last = int(np.searchsorted(self.keys, first * self.width))
            yield slice(first, last)
            first = last

    def step(self, nodes: np.ndarray, symbols: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each symbol's log probability after its node, and the n-gram that gave it."""
        total, nodes = np.zeros(len(nodes)), nodes.copy()
        pending = np.arange(len(nodes))
        while len(pending):
            here = nodes[pending]
            wanted = here * self.width + symbols[pending]
            child = np.minimum(np.searchsorted(self.keys, wanted), len(self.keys) - 1)
            found = self.keys[child] == wanted
            total[pending] += np.where(found, self.log_prob[child], self.backoff[here])
            nodes[pending] = np.where(found, child, self.link[here])
            pending = pending[~found]
        return total, nodes

    def score(self, words: list[int]) -> float:
        """The log probability of a sentence, its end included."""
        symbols = np.array([self.begin, *words, self.end])
        # All positions read their last order - 1 symbols at once, the oldest first.
        nodes = np.zeros(len(symbols), np.int64)
        for back in range(min(self.order, len(symbols)) - 1, 0, -1):
            nodes[back:] = self.context[self.step(nodes[back:], symbols[:-back])[1]]
        return float(self.step(nodes[1:], symbols[1:])[0].sum())


def estimate(sentences: list[list[int]], num_words: int, order: int, smooth: bool) -> Trie:
    """Relative frequencies, or with `smooth` their Witten-Bell interpolation.

    A history h seen c(h) times, with t(h) different symbols after it, gives
    P(w | h) = (c(hw) + t(h) P(w | h without its oldest symbol)) / (c(h) + t(h)),
    and below the unigrams lies the uniform distribution over the words and the sentence end.
    """
    width = num_words + 2
    end, begin = width - 2, width - 1
    text = np.array([s for sentence in sentences for s in (begin, *sentence, end)], np.int64)
    # `ending[i]` is the n-gram of the current length that ends at `positions[i]`,
    # as an index into its level.
    positions, ending = np.arange(len(text)), text
    keys, parent = np.arange(width), np.zeros(width, np.int64)
    counts = np.bincount(text[text != begin], minlength=width)
    lower = np.where(keys == begin, 0.0, 1 / (num_words + 1))
    all_keys, probs, backoffs = [np.array([-1])], [np.ones(1)], []
    first = 1
    for length in range(1, order + 1):
        num_parents = len(all_keys[-1])
        seen = np.bincount(parent, counts, num_parents)
        kinds = np.bincount(parent, counts > 0, num_parents) * smooth
        backoffs.append(np.where(seen > 0, kinds / np.maximum(seen + kinds, 1), 1.0))
        probs.append((counts + kinds[parent] * lower) / (seen + kinds)[parent])
        all_keys.append(keys)

        goes_on = text[positions] != end
        if length == order or not goes_on.any():
            break
        # An n-gram's suffix is the shorter one that ends at the same place: the next in the list.
        suffix = ending[np.flatnonzero(goes_on) + 1]
        positions = positions[goes_on] + 1
        keys, example, ending, counts = np.unique(
            (first + ending[goes_on]) * width + text[positions],
            return_index=True,
            return_inverse=True,
            return_counts=True,
        )
        parent, lower = keys // width - first, probs[-1][suffix[example]]
        first += len(all_keys[-1])
    backoffs.append(np.ones(len(all_keys[-1])))
    with np.errstate(divide="ignore"):
        log_prob, backoff = np.log(np.concatenate(probs)), np.log(np.concatenate(backoffs))
    return Trie(order, width, np.concatenate(all_keys), log_prob, backoff)


def restore(order: Any, width: int, *arrays: Any) -> Trie:
    """A trie from saved arrays. Unless they form one, walking it need not end."""
    keys, log_prob, backoff = map(np.array, arrays)
    if not (
        type(order) is int
        and order >= 1
        and (keys.dtype, log_prob.dtype, backoff.dtype) == (np.int64, np.float64, np.float64)
        and keys.ndim == 1
        and keys.shape == log_prob.shape == backoff.shape
        and np.array_equal(keys[: width + 1], np.arange(-1, width))
        and (keys[1:] > keys[:-1]).all()
        and (keys // width < np.arange(len(keys))).all()
        and (np.maximum(log_prob, backoff) < np.inf).all()
    ):
        raise ValueError("the saved n-grams are damaged")
    return Trie(order, width, keys, log_prob, backoff)
