"""A short cut for plain CTC on the CPU, past checks in Python that take as long as a small job.

It declines whatever is unusual, bad arguments included, and the general path then deals with that.
"""

from __future__ import annotations

from typing import Any

import torch

from asrloss.engine._autograd import FirstDerivative, empty_gradient, read_numbers
from asrloss.engine._devices import CPU, gpus
from asrloss.engine._eager import eager
from asrloss.engine._jobs import describe_array
from asrloss.engine._runtime import kernels, native
from asrloss.engine._score import check_readable
from asrloss.engine._workspace import tally

_INTEGERS = torch.int64, torch.int32


def plain_ctc(
    arguments: tuple[Any, Any, Any, Any],
    blank: Any,
    reduction: Any,
    num_tokens: int | None = None,
    batch_first: bool = False,
) -> torch.Tensor | None:
    """The loss that `CTCLoss` gives for the `arguments` of its call, or None."""
    scores, targets, input_lengths, target_lengths = arguments
    if not (
        type(scores) is torch.Tensor
        and scores.dtype is torch.float32
        and scores.is_cpu
        and scores.layout is torch.strided
        and scores.ndim == 3
        and not scores.is_nested
        and not scores.is_neg()
        and (target_lengths is not None or type(targets) is not torch.Tensor)
        and gpus[CPU] is None
        and not kernels.budget
        and tally.get() is None
    ):
        return None
    check_readable("scores", scores)
    wants_gradient = scores.requires_grad and torch.is_grad_enabled()
    array = describe_array(scores, batch_first)
    sums = type(reduction) is not str or reduction != "none"
    call = native.plain_ctc(
        array,
        _as_list(targets),
        _as_list(input_lengths),
        _as_list(target_lengths),
        blank,
        num_tokens,
        reduction,
        sums,
        wants_gradient,
        kernels.method,
        kernels.instruction_set,
        torch.get_num_threads(),
    )
    if call is None:
        return None
    loss = scores.new_empty(() if sums else array[2][:1])
    results = scores.new_empty(call.result_bytes() // 4)
    if not call.run(loss.data_ptr(), results.data_ptr()):
        return None
    return _Loss.apply(scores, (loss, results, call, batch_first)) if wants_gradient else loss


def _as_list(value: Any) -> Any:
    """A plain tensor of integers as a list. The engine declines any other tensor."""
    is_plain = type(value) is torch.Tensor and value.dtype in _INTEGERS and value.ndim < 3
    return value.tolist() if is_plain and value.layout is torch.strided else value


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        scores: torch.Tensor,
        done: tuple[torch.Tensor, torch.Tensor, native.PlainCtc, bool],
    ) -> torch.Tensor:
        loss, results, ctx.call, ctx.batch_first = done
        ctx.save_for_backward(scores, results)
        return loss

    @staticmethod
    @eager
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        scores, results = ctx.saved_tensors
        gradient = empty_gradient(scores)
        ctx.call.write_gradient(
            results.data_ptr(), read_numbers(upstream), describe_array(gradient, ctx.batch_first)
        )
        if torch.is_grad_enabled():
            gradient = FirstDerivative.apply(gradient, upstream, scores)
        return gradient, None
