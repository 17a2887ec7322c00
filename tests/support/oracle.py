"""What each criterion means, stated by listing every path. Nothing here imports asrloss.

A definition reads a sequence of columns, one per frame, as labels, and gives it weights. A `Term`
is a log total over paths, with its derivatives: the expected count of each score and weight.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise, product
from typing import NamedTuple

import numpy as np

END = -1


class Path(NamedTuple):
    columns: tuple
    labels: tuple
    arcs: tuple  # Indices of the weights that it collects.
    starts: tuple = ()  # The frames at which its labels start, where a definition tells.


class Term(NamedTuple):
    total: float
    score_counts: np.ndarray
    weight_counts: np.ndarray


@dataclass(frozen=True)
class Graph:
    """Arcs (source, destination, label) from state 0. An arc labelled END finishes a path."""

    arcs: tuple
    epsilon: int | None = None


@cache
def steps(graph, state):
    """Each way on from a state, through epsilons and then one other arc: (label, state, arcs)."""
    found = []
    for index, (source, destination, label) in enumerate(graph.arcs):
        if source == state and label == graph.epsilon:
            found += [(a, b, (index, *arcs)) for a, b, arcs in steps(graph, destination)]
        elif source == state:
            found.append((label, destination, (index,)))
    return found


@cache
def walks(graph, length, state=0):
    """Every accepted path that reads `length` labels: (labels, arcs)."""
    if length == 0:
        return [((), arcs) for label, _, arcs in steps(graph, state) if label == END]
    return [
        ((label, *labels), first + arcs)
        for label, following, first in steps(graph, state)
        if label != END
        for labels, arcs in walks(graph, length - 1, following)
    ]


@dataclass(frozen=True)
class Walks:
    """The paths that `graph_score` sums over."""

    graph: Graph
    label_offset: int = 0

    def paths(self, frames):
        for labels, arcs in walks(self.graph, frames):
            yield Path(tuple(label - self.label_offset for label in labels), labels, arcs)


@dataclass(frozen=True)
class Topology:
    """The paths of CTC and, with a language model over the tokens, of LF-MMI."""

    name: str
    tokens: tuple
    blank: int = 0
    lm: Graph | None = None
    weighs_columns: bool = False  # Whether each frame collects the weight of its column.

    @property
    def holds_tokens(self):
        """Whether a token may last more than a frame."""
        return self.name not in ("selfless", "minimal")

    @property
    def joins_equals(self):
        """Whether a token may directly follow itself."""
        return self.name in ("modified", "minimal")

    @property
    def columns(self):
        if self.name == "chain":
            return tuple(range(2 * len(self.tokens)))
        return tuple(sorted([*self.tokens, self.blank]))

    def readings(self, columns):
        """Each way to read the columns as tokens: the token that starts at each frame, or None."""
        if self.name == "chain":
            if all(c % 2 == 0 or before // 2 == c // 2 for before, c in pairwise((-9, *columns))):
                yield tuple(None if c % 2 else self.tokens[c // 2] for c in columns)
            return
        choices = []
        for before, column in pairwise((self.blank, *columns)):
            if column == self.blank:
                choices.append([None])
            elif column != before:
                choices.append([column])
            else:
                choices.append([None] * self.holds_tokens + [column] * self.joins_equals)
        yield from product(*choices)

    def paths(self, frames):
        lm_arcs = {}
        for length in range(frames + 1) if self.lm else ():
            for tokens, arcs in walks(self.lm, length):
                lm_arcs.setdefault(tokens, []).append(arcs)
        for columns in product(self.columns, repeat=frames):
            for reading in self.readings(columns):
                starts = tuple(t for t, token in enumerate(reading) if token is not None)
                tokens = tuple(reading[t] for t in starts)
                for arcs in lm_arcs.get(tokens, []) if self.lm else [()]:
                    yield Path(columns, tokens, arcs + columns * self.weighs_columns, starts)

    def to_labels(self, tokens):
        return tuple(tokens)

    def to_tokens(self, labels):
        return list(labels)


@dataclass(frozen=True)
class Biphones:
    """The paths of `plain`, in which each token has other columns after each other token."""

    plain: Topology

    @property
    def columns(self):
        size = len(self.plain.tokens)
        classes = size * (size + 1)
        return tuple(range(2 * classes if self.plain.name == "chain" else classes + 1))

    def column(self, left, column):
        """For `plain`'s column, after the token `left` or at the start."""
        tokens, blank = self.plain.tokens, self.plain.blank
        before = len(tokens) * (0 if left is None else 1 + tokens.index(left))
        if self.plain.name == "chain":
            return 2 * before + column
        if column == blank:
            return blank
        return [c for c in self.columns if c != blank][before + tokens.index(column)]

    def paths(self, frames):
        for path in self.plain.paths(frames):
            lefts = [
                [None, None, *path.labels][sum(s <= t for s in path.starts)] for t in range(frames)
            ]
            yield path._replace(columns=tuple(map(self.column, lefts, path.columns)))

    def to_labels(self, tokens):
        return tuple(tokens)

    def to_tokens(self, labels):
        return list(labels)


@dataclass(frozen=True)
class Transitions:
    """The paths of ASG. Its weights are the (C + 1, C) transitions, flattened."""

    tokens: tuple
    replabels: int = 0
    garbage: bool = False

    @property
    def columns(self):
        return tuple(range(self.replabels + len(self.tokens) + self.garbage))

    def move(self, before, column):
        return column if before is None else (1 + column) * len(self.columns) + before

    def paths(self, frames):
        for columns in product(self.columns, repeat=frames):
            arcs = tuple(self.move(*pair) for pair in pairwise((None, *columns)))
            yield Path(columns, tuple(column for column, _ in groupby(columns)), arcs)

    def to_labels(self, tokens):
        labels = []
        for token, run in groupby(tokens):
            left = len(list(run))
            while left:
                more = min(left - 1, self.replabels)
                labels += [self.replabels + self.tokens.index(token)] + [more - 1] * (more > 0)
                left -= 1 + more
        if self.garbage:
            garbage = self.columns[-1]
            labels = [garbage, *(each for label in labels for each in (label, garbage))]
        return tuple(label for label, _ in groupby(labels))

    def to_tokens(self, labels):
        """A replabel that does not directly follow a token stands for nothing."""
        tokens = []
        kept = [label - self.replabels for label in labels]
        for before, index in pairwise([-1, *(k for k in kept if k < len(self.tokens))]):
            if index >= 0:
                tokens.append(self.tokens[index])
            elif before >= 0:
                tokens += [self.tokens[before]] * (index + self.replabels + 1)
        return tokens


@dataclass(frozen=True)
class Words:
    """A lexicon: lines of (word, token ids, probability), and an optional silence token."""

    lines: tuple
    silence: int | None = None
    silence_prob: float = 0.5

    def derivations(self, text):
        """Every way to say the text: (token ids, probability)."""
        pause = [((), 1.0)]
        if self.silence is not None:
            pause = [((), 1 - self.silence_prob), ((self.silence,), self.silence_prob)]
        slots = [pause]
        for word in text.split():
            slots += [[(ids, p) for entry, ids, p in self.lines if entry == word], pause]
        for choice in product(*slots):
            yield sum((ids for ids, _ in choice), ()), math.prod(p for _, p in choice)


def wanted_labels(definition, target, words=None):
    """The label sequences of a transcript with their log weights: each once, at its best."""
    best = {}
    for tokens, p in words.derivations(target) if isinstance(target, str) else [(target, 1.0)]:
        labels = definition.to_labels(tokens)
        if p > 0:
            best[labels] = max(best.get(labels, -math.inf), math.log(p))
    return best


@cache
def _listed(definition, frames):
    """The paths, their columns as a matrix, and (path, weight) for each weight collected."""
    paths = list(definition.paths(frames))
    columns = np.array([path.columns for path in paths], dtype=int).reshape(len(paths), frames)
    uses = [(k, arc) for k, path in enumerate(paths) for arc in path.arcs]
    return paths, columns, *np.array(uses, dtype=int).reshape(-1, 2).T


def path_scores(definition, scores, weights, wanted=None):
    paths, columns, user, used = _listed(definition, len(scores))
    values = scores[np.arange(len(scores)), columns].sum(1)
    np.add.at(values, user, weights[used])
    if wanted is not None:
        values += np.array([wanted.get(path.labels, -np.inf) for path in paths])
    return values


def term(definition, scores, weights, wanted=None, semiring="log", delay=0.0):
    """The total for scores (T, C) over all paths, or over those that read as `wanted`."""
    paths, columns, user, used = _listed(definition, len(scores))
    values = path_scores(definition, scores, weights, wanted)
    if delay:
        values += [delay * sum(len(scores) // 2 - t for t in path.starts) for path in paths]
    total = values.max(initial=-np.inf)
    score_counts, weight_counts = np.zeros_like(scores), np.zeros_like(weights)
    if total > -np.inf:
        if semiring == "log":
            share = np.exp(values - total)
            total += math.log(share.sum())
        else:
            share = 1.0 * (np.arange(len(values)) == values.argmax())
        share /= share.sum()
        np.add.at(score_counts, (np.arange(len(scores)), columns), share[:, None])
        np.add.at(weight_counts, used, share[user])
    return Term(total, score_counts, weight_counts)


def best_readings(definition, scores, weights):
    """The tokens of the best path, and of any that tie with it; [[]] if there is no path."""
    paths = _listed(definition, len(scores))[0]
    values = path_scores(definition, scores, weights)
    if not np.isfinite(values).any():
        return [[]]
    ties = np.flatnonzero(values >= values.max() - 1e-9)
    return [definition.to_tokens(paths[k].labels) for k in ties]
