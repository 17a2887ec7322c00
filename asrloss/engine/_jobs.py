"""What a back end does for one call, and how the CPU engine does it."""

from __future__ import annotations

import array
import ctypes
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from asrloss.engine._runtime import native

Array = tuple[int, int, tuple[int, ...], tuple[int, ...]]  # address, element type, shape, strides

_ELEMENTS = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}


def describe_array(scores: torch.Tensor, batch_first: bool) -> Array:
    """A tensor as the engine sees it, which is always batch first."""
    shape, strides = scores.shape, scores.stride()
    if batch_first:
        return scores.data_ptr(), _ELEMENTS[scores.dtype], tuple(shape), strides
    (frames, sequences, columns), (frame, sequence, column) = shape, strides
    layout = (sequences, frames, columns), (sequence, frame, column)
    return scores.data_ptr(), _ELEMENTS[scores.dtype], *layout


def as_tensor(values: array.array[Any], dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """A copy of `values`, which must already have this type and as many elements."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), values.buffer_info()[0], len(values) * values.itemsize)
    return tensor


class Job(Protocol):
    """Owns what a call needs, but for its posteriors and arc counts: autograd keeps those."""

    all_well: bool  # this, `offsets` and `codes` are as in `Scored`, once the job has run
    offsets: torch.Tensor | None

    @property
    def codes(self) -> torch.Tensor: ...

    def sizes(self) -> tuple[int, int]:
        """The bytes of what lasts until the backward pass, and of what only `run` needs."""

    def run(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The (terms, utterances) totals, and the results that the gradients are made from."""

    def tokens(self, results: torch.Tensor) -> list[list[int]]: ...

    def write_score_gradient(self, results: torch.Tensor, upstream: int, gradient: Array) -> None:
        """`upstream` is the address of (terms, utterances) float64s, beside the results."""

    def add_parameter_gradient(
        self, results: torch.Tensor, upstream: int, term: int, parameters: int, gradient: int
    ) -> None:
        """The last two are the addresses of as many float64s."""


class CpuJob:
    all_well = False
    offsets: torch.Tensor | None = None

    def __init__(self, job: native.Job, shape: tuple[int, int]) -> None:
        self._job, self._shape = job, shape
        self._codes = array.array("b", bytes(2 * shape[1]))

    @property
    def codes(self) -> torch.Tensor:
        return as_tensor(self._codes, torch.int8, (2, self._shape[1]))

    def sizes(self) -> tuple[int, int]:
        return self._job.result_bytes(), self._job.scratch_bytes()

    def run(self) -> tuple[torch.Tensor, torch.Tensor]:
        totals, results = self.run_on_host()
        return as_tensor(totals, torch.float64, self._shape), results

    def run_on_host(self) -> tuple[array.array[float], torch.Tensor]:
        """As `run`, with the totals flat and not yet a tensor, which takes time to make."""
        results = torch.empty(self._job.result_bytes(), dtype=torch.uint8, device="cpu")
        totals = array.array("d", bytes(8 * self._shape[0] * self._shape[1]))
        offsets = array.array("d", bytes(8 * self._shape[1]))
        outputs = totals.buffer_info()[0], offsets.buffer_info()[0], self._codes.buffer_info()[0]
        self.all_well = self._job.run(results.data_ptr(), *outputs)
        if any(offsets):
            self.offsets = as_tensor(offsets, torch.float64, self._shape[1:])
        return totals, results

    def tokens(self, results: torch.Tensor) -> list[list[int]]:
        return self._job.tokens()

    def write_score_gradient(self, results: torch.Tensor, upstream: int, gradient: Array) -> None:
        self._job.write_score_gradient(results.data_ptr(), upstream, gradient)

    def add_parameter_gradient(
        self, results: torch.Tensor, upstream: int, term: int, parameters: int, gradient: int
    ) -> None:
        self._job.add_parameter_gradient(results.data_ptr(), upstream, term, parameters, gradient)


class DryJob:
    """Stands in for a job that is only being sized. Its totals and gradients mean nothing."""

    all_well = True
    offsets: torch.Tensor | None = None

    def __init__(self, job: Job, shape: tuple[int, int], device: torch.device) -> None:
        self.sizes, self._shape = job.sizes, shape
        self.codes = torch.zeros(2, shape[1], dtype=torch.int8, device=device)

    def run(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.codes.new_zeros(self._shape, dtype=torch.float64), self.codes

    def tokens(self, results: torch.Tensor) -> list[list[int]]:
        return [[] for _ in range(self._shape[1])]

    def write_score_gradient(self, results: torch.Tensor, upstream: int, gradient: Array) -> None:
        pass

    def add_parameter_gradient(
        self, results: torch.Tensor, upstream: int, term: int, parameters: int, gradient: int
    ) -> None:
        pass
