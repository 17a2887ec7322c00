"""The normaliser of a `log_softmax`, without the tensor of log-probabilities."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from asrloss.engine._autograd import FirstDerivative

# Temporaries are this large at most: they stay in a CPU's cache, and keep a GPU busy.
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**17, 2**24


def log_sums(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`logits` again, and the logsumexp over the last of its three dimensions, kept as 1.

    That comes as two addends, since a huge peak would round the rest away: each row's peak,
    detached, or 0 if it is not finite; and in float64 the rest.

    The gradient of the rest is added, in place, to that of the first result. So the first must go
    only to what makes a fresh gradient, as `score` does. A row that gets no gradient gives none,
    whatever it holds.
    """
    return _LogSums.apply(logits)


def _pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    first = tensors[0]
    outer = int(first.stride(0) < first.stride(1))
    most = _CPU_ELEMENTS if first.is_cpu else _GPU_ELEMENTS
    step = max(1, most // max(1, first.shape[1 - outer] * first.shape[2]))
    return zip(*(each.split(step, outer) for each in tensors), strict=True)


class _LogSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.save_for_backward(logits)
        peaks, sums = logits.new_empty((2, *logits.shape[:2], 1))
        for piece, peak, total in _pieces(logits, peaks, sums):
            peak.copy_(piece.amax(2, keepdim=True))
            total.copy_((piece.contiguous() - peak).exp_().sum(2, keepdim=True))
        rests = sums.double().log().masked_fill_(peaks == -math.inf, -math.inf)
        peaks = peaks.nan_to_num(0, 0, 0)
        ctx.mark_non_differentiable(peaks)
        return logits, peaks, rests

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, _: Any, upstream: torch.Tensor) -> torch.Tensor:
        (logits,) = ctx.saved_tensors
        with torch.no_grad():
            for piece, out, weights in _pieces(logits, gradient, upstream.to(logits.dtype)):
                # Where a NaN counts, it is in `weights` too.
                out += piece.softmax(2).nan_to_num_(0.0).mul_(weights)
        if torch.is_grad_enabled():
            gradient = FirstDerivative.apply(gradient, upstream, logits)
        return gradient
