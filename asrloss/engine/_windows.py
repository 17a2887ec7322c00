"""Scores many small graphs on every window of the frames, as cpp/cpu/windows.h describes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, float32, float64

from asrloss.engine._derivative import with_gradient
from asrloss.engine._devices import to_float64
from asrloss.engine._frames import Frames
from asrloss.engine._runtime import kernels, native
from asrloss.engine._score import Graphs, check_readable, totals

# What stands in for -inf. That of float64 leaves room to add up a window of them.
_STAND_INS = {float32: torch.finfo(float32).min, float64: -1e300}
_LOWEST_TOTALS = {dtype: 0.999 * each for dtype, each in _STAND_INS.items()}


class Windows(NamedTuple):
    """Graphs, how many of the parameters each takes in turn, and the windows that they read."""

    graphs: Sequence[native.GraphBatch]
    counts: Sequence[int]
    size: int
    stride: int

    def in_sequence(self, frames: Frames) -> int:
        return len(range(0, frames.shape[1] - self.size + 1, self.stride))


def window_totals(
    frames: Frames, windows: Windows, parameters: Tensor | None, semiring: native.Semiring
) -> Tensor:
    """The (N, windows, graphs) float64 log totals of whole, batch-first sequences.

    A total of -inf has no gradient, and leaves the window's other totals theirs. The backward
    pass holds `windows.size` values of each class for each window, so pass no unread ones.
    """
    shape = frames.shape[0], windows.in_sequence(frames), len(windows.graphs)
    call = frames, windows, None if parameters is None else to_float64(parameters), semiring
    if frames.gpu is not None:
        return _as_utterances(range(shape[0] * shape[1]), *call).reshape(shape)
    found, doubts = _in_lanes(*call)
    if len(chosen := doubts.nonzero()[:, 0]):
        found = found.index_copy(0, chosen, _as_utterances(chosen.tolist(), *call))
    return found.reshape(shape)


def _as_utterances(
    chosen: Sequence[int],
    frames: Frames,
    windows: Windows,
    parameters: Tensor | None,
    semiring: native.Semiring,
) -> Tensor:
    """An utterance gets no gradient if any graph has no path through it.

    So every path is kept finite, and a total that had to cross a stand-in is masked afterwards.
    """
    each = windows.in_sequence(frames)
    rows = [(i // each, i % each * windows.stride, windows.size) for i in chosen]
    frames = frames.with_scores(_finite(frames.scores)).with_rows(rows)
    graphs = list(map(Graphs, windows.graphs))
    if parameters is not None:
        graphs = list(map(Graphs, windows.graphs, _finite(parameters).split(list(windows.counts))))
    found = totals(frames, graphs, semiring).T
    return found.masked_fill(found < _LOWEST_TOTALS[frames.dtype], -math.inf)


def _finite(values: Tensor) -> Tensor:
    return values.masked_fill(values < _STAND_INS[values.dtype], _STAND_INS[values.dtype])


def _in_lanes(
    frames: Frames, windows: Windows, parameters: Tensor | None, semiring: native.Semiring
) -> tuple[Tensor, Tensor]:
    """The totals, and the windows for which they are in doubt and have no gradient."""
    (batch, _, classes), each, scores = frames.shape, windows.in_sequence(frames), frames.scores
    weights = scores.new_empty(0) if parameters is None else parameters.cpu().contiguous()
    check_readable("scores", scores)
    check_readable("the parameters", weights)
    options = windows.size, windows.stride, _LOWEST_TOTALS[frames.dtype], semiring
    job = native.Windows(windows.graphs, weights.data_ptr(), weights.numel(), *options)
    found = scores.new_empty(batch * each, len(windows.graphs), dtype=float64)
    doubts = scores.new_empty(batch * each, dtype=torch.bool)
    how = kernels.instruction_set, torch.get_num_threads()
    job.forward((scores, True), found.data_ptr(), doubts.data_ptr(), *how)

    def gradients(upstream: Tensor, needed: Sequence[bool], *saved: Tensor) -> list[Any]:
        scores, weights, doubts = saved
        of_windows = scores.new_zeros(batch, each, windows.size, classes)
        of_weights = torch.zeros_like(weights) if needed[1] else None
        out = of_windows.data_ptr(), 0 if of_weights is None else of_weights.data_ptr()
        job.backward((scores, True), upstream.data_ptr(), doubts.data_ptr(), *out, *how)
        of_scores = scores.new_zeros(scores.shape)
        for t in range(windows.size):
            of_scores[:, t :: windows.stride][:, :each] += of_windows[:, :, t]
        return [of_scores, of_weights]

    return with_gradient(found, gradients, [scores, weights], [doubts]), doubts
