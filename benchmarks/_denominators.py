"""Denominator graphs as OpenFst text: generated ones, and random paths through any."""

from collections.abc import Sequence

import numpy as np


def generate(states: int, arcs: int, columns: int) -> str:
    """A graph of exactly that size, shaped as Kaldi's for WSJ is. Both counts must be even.

    Each history of a phone model has two states, one after the phone's first frame and one with
    its self-loop. They have the same successors, every arc into a state has one label, the arcs
    out of a state sum to 1, and three histories in ten can end. Successors are drawn with uneven
    odds from the whole graph, so the numbering of states gives a cache no help.
    """
    rng = np.random.default_rng(0)
    histories, moves = states // 2, (arcs - states) // 2
    if not histories <= moves <= histories**2:
        raise ValueError(f"no such graph has {states} states and {arcs} arcs")
    ring = rng.permutation(histories)  # so that every state leads to every other
    pairs = ring * histories + np.roll(ring, 1)
    odds = rng.lognormal(sigma=0.7, size=(2, histories))
    while missing := moves - len(pairs):
        source, destination = (rng.choice(histories, missing, p=p / p.sum()) for p in odds)
        pairs = np.union1d(pairs, source * histories + destination)
    source, destination = np.divmod(np.sort(pairs), histories)

    onward = rng.lognormal(sigma=1.8, size=moves)
    ending = rng.lognormal(sigma=1.8, size=histories) * (rng.random(histories) < 0.3)
    ending[0] = 1
    scale = 2 * (np.bincount(source, onward) + ending)  # The other half stays in the phone.
    first_label = 1 + 2 * (rng.permutation(histories) % ((columns - 1) // 2))
    every = np.arange(histories)
    blocks = [
        np.stack(block, 1)
        for k in (0, 1)
        for block in (
            (2 * source + k, 2 * destination, first_label[destination], onward / scale[source]),
            (2 * every + k, 2 * every + 1, first_label + 1, np.full(histories, 0.5)),
        )
    ]
    table = np.concatenate(blocks)
    table[:, 3] = -np.log(table[:, 3])
    lines = [f"{s:.0f} {d:.0f} {k:.0f} {k:.0f} {cost:.6f}" for s, d, k, cost in table.tolist()]
    for h in np.flatnonzero(ending):
        lines += [f"{2 * h + k} {-np.log(ending[h] / scale[h]):.6f}" for k in (0, 1)]
    return "\n".join(lines)


def walks(text: str, lengths: Sequence[int], rng: np.random.Generator) -> list[np.ndarray]:
    """The labels of one random accepted path of each length."""
    rows = [line.split() for line in text.splitlines() if line.strip()]
    arcs = np.array([row for row in rows if len(row) > 2], dtype=np.float64)
    source, destination, label = arcs[:, :3].astype(np.int64).T
    probability = np.exp(-arcs[:, -1])
    num_states = max(source.max(), destination.max()) + 1
    arcs_from = np.split(np.argsort(source, kind="stable"), np.bincount(source).cumsum())

    # can_end[k, s]: a final state lies exactly k arcs after s.
    can_end = np.zeros((max(lengths), num_states), dtype=bool)
    can_end[0, [int(row[0]) for row in rows if len(row) <= 2]] = True
    for k in range(1, len(can_end)):
        can_end[k, source[can_end[k - 1, destination]]] = True

    found = []
    for frames in lengths:
        state, labels = source[0], []
        for left in reversed(range(frames)):
            leaving = arcs_from[state]
            weights = probability[leaving] * can_end[left, destination[leaving]]
            arc = rng.choice(leaving, p=weights / weights.sum())
            state = destination[arc]
            labels.append(label[arc])
        found.append(np.array(labels))
    return found
