"""Best paths, exact or by beam search. Both run on the CPU, wherever the scores are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from asrloss.engine._frames import Frames
from asrloss.engine._runtime import native
from asrloss.engine._score import Status, Term


class SearchGraph(NamedTuple):
    """Graphs whose arcs say where tokens begin.

    Attributes:
        tokens: for each of the term's parameters, the token that its arc begins, or -1. A graph
            from a topology needs none.
        repeats: how a token may follow itself: as the "graph" says; "apart", never by an arc back
            into the node that read the last frame; or "merged", also with no frame of its own.
        vocabulary: all the tokens, if a language model may have left some out of the graph.
    """

    term: Term
    tokens: np.ndarray | None = None
    repeats: str = "graph"
    vocabulary: Sequence[int] | None = None

    def token_ids(self) -> list[int]:
        """The distinct tokens of a shared graph, rising."""
        if self.vocabulary is not None:
            return list(self.vocabulary)
        if self.tokens is None:
            return native.graph_tokens(self.term.graphs)
        return np.unique(self.tokens[self.tokens >= 0]).tolist()

    def _arguments(self) -> tuple[native.GraphBatch, np.ndarray, np.ndarray]:
        graphs, weights = self.term
        return (
            graphs,
            np.zeros(0) if weights is None else weights.cpu().double().numpy(force=True),
            np.asarray(() if self.tokens is None else self.tokens, np.int32),
        )


class Path(NamedTuple):
    score: float
    labels: np.ndarray  # the column of each frame
    tokens: np.ndarray
    starts: np.ndarray  # each token's first frame; equal for tokens that share their frames


class Sentence(NamedTuple):
    path: Path
    words: list[int]
    firsts: list[int]  # each word's first token, as a place in the path's tokens
    lasts: list[int]  # one past its last
    lm: float
    lexicon: float


def utterances(frames: Frames) -> list[torch.Tensor]:
    """Each utterance's (frames, C) scores, as a view on the CPU."""
    scores = frames.on_host().scores.detach()
    if not frames.batch_first:
        scores = scores.transpose(0, 1)
    return [scores[sequence, start : start + length] for sequence, start, length in frames.rows]


def best_paths(frames: Frames, graph: SearchGraph) -> list[tuple[Path, Status]]:
    """Each utterance's exact best path, which is empty unless the status is OK."""
    scores = [each.numpy() for each in utterances(frames)]
    found = native.best_paths(*graph._arguments(), scores, torch.get_num_threads())
    return [(Path(*path), _status(path[0], too_short)) for path, too_short in found]


def _status(score: float, too_short: bool) -> Status:
    if math.isfinite(score):
        return Status.OK
    if score == -math.inf:
        return Status.TOO_SHORT if too_short else Status.NOT_ALLOWED
    return Status.NAN


def beam_search(
    frames: Frames, graph: SearchGraph, tree: native.WordTree, options: native.SearchOptions
) -> list[list[Sentence]]:
    """Each utterance's best sentences through the graph and the tree, best first."""
    scores = [each.numpy() for each in utterances(frames)]
    repeats = native.Repeats.__members__[graph.repeats]
    found = tree.search(*graph._arguments(), repeats, scores, options, torch.get_num_threads())
    return [[Sentence(Path(*row[0]), *row[1:]) for row in rows] for rows in found]
