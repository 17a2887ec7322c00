"""The oracle's totals at sizes that cannot be listed, by the textbook forward-backward.

It works in float64 logs on a graph spelled out state by state, imports nothing from asrloss, and
is itself compared with the oracle in test_oracle.py.
"""

from functools import cache

import numpy as np
from oracle import END, Biphones, Term, Transitions, Walks, steps


def _lm_steps(lm, state, label):
    if lm is None or label is None:
        return [(state, ())]
    return [(following, arcs) for read, following, arcs in steps(lm, state) if read == label]


def _frame_moves(topology, before):
    """What may follow a column: (column, the token that starts there or None)."""
    if topology.name == "chain":
        starts = [(2 * k, token) for k, token in enumerate(topology.tokens)]
        return starts if before is None else [*starts, (before | 1, None)]
    starts = [(t, t) for t in topology.tokens if t != before or topology.joins_equals]
    stays = before in topology.tokens and topology.holds_tokens
    return [*starts, (topology.blank, None), *([(before, None)] * stays)]


def _biphone_moves(definition, state):
    """The state is that of the plain topology, with the last token and the one before it."""
    before, inner = state
    inner, left, last = inner or (0, None, None)
    for column, token, after, arcs in moves(definition.plain, (before, inner)):
        if column == END:
            yield END, None, None, arcs
            continue
        pair = (left, last) if token is None else (last, token)
        if definition.plain.name != "chain" and column == definition.plain.blank:
            pair = (None, last)
        yield definition.column(pair[0], column), token, (column, (after[1], *pair)), arcs


@cache
def moves(definition, state):
    """From (last column, graph state): (column or END, labels read or None, state, weights)."""
    before, inner = state
    if hasattr(definition, "moves"):
        return definition.moves(before, inner)
    if isinstance(definition, Biphones):
        return list(_biphone_moves(definition, state))
    if isinstance(definition, Walks):
        return [
            (END if label == END else label - definition.label_offset, None, (None, after), arcs)
            for label, after, arcs in steps(definition.graph, inner)
        ]
    if isinstance(definition, Transitions):
        return [(END, None, None, ())] + [
            (c, None if c == before else c, (c, 0), (definition.move(before, c),))
            for c in definition.columns
        ]
    return [(END, None, None, arcs) for _, arcs in _lm_steps(definition.lm, inner, END)] + [
        (column, token, (column, after), arcs + (column,) * definition.weighs_columns)
        for column, token in _frame_moves(definition, before)
        for after, arcs in _lm_steps(definition.lm, inner, token)
    ]


@cache
def _spelled_out(definition, wanted):
    """Arcs as arrays. A state also holds its place in a prefix tree of the wanted sequences."""
    children, endings = {}, {}
    for labels, weight in wanted or ():
        node = 0
        for label in labels:
            node = children.setdefault((node, label), len(children) + 1)
        endings[node] = weight

    states = [((None, 0), 0)]
    numbers, arcs, constants, uses = {states[0]: 0}, [], [], []
    for source, (state, node) in enumerate(states):
        for column, label, after, weights in moves(definition, state):
            child = node
            if wanted is not None and label is not None:
                for each in label if isinstance(label, tuple) else (label,):
                    child = children.get((child, each))
            if child is None or (column == END and wanted is not None and node not in endings):
                continue
            if column != END and (after, child) not in numbers:
                numbers[after, child] = len(states)
                states.append((after, child))
            uses += [(len(arcs), weight) for weight in weights]
            arcs.append(
                (source, 0 if column == END else numbers[after, child], column, label is not None)
            )
            constants.append(endings.get(node, 0.0) if column == END else 0.0)
    arcs, uses = np.array(arcs, dtype=int).reshape(-1, 4), np.array(uses, dtype=int).reshape(-1, 2)
    return len(states), *arcs.T, np.array(constants), *uses.T


def occupancy(definition, weights):
    """Where a walk is, on average over its first 100 frames, as Kaldi's leaky HMM takes it."""
    size, source, destination, column, _, _, user, used = _spelled_out(definition, None)
    chances = np.exp(np.bincount(user, weights[used], len(source)))
    chances *= (column != END) / np.bincount(source, chances, size)[source]
    visits = [np.eye(size)[0]]
    while len(visits) < 100:
        onward = np.bincount(destination, visits[-1][source] * chances, size)
        visits.append(onward / onward.sum())
    return np.mean(visits, 0)


def term(definition, scores, weights, wanted=None, semiring="log", delay=0.0, leak=None):
    """As `oracle.term`. In the tropical semiring only the total is given.

    `leak` is the log weight of a jump to each state, which may be taken once between frames.
    """
    key = None if wanted is None else tuple(wanted.items())
    size, source, destination, column, starts, constants, user, used = _spelled_out(definition, key)
    arc_weights = constants.copy()
    np.add.at(arc_weights, user, weights[used])
    final = column == END
    last, ending = source[final], arc_weights[final]
    source, destination, column, starts, weight = (
        each[~final] for each in (source, destination, column, starts, arc_weights)
    )

    def taken(t):
        on_time = delay * (len(scores) // 2 - t) * starts if delay else 0
        return weight + scores[t, column] + on_time

    def jumped(values):
        return values if leak is None else plus(values, leak + plus.reduce(values))

    def before_jump(values):
        return values if leak is None else plus(values, plus.reduce(leak + values))

    plus = np.logaddexp if semiring == "log" else np.maximum

    # Every path reads each frame once, so a frame's offset can be set aside to keep precision.
    offsets = scores[:, np.unique(column)].max(1, initial=-np.inf)
    offsets[np.isinf(offsets)] = 0
    scores = scores - offsets[:, None]

    alpha = np.full((len(scores) + 1, size), -np.inf)
    alpha[0, 0] = 0
    alpha[0] = jumped(alpha[0])
    for t in range(len(scores)):
        plus.at(alpha[t + 1], destination, alpha[t, source] + taken(t))
        alpha[t + 1] = jumped(alpha[t + 1])
    total = plus.reduce(alpha[-1, last] + ending, initial=-np.inf)

    score_counts, weight_counts = np.zeros_like(scores), np.zeros_like(weights)
    if total > -np.inf and semiring == "log":
        counts, inner_counts = np.zeros_like(arc_weights), np.zeros_like(weight)
        counts[final] = np.exp(alpha[-1, last] + ending - total)
        beta = np.full(size, -np.inf)
        plus.at(beta, last, ending)
        for t in reversed(range(len(scores))):
            onward = taken(t) + before_jump(beta)[destination]
            share = np.exp(alpha[t, source] + onward - total)
            inner_counts += share
            score_counts[t] = np.bincount(column, share, scores.shape[1])
            beta = np.full(size, -np.inf)
            plus.at(beta, source, onward)
        counts[~final] = inner_counts
        np.add.at(weight_counts, used, counts[user])
    return Term(total + offsets.sum(), score_counts, weight_counts)
