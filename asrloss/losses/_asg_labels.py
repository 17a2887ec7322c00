"""From the classes of ASG, with their replabels and garbage, back to tokens."""

import numpy as np

from asrloss.engine._runtime import native
from asrloss.losses.base._topology import Topology

_NO_FRAME, _END = -1, -2  # in place of a class


def unpack_labels(topology: Topology, labels: list[int]) -> tuple[list[int], list[int]]:
    """The tokens that a sequence of classes stands for, and the place of the class of each."""
    tokens: list[int] = []
    places: list[int] = []
    repeatable = False
    for place, label in enumerate(labels):
        rank = label - topology.num_replabels
        if rank < 0:  # a replabel, which means nothing unless it follows a token
            tokens += tokens[-1:] * (label + 1) if repeatable else []
            repeatable = False
        elif rank < len(topology.tokens):
            tokens.append(topology.tokens[rank])
            repeatable = True
        places += [place] * (len(tokens) - len(places))
    return tokens, places


def token_graph(topology: Topology) -> tuple[native.GraphBatch, np.ndarray, np.ndarray]:
    """The graph that writes each token sequence as a transcript's numerator does.

    With it come, for each arc, its index in the flat transitions or -1, and its token or -1.
    """
    builder = _Builder(topology)
    tokens, replabels = np.array(topology.tokens), topology.num_replabels
    outputs = replabels + np.arange(len(tokens))
    firsts = np.array([builder.add_state(output) for output in outputs.tolist()])
    # Each state in which a run of some token can stop, and the token that may not come next.
    stops = [(builder.after(0), -1)]
    for token, first in zip(tokens, firsts, strict=True):
        state = builder.after(first)
        stops.append((state, token if replabels or not topology.garbage else -1))
        for replabel in range(replabels):
            if replabel > 0:  # each further copy takes an arc, but no frame
                state = builder.add_copy(state, token)
            packed = builder.add_state(replabel)
            builder.join(state, packed, token)
            stops.append((builder.after(packed), token if replabel < replabels - 1 else -1))
    for state, barred in stops:
        builder.join(state, firsts[tokens != barred], tokens[tokens != barred])
    return builder.finish([state for state, _ in stops])


class _Builder:
    def __init__(self, topology: Topology) -> None:
        self._width, self._garbage = topology.num_outputs, topology.garbage
        self._reads = [_NO_FRAME]  # the class that the arcs into each state read
        self._last = [-1]  # the class of the last frame
        self._arcs: list[np.ndarray] = []  # rows of (source, destination, token)

    def add_state(self, output: int) -> int:
        self._reads.append(output)
        self._last.append(output)
        state = len(self._reads) - 1
        self.join(state, state, -1)
        return state

    def add_copy(self, source: int, token: int) -> int:
        self._reads.append(_NO_FRAME)
        self._last.append(self._last[source])
        self.join(source, len(self._reads) - 1, token)
        return len(self._reads) - 1

    def after(self, state: int) -> int:
        """Where the next label leaves from: past the garbage, if that must come between."""
        if not self._garbage:
            return state
        garbage = self.add_state(self._width - 1)
        self.join(state, garbage, -1)
        return garbage

    def join(
        self, sources: int | np.ndarray, destinations: int | np.ndarray, tokens: int | np.ndarray
    ) -> None:
        rows = np.stack(np.broadcast_arrays(sources, destinations, tokens), axis=-1)
        self._arcs.append(rows.reshape(-1, 3))

    def finish(self, finals: list[int]) -> tuple[native.GraphBatch, np.ndarray, np.ndarray]:
        self.join(np.array(finals), len(self._reads), -1)
        sources, destinations, tokens = np.concatenate(self._arcs).T
        output, last = np.array([*self._reads, _END])[destinations], np.array(self._last)[sources]
        moves = np.where(last < 0, output, (1 + output) * self._width + last)
        arcs = np.stack([sources, destinations, output + 1], axis=1).astype(np.int32)
        graph = native.GraphBatch.from_fsas(
            arcs, np.array([0, len(arcs)]), [len(self._reads) + 1], 1, True, 1
        )
        return graph, np.where(output < 0, -1, moves), tokens.astype(np.int32)
