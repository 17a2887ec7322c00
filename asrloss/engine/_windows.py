"""Scores many small graphs on every window of the frames, as cpp/cpu/windows.h describes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from asrloss.engine._derivative import with_gradient
from asrloss.engine._frames import Frames
from asrloss.engine._runtime import kernels, native
from asrloss.engine._score import Graphs, check_readable, totals


def window_totals(
    frames: Frames,
    graphs: Sequence[native.GraphBatch],
    parameters: Tensor | None,
    counts: Sequence[int],
    windows: tuple[int, int],
    semiring: native.Semiring,
) -> Tensor:
    """The (N, windows, graphs) float64 log totals of whole, batch-first sequences.

    The graphs take `counts` of the float64 `parameters` in turn. `windows` is a size and a stride.
    """
    (batch, length, _), (size, stride) = frames.shape, windows
    each = len(range(0, length - size + 1, stride))

    def as_utterances(chosen: Sequence[int]) -> Tensor:
        rows = [(i // each, i % each * stride, size) for i in chosen]
        parts = [None] * len(graphs) if parameters is None else parameters.split(list(counts))
        return totals(frames.with_rows(rows), list(map(Graphs, graphs, parts)), semiring).T

    if frames.gpu is not None:
        found = as_utterances(range(batch * each))
    else:
        found, doubts = _in_lanes(frames.scores, graphs, parameters, each, windows, semiring)
        if len(chosen := doubts.nonzero()[:, 0]):
            found = found.index_copy(0, chosen, as_utterances(chosen.tolist()))
    return found.reshape(batch, each, len(graphs))


def _in_lanes(
    scores: Tensor,
    graphs: Sequence[native.GraphBatch],
    parameters: Tensor | None,
    each: int,
    windows: tuple[int, int],
    semiring: native.Semiring,
) -> tuple[Tensor, Tensor]:
    """The totals, and the windows for which they are in doubt and have no gradient."""
    (batch, _, classes), (size, stride) = scores.shape, windows
    weights = scores.new_empty(0) if parameters is None else parameters.cpu().contiguous()
    check_readable("scores", scores)
    check_readable("the parameters", weights)
    job = native.Windows(graphs, weights.data_ptr(), len(weights), size, stride, semiring)
    found = scores.new_empty(batch * each, len(graphs), dtype=torch.float64)
    doubts = scores.new_empty(batch * each, dtype=torch.bool)
    how = kernels.instruction_set, torch.get_num_threads()
    job.forward((scores, True), found.data_ptr(), doubts.data_ptr(), *how)

    def gradients(upstream: Tensor, needed: Sequence[bool], *saved: Tensor) -> list[Any]:
        scores, weights, doubts = saved
        of_windows = scores.new_zeros(batch, each, size, classes)
        of_weights = torch.zeros_like(weights) if needed[1] else None
        out = of_windows.data_ptr(), 0 if of_weights is None else of_weights.data_ptr()
        job.backward((scores, True), upstream.data_ptr(), doubts.data_ptr(), *out, *how)
        of_scores = scores.new_zeros(scores.shape)
        for t in range(size):
            of_scores[:, t::stride][:, :each] += of_windows[:, :, t]
        return [of_scores, of_weights]

    return with_gradient(found, gradients, [scores, weights], [doubts]), doubts
