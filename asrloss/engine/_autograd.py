"""The backward pass that every criterion uses. A job has already run when it gets here."""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from asrloss.engine._eager import eager, refuse_transforms
from asrloss.engine._jobs import Job, as_tensor, describe_array


class Finished(NamedTuple):
    """A job that has run. Being no tensor itself, it hides its tensors from autograd."""

    job: Job
    totals: Any
    results: torch.Tensor
    batch_first: bool


class TermTotals(torch.autograd.Function):
    """The job's totals, as a function of the scores and parameters."""

    @staticmethod
    def forward(ctx: Any, finished: Finished, *inputs: torch.Tensor | None) -> torch.Tensor:
        _save(ctx, finished, inputs)
        return finished.totals

    @staticmethod
    @eager
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_transforms(upstream)
        # A plain copy: autograd may pass an expanded, negated or symbolically zero tensor.
        weights = torch.empty(upstream.shape, dtype=torch.float64, device=upstream.device)
        return _gradients(ctx, weights.copy_(upstream.detach()), upstream)


class Sum(NamedTuple):
    """How totals on the host make a loss: each times its term's factor, and then divided."""

    factors: Sequence[float]  # by term
    divisors: Sequence[int]  # by utterance
    dtype: torch.dtype
    shape: tuple[int, ...]  # () adds the utterances up, and (utterances,) keeps them apart
    is_never_negative: bool  # so that only rounding could make it so

    def losses(self, totals: Sequence[float]) -> list[float]:
        """Each utterance's, undivided, from the flat (terms, utterances) `totals`."""
        size = len(self.divisors)
        losses = [self.factors[0] * total for total in totals[:size]]
        for term, factor in enumerate(self.factors[1:], 1):
            losses = [loss + factor * totals[term * size + n] for n, loss in enumerate(losses)]
        return [max(loss, 0.0) for loss in losses] if self.is_never_negative else losses

    def of(self, totals: Sequence[float]) -> torch.Tensor:
        losses = [x / by for x, by in zip(self.losses(totals), self.divisors, strict=True)]
        code = "d" if self.dtype is torch.float64 else "f"
        values = array.array(code, losses if self.shape else [sum(losses)])
        return as_tensor(values, self.dtype, self.shape)


class SummedTotals(torch.autograd.Function):
    """`TermTotals` and a `Sum` as one step of autograd, each of which costs as much as a job."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Finished, Sum], *inputs: torch.Tensor | None) -> torch.Tensor:
        finished, ctx.sum = call
        _save(ctx, finished, inputs)
        return ctx.sum.of(finished.totals)

    @staticmethod
    @eager
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        factors, divisors, _, shape, _ = ctx.sum
        each = read_numbers(upstream) * (1 if shape else len(divisors))
        shares = [value / divisor for value, divisor in zip(each, divisors, strict=True)]
        weights = array.array("d", [factor * share for factor in factors for share in shares])
        return _gradients(ctx, weights, upstream)


def _save(ctx: Any, finished: Finished, inputs: Sequence[torch.Tensor | None]) -> None:
    ctx.job, ctx.batch_first = finished.job, finished.batch_first
    ctx.identities = list(map(id, inputs[1:]))
    ctx.save_for_backward(finished.results, *inputs)


def _gradients(
    ctx: Any, weights: torch.Tensor | array.array[float], upstream: torch.Tensor
) -> tuple[torch.Tensor | None, ...]:
    """`weights` is the (terms, utterances) float64 gradient of the totals."""
    results, *inputs = ctx.saved_tensors
    address = weights.buffer_info()[0] if isinstance(weights, array.array) else weights.data_ptr()
    scores, *parameters = inputs
    gradients: list[Any] = [None] * len(inputs)
    if ctx.needs_input_grad[1]:
        gradients[0] = empty_gradient(scores)
        layout = describe_array(gradients[0], ctx.batch_first)
        ctx.job.write_score_gradient(results, address, layout)
    for term, values in enumerate(parameters):
        if not ctx.needs_input_grad[2 + term]:
            continue
        # Terms with the same parameters have one gradient, which may be as large as a matrix.
        first = 1 + ctx.identities.index(ctx.identities[term])
        if gradients[first] is None:
            gradients[first] = torch.zeros_like(values)
        addresses = values.data_ptr(), gradients[first].data_ptr()
        ctx.job.add_parameter_gradient(results, address, term, *addresses)
    if torch.is_grad_enabled():
        gradients = [
            None if each is None else FirstDerivative.apply(each, upstream, *inputs)
            for each in gradients
        ]
    return None, *gradients


def read_numbers(upstream: torch.Tensor) -> list[float]:
    """Autograd may pass a lazily negated or symbolically zero tensor, which `tolist` misreads."""
    refuse_transforms(upstream)
    return upstream.clone().tolist() if upstream.ndim else [upstream.item()]


def empty_gradient(scores: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Contiguous, with the same outermost dimension as `scores`, which saves autograd a copy."""
    outer, inner, columns = scores.shape
    outer_stride, inner_stride, _ = scores.stride()
    if outer_stride < inner_stride:
        return scores.new_empty((inner, outer, columns), dtype=dtype).transpose(0, 1)
    return scores.new_empty((outer, inner, columns), dtype=dtype)


class FirstDerivative(torch.autograd.Function):
    """Ties a gradient to all that it depends on, so that differentiating it is always an error.

    `once_differentiable` would not do: behind a `log_softmax` it lets a wrong result through.
    """

    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *causes: torch.Tensor | None) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> None:
        raise RuntimeError("asrloss has no second derivatives: its losses differentiate only once")
