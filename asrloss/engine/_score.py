"""The scoring primitive, with the backward pass that every criterion uses."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from asrloss.engine._frames import Frames
from asrloss.engine._runtime import kernels, native


class Status(str, enum.Enum):
    """What became of an utterance."""

    OK = "ok"
    TOO_SHORT = "too short"
    NOT_ALLOWED = "not allowed"
    NAN = "nan"

    def __str__(self) -> str:
        return self.value


_STATUSES = tuple(Status)  # in the engine's order


class Term(NamedTuple):
    """Graphs, and the flat tensor of log weights that their arcs point into."""

    graphs: native.GraphBatch
    parameters: torch.Tensor | None = None


class Scored(NamedTuple):
    totals: torch.Tensor  # (terms, utterances), float64 on the CPU
    statuses: list[Status]
    fallbacks: int


def score(frames: Frames, terms: Sequence[Term], tropical: bool = False) -> Scored:
    """Each term's log total for each utterance, differentiable in the scores and parameters.

    An utterance with no path in one term gets a zero gradient from all of them.
    """
    call = _Call(frames, terms, tropical, wants_tokens=False)
    if call.wants_gradient:
        totals = _Totals.apply(call.job, frames.batch_first, frames.scores, *call.parameters)
    else:
        totals, _ = _run(call.job, len(terms))
    return Scored(totals, call.statuses(), call.job.fallbacks())


@torch.no_grad()
def best_tokens(frames: Frames, term: Term) -> list[list[int]]:
    """The tokens along each utterance's best path; none where there is no path."""
    call = _Call(frames, [term], tropical=True, wants_tokens=True)
    _run(call.job, 1)
    statuses = call.statuses()
    if Status.NAN in statuses:
        raise ValueError(
            f"utterance {statuses.index(Status.NAN)} has NaN or +inf in its scores or in the "
            "criterion's parameters, so it has no best path"
        )
    return call.job.tokens()


class _Call:
    """A native job, and the tensors that must outlive its run."""

    def __init__(
        self, frames: Frames, terms: Sequence[Term], tropical: bool, wants_tokens: bool
    ) -> None:
        self.parameters = [
            None if weights is None else weights.cpu().double().resolve_neg().contiguous()
            for _, weights in terms
        ]
        _check_readable("scores", frames.scores)
        for weights in self.parameters:
            if weights is not None:
                _check_readable("the parameters", weights)
        recording = torch.is_grad_enabled()
        rows = [
            (graphs, 0, 0, False)
            if weights is None
            else (graphs, weights.data_ptr(), weights.numel(), recording and weights.requires_grad)
            for (graphs, _), weights in zip(terms, self.parameters, strict=True)
        ]
        self.wants_gradient = (recording and frames.scores.requires_grad) or any(r[3] for r in rows)
        self.job = native.Job(
            _as_array(frames.scores, frames.batch_first),
            frames.rows,
            rows,
            kernels.instruction_set,
            torch.get_num_threads(),
            kernels.method,
            tropical,
            self.wants_gradient,
            wants_tokens,
        )

    def statuses(self) -> list[Status]:
        return [_STATUSES[code] for code in self.job.statuses()]


def _check_readable(name: str, tensor: torch.Tensor) -> None:
    """The engine reads memory behind torch's back, which some of torch's modes would not notice."""
    if tensor.numel() and not tensor.data_ptr():
        raise TypeError(
            f"{name} must be an ordinary tensor, but this {type(tensor).__name__} has no memory "
            "of its own; gather a sharded tensor first"
        )
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record asrloss; call it outside the trace")
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise RuntimeError(f"asrloss has no forward-mode derivative, but {name} has a tangent")


def _as_array(
    scores: torch.Tensor, batch_first: bool
) -> tuple[int, bool, tuple[int, ...], tuple[int, ...]]:
    shape, strides = tuple(scores.shape), scores.stride()
    if not batch_first:
        shape, strides = (shape[1], shape[0], shape[2]), (strides[1], strides[0], strides[2])
    return scores.data_ptr(), scores.dtype == torch.float64, shape, strides


def _run(job: native.Job, num_terms: int) -> tuple[torch.Tensor, torch.Tensor]:
    workspace = torch.empty(job.workspace_bytes(), dtype=torch.uint8, device="cpu")
    totals = torch.empty(num_terms, len(job.statuses()), dtype=torch.float64, device="cpu")
    job.run(workspace.data_ptr(), totals.data_ptr())
    return totals, workspace


class _Totals(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        job: native.Job,
        batch_first: bool,
        scores: torch.Tensor,
        *parameters: torch.Tensor | None,
    ) -> torch.Tensor:
        totals, workspace = _run(job, len(parameters))
        ctx.job, ctx.batch_first = job, batch_first
        ctx.save_for_backward(workspace, scores, *parameters)
        return totals

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        workspace, *inputs = ctx.saved_tensors
        # A plain copy: autograd may pass an expanded, negated or symbolically zero tensor.
        weights = workspace.new_empty(upstream.shape, dtype=torch.float64).copy_(upstream.detach())
        addresses = workspace.data_ptr(), weights.data_ptr()
        gradients: list[torch.Tensor | None] = []
        for index, (tensor, wanted) in enumerate(
            zip(inputs, ctx.needs_input_grad[2:], strict=True)
        ):
            if not wanted:
                gradients.append(None)
                continue
            if index == 0:
                gradient = _empty_gradient(tensor)
                ctx.job.write_score_gradient(*addresses, _as_array(gradient, ctx.batch_first))
            else:
                gradient = torch.empty_like(tensor)
                ctx.job.write_parameter_gradient(*addresses, index - 1, gradient.data_ptr())
            if torch.is_grad_enabled():
                gradient = FirstDerivative.apply(gradient, upstream, *inputs)
            gradients.append(gradient)
        return None, None, *gradients


def _empty_gradient(scores: torch.Tensor) -> torch.Tensor:
    """Contiguous, with the same outermost dimension as `scores`, which saves autograd a copy."""
    outer, inner, columns = scores.shape
    if scores.stride(0) < scores.stride(1):
        return scores.new_empty((inner, outer, columns)).transpose(0, 1)
    return scores.new_empty((outer, inner, columns))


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
