"""The total score of graphs against frames."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from asrloss._arguments import choice, describe, integer
from asrloss.engine._eager import eager
from asrloss.engine._frames import Frames, Lengths, Scores
from asrloss.engine._runtime import native
from asrloss.engine._score import Term, score
from asrloss.fsa._fsa import Fsa


@eager
def graph_score(
    graphs: Fsa | Sequence[Fsa],
    scores: Scores,
    input_lengths: Lengths = None,
    *,
    semiring: str = "log",
    batch_first: bool = False,
    label_offset: int = 0,
) -> torch.Tensor:
    """For each utterance, the total over the paths that take exactly its frames.

    A path scores the sum of its arcs' scores and of the entries of `scores` that its labels read,
    one frame per arc. The result is differentiable in both. With no path it is -inf, and its
    gradient is zero.

    Args:
        graphs: one graph for all utterances, or a vector or list with one for each. Cycles are
            allowed. A vector of one is shared too.
        scores: (T, N, C); (N, T, C) with `batch_first`; (T, C); or a `PackedSequence`.
        input_lengths: the frames of each utterance, or `Segments`; by default all.
        semiring: "log" sums over the paths, and "tropical" takes the best.
        label_offset: label l reads column l - `label_offset`. If it is not 0, arcs labelled 0
            take no frame and must form no cycle.

    Returns:
        (N,), or a scalar for (T, C) scores.
    """
    tropical = choice("semiring", semiring, ("log", "tropical")) == "tropical"
    label_offset = integer("label_offset", label_offset)
    if isinstance(graphs, list | tuple):
        graphs = Fsa.from_fsas(graphs)
    if not isinstance(graphs, Fsa):
        raise TypeError(f"graphs must be an Fsa or a list of them, not {describe(graphs)}")
    frames = Frames(scores, input_lengths, batch_first)
    count = len(graphs._num_states)
    if count not in (1, len(frames.rows)):
        raise ValueError(f"graphs has {count} graphs for {len(frames.rows)} utterances")

    term = Term(lay_out(graphs, len(frames.rows), label_offset), graphs.scores)
    totals = score(frames, [term], tropical).totals[0]
    return frames.deliver(totals if frames.batched else totals[0])


def lay_out(graphs: Fsa, utterances: int, label_offset: int = 0) -> native.GraphBatch:
    """The graphs as the kernels read them, made once. A lone graph serves every utterance."""
    # A vector of one for a batch of one is a transcript, which the shared kernel suits ill.
    shared = len(graphs._num_states) == 1 and not (graphs._is_vector and utterances == 1)
    cache, key = graphs._cache, ("layout", label_offset, shared)
    if key not in cache:
        cache[key] = native.GraphBatch.from_fsas(
            graphs._arcs.numpy(),
            graphs._arc_splits.numpy(),
            graphs._num_states.tolist(),
            label_offset,
            shared,
            torch.get_num_threads(),
        )
    return cache[key]
