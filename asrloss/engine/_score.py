"""The scoring primitive, with the backward pass that every criterion uses."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from asrloss.engine._devices import upload
from asrloss.engine._frames import Frames
from asrloss.engine._gpu import GpuJob
from asrloss.engine._jobs import CpuJob, Job, describe_array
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
_WITH_FLOAT64 = ("cpu", "cuda", "meta")
NO_PATH = (Status.TOO_SHORT, Status.NOT_ALLOWED)


class Term(NamedTuple):
    """Graphs, and the flat tensor of log weights that their arcs point into."""

    graphs: native.GraphBatch
    parameters: torch.Tensor | None = None


class Scored(NamedTuple):
    """The tensors are beside the scores, and only `read` waits for them."""

    totals: torch.Tensor  # (terms, utterances), float64
    codes: torch.Tensor  # (2, utterances), int8: the status, and 1 after a fallback
    all_well: bool = False  # whether the codes are known to be all zero

    @property
    def ok(self) -> torch.Tensor:
        return self.codes[0] == _STATUSES.index(Status.OK)

    @property
    def no_path(self) -> torch.Tensor:
        return ~self.ok & (self.codes[0] != _STATUSES.index(Status.NAN))

    def without(self, lost: torch.Tensor) -> Scored:
        """The same, but that the utterances in the mask `lost` count as having no path."""
        codes = self.codes.clone()
        codes[0].masked_fill_(lost & self.ok, _STATUSES.index(Status.NOT_ALLOWED))
        return Scored(self.totals, codes)

    def merge(self, other: Scored) -> Scored:
        """These totals, with the worse of two calls' verdicts on each utterance."""
        codes = self.codes.maximum(other.codes)
        return Scored(self.totals, codes, self.all_well and other.all_well)

    def read(self) -> tuple[list[Status], int]:
        """Each utterance's status, and the number that fell back."""
        statuses, fell_back = self.codes.tolist()
        return [_STATUSES[code] for code in statuses], sum(fell_back)


def widen(parameter: torch.Tensor) -> torch.Tensor:
    """In float64; on the CPU if its own device might lack that type."""
    return (parameter if parameter.device.type in _WITH_FLOAT64 else parameter.cpu()).double()


def score(frames: Frames, terms: Sequence[Term], tropical: bool = False) -> Scored:
    """Each term's log total for each utterance, differentiable in the scores and parameters.

    An utterance with no path in one term gets a zero gradient from all of them.
    """
    parameters = _place(frames, terms)
    recording = torch.is_grad_enabled()
    counted = [recording and each is not None and each.requires_grad for each in parameters]
    wants_gradient = (recording and frames.scores.requires_grad) or any(counted)
    job = _make_job(frames, terms, parameters, counted, tropical, wants_gradient)
    if wants_gradient:
        totals = _Totals.apply(job, frames.batch_first, frames.scores, *parameters)
    else:
        totals, _ = job.run()
    return Scored(totals, job.codes, job.all_well)


@torch.no_grad()
def posteriors(frames: Frames, term: Term, tropical: bool = False) -> torch.Tensor:
    """The gradient of the sum of the totals, in `frames.dtype`, outside autograd."""
    parameters = _place(frames, [term])
    job = _make_job(frames, [term], parameters, [False], tropical, wants_gradient=True)
    totals, results = job.run()
    gradient = _empty_gradient(frames.scores, frames.dtype)
    job.write_score_gradient(
        results, torch.ones_like(totals), describe_array(gradient, frames.batch_first)
    )
    return gradient


@torch.no_grad()
def best_tokens(frames: Frames, term: Term) -> list[list[int]]:
    """The tokens along each utterance's best path; none where there is no path."""
    parameters = _place(frames, [term])
    job = _make_job(frames, [term], parameters, [False], tropical=True, wants_tokens=True)
    totals, results = job.run()
    statuses, _ = Scored(totals, job.codes).read()
    if Status.NAN in statuses:
        raise ValueError(
            f"utterance {statuses.index(Status.NAN)} has NaN or +inf in its scores or in the "
            "criterion's parameters, so it has no best path"
        )
    return job.tokens(results)


def _place(frames: Frames, terms: Sequence[Term]) -> list[torch.Tensor | None]:
    """The terms' parameters as the kernels read them. They must outlive the job's run."""
    _check_readable("scores", frames.scores)
    placed: list[torch.Tensor | None] = []
    for _, weights in terms:
        if weights is not None:
            weights = upload(widen(weights), frames.scores.device).resolve_neg().contiguous()
            _check_readable("the parameters", weights)
        placed.append(weights)
    return placed


def _make_job(
    frames: Frames,
    terms: Sequence[Term],
    parameters: Sequence[torch.Tensor | None],
    counted: Sequence[bool],
    tropical: bool,
    wants_gradient: bool = False,
    wants_tokens: bool = False,
) -> Job:
    rows = [
        (graphs, 0, 0, False)
        if weights is None
        else (graphs, weights.data_ptr(), weights.numel(), wants_counts)
        for (graphs, _), weights, wants_counts in zip(terms, parameters, counted, strict=True)
    ]
    scores = describe_array(frames.scores, frames.batch_first)
    request = native.Request(
        scores, frames.rows, rows, kernels.method, tropical, wants_gradient, wants_tokens, 0
    )
    shape = len(terms), len(frames.rows)
    if frames.gpu is None:
        return CpuJob(request, shape)
    return GpuJob(frames.gpu, request, shape, [term.graphs for term in terms], tropical)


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


class _Totals(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        job: Job,
        batch_first: bool,
        scores: torch.Tensor,
        *parameters: torch.Tensor | None,
    ) -> torch.Tensor:
        totals, results = job.run()
        ctx.job, ctx.batch_first = job, batch_first
        ctx.save_for_backward(results, scores, *parameters)
        return totals

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        results, *inputs = ctx.saved_tensors
        # A plain copy: autograd may pass an expanded, negated or symbolically zero tensor.
        weights = results.new_empty(upstream.shape, dtype=torch.float64).copy_(upstream.detach())
        gradients: list[torch.Tensor | None] = []
        for index, (tensor, wanted) in enumerate(
            zip(inputs, ctx.needs_input_grad[2:], strict=True)
        ):
            if not wanted:
                gradients.append(None)
                continue
            if index == 0:
                gradient = _empty_gradient(tensor, tensor.dtype)
                array = describe_array(gradient, ctx.batch_first)
                ctx.job.write_score_gradient(results, weights, array)
            else:
                gradient = torch.empty_like(tensor)
                ctx.job.write_parameter_gradient(results, weights, index - 1, gradient)
            if torch.is_grad_enabled():
                gradient = FirstDerivative.apply(gradient, upstream, *inputs)
            gradients.append(gradient)
        return None, None, *gradients


def _empty_gradient(scores: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Contiguous, with the same outermost dimension as `scores`, which saves autograd a copy."""
    outer, inner, columns = scores.shape
    if scores.stride(0) < scores.stride(1):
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
