"""What a back end does for one call, and how the CPU engine does it."""

from __future__ import annotations

from typing import Protocol

import torch

from asrloss.engine._runtime import kernels, native

Array = tuple[int, int, tuple[int, ...], tuple[int, ...]]  # address, element type, shape, strides

_ELEMENTS = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}


def describe_array(scores: torch.Tensor, batch_first: bool) -> Array:
    """A tensor as the engine sees it, which is always batch first."""
    shape, strides = tuple(scores.shape), scores.stride()
    if not batch_first:
        shape, strides = (shape[1], shape[0], shape[2]), (strides[1], strides[0], strides[2])
    return scores.data_ptr(), _ELEMENTS[scores.dtype], shape, strides


class Job(Protocol):
    """Owns what a call needs, but for its posteriors and arc counts: autograd keeps those."""

    codes: torch.Tensor  # these two are as in `Scored`, once the job has run
    all_well: bool

    def run(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The (terms, utterances) totals, and the results that the gradients are made from."""

    def tokens(self, results: torch.Tensor) -> list[list[int]]: ...

    def write_score_gradient(
        self, results: torch.Tensor, upstream: torch.Tensor, gradient: Array
    ) -> None: ...

    def write_parameter_gradient(
        self, results: torch.Tensor, upstream: torch.Tensor, term: int, gradient: torch.Tensor
    ) -> None: ...


class CpuJob:
    def __init__(self, request: native.Request, shape: tuple[int, int]) -> None:
        self._job = native.Job(request, kernels.instruction_set, torch.get_num_threads())
        self._shape = shape
        self.codes = torch.empty(2, shape[1], dtype=torch.int8, device="cpu")
        self.all_well = False

    def run(self) -> tuple[torch.Tensor, torch.Tensor]:
        results = torch.empty(self._job.result_bytes(), dtype=torch.uint8, device="cpu")
        totals = torch.empty(self._shape, dtype=torch.float64, device="cpu")
        self.all_well = self._job.run(results.data_ptr(), totals.data_ptr(), self.codes.data_ptr())
        return totals, results

    def tokens(self, results: torch.Tensor) -> list[list[int]]:
        return self._job.tokens()

    def write_score_gradient(
        self, results: torch.Tensor, upstream: torch.Tensor, gradient: Array
    ) -> None:
        self._job.write_score_gradient(results.data_ptr(), upstream.data_ptr(), gradient)

    def write_parameter_gradient(
        self, results: torch.Tensor, upstream: torch.Tensor, term: int, gradient: torch.Tensor
    ) -> None:
        self._job.write_parameter_gradient(
            results.data_ptr(), upstream.data_ptr(), term, gradient.data_ptr()
        )
