"""Gives a value that was computed outside autograd a gradient, by a function of our own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from asrloss.engine._autograd import FirstDerivative
from asrloss.engine._eager import refuse_transforms

Gradients = Callable[..., Sequence[Tensor | None]]
_V = TypeVar("_V", bound=Tensor | tuple[Tensor, ...])


def learns(*inputs: Tensor | None) -> bool:
    records = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    return records and any(x is not None and x.requires_grad for x in inputs)


def is_autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def with_gradient(
    value: _V,
    gradients: Gradients,
    inputs: Sequence[Tensor | None],
    kept: Sequence[Tensor | None] = (),
) -> _V:
    """`value` as a function of `inputs`, which can be differentiated once.

    `gradients(upstream, needed, *inputs, *kept)` gives a gradient, or None, for each input.
    `upstream` is a tuple if `value` is, and `needed` says which are wanted. It should hold no large
    tensor itself: autograd frees those in `kept` after the backward pass, and an activation
    checkpoint before it.
    """
    return _Value.apply((value, gradients, kept), *inputs) if learns(*inputs) else value


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], *inputs: Tensor | None) -> Any:
        value, ctx.gradients, kept = done
        ctx.save_for_backward(*inputs, *kept)
        return value

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(_Value.backward)(ctx, *upstream)
        for each in upstream:
            refuse_transforms(each)
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        with torch.no_grad(), without_autocast(upstream[0].device):
            # Autograd may pass an expanded, lazily negated or symbolically zero tensor.
            given = [
                torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x) for x in upstream
            ]
            found = ctx.gradients(given if len(given) > 1 else given[0], needed, *saved)
        if torch.is_grad_enabled():
            causes = *upstream, *saved[: len(needed)]
            found = [g if g is None else FirstDerivative.apply(g, *causes) for g in found]
        return None, *found
