"""The scoring primitive."""

from __future__ import annotations

import array
import enum
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.autograd import forward_ad

from asrloss.engine._autograd import Finished, Sum, SummedTotals, TermTotals, empty_gradient
from asrloss.engine._devices import upload
from asrloss.engine._eager import refuse_transforms
from asrloss.engine._frames import Frames
from asrloss.engine._gpu import GpuJob
from asrloss.engine._jobs import CpuJob, DryJob, Job, as_tensor, describe_array
from asrloss.engine._runtime import kernels, native
from asrloss.engine._workspace import tally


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

    totals: torch.Tensor  # (terms, utterances), float64; each less its utterance's offset
    codes: torch.Tensor  # (2, utterances), int8: the status, and 1 after a fallback
    all_well: bool = False  # whether the codes are known to be all zero
    # (utterances,), or None for zeros: what the terms share, and would drown their differences in.
    offsets: torch.Tensor | None = None

    @property
    def whole_totals(self) -> torch.Tensor:
        return self.totals if self.offsets is None else self.totals + self.offsets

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
        return self._replace(codes=codes, all_well=False)

    def merge(self, other: Scored) -> Scored:
        """These totals, with the worse of two calls' verdicts on each utterance."""
        codes = self.codes.maximum(other.codes)
        return self._replace(codes=codes, all_well=self.all_well and other.all_well)

    def read(self) -> tuple[list[Status], int]:
        """Each utterance's status, and the number that fell back."""
        statuses, fell_back = self.codes.tolist()
        return [_STATUSES[code] for code in statuses], sum(fell_back)


def widen(parameter: torch.Tensor) -> torch.Tensor:
    """In float64; on the CPU if its own device might lack that type."""
    return (parameter if parameter.device.type in _WITH_FLOAT64 else parameter.cpu()).double()


def score(
    frames: Frames,
    terms: Sequence[Term],
    tropical: bool = False,
    levels: torch.Tensor | None = None,
) -> Scored:
    """Each term's log total for each utterance, differentiable in the scores and parameters.

    An utterance with no path in one term gets a zero gradient from all of them. `levels` are
    finite constants, shaped as the scores but for one column. They are taken off the frames
    exactly, and their sums are the offsets. One term has no other offsets.
    """
    job, inputs = _plan(frames, terms, tropical, levels)
    return _scored(Finished(job, *job.run(), frames.batch_first), inputs)


class Summed(NamedTuple):
    """A loss for which all went well, and the flat (terms, utterances) totals that it came from."""

    loss: torch.Tensor
    totals: array.array[float]


def score_sum(frames: Frames, terms: Sequence[Term], loss: Sum) -> Summed | Scored:
    """`loss` of the totals if the host knows that all went well, and otherwise as `score`."""
    job, inputs = _plan(frames, terms, tropical=False)
    if not isinstance(job, CpuJob):
        return _scored(Finished(job, *job.run(), frames.batch_first), inputs)
    values, results = job.run_on_host()
    if not job.all_well or job.offsets is not None:
        totals = as_tensor(values, torch.float64, (len(terms), len(frames.rows)))
        return _scored(Finished(job, totals, results, frames.batch_first), inputs)
    if not _records(inputs):
        return Summed(loss.of(values), values)
    finished = Finished(job, values, results, frames.batch_first)
    return Summed(SummedTotals.apply((finished, loss), *inputs), values)


def _plan(
    frames: Frames, terms: Sequence[Term], tropical: bool, levels: torch.Tensor | None = None
) -> tuple[Job, list[torch.Tensor | None]]:
    """The job, and the scores and parameters, which must outlive its run."""
    parameters = _place(frames, terms)
    recording = torch.is_grad_enabled()
    counted = [recording and each is not None and each.requires_grad for each in parameters]
    inputs = [frames.scores, *parameters]
    job = _make_job(frames, terms, parameters, counted, tropical, _records(inputs), levels=levels)
    return job, inputs


def _scored(finished: Finished, inputs: Sequence[torch.Tensor | None]) -> Scored:
    totals = TermTotals.apply(finished, *inputs) if _records(inputs) else finished.totals
    return Scored(totals, finished.job.codes, finished.job.all_well, finished.job.offsets)


def _records(inputs: Sequence[torch.Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


@torch.no_grad()
def posteriors(
    frames: Frames, term: Term, tropical: bool = False, levels: torch.Tensor | None = None
) -> torch.Tensor:
    """The gradient of the sum of the totals, in `frames.dtype`, outside autograd."""
    parameters = _place(frames, [term])
    job = _make_job(
        frames, [term], parameters, [False], tropical, wants_gradient=True, levels=levels
    )
    totals, results = job.run()
    gradient = empty_gradient(frames.scores, frames.dtype)
    ones = torch.ones_like(totals)
    job.write_score_gradient(results, ones.data_ptr(), describe_array(gradient, frames.batch_first))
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
    check_readable("scores", frames.scores)
    placed: list[torch.Tensor | None] = []
    for _, weights in terms:
        if weights is not None:
            weights = upload(widen(weights), frames.scores.device).resolve_neg().contiguous()
            check_readable("the parameters", weights)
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
    levels: torch.Tensor | None = None,
) -> Job:
    rows = [
        (graphs, 0, 0, False)
        if weights is None
        else (graphs, weights.data_ptr(), weights.numel(), wants_counts)
        for (graphs, _), weights, wants_counts in zip(terms, parameters, counted, strict=True)
    ]
    scores = describe_array(frames.scores, frames.batch_first)
    request = native.Request(
        scores,
        frames.rows,
        rows,
        kernels.method,
        tropical,
        wants_gradient,
        wants_tokens,
        kernels.budget,
        None if levels is None else describe_array(levels, frames.batch_first),
    )
    shape = len(terms), len(frames.rows)
    job: Job
    if frames.gpu is None:
        job = CpuJob(native.Job(request, kernels.instruction_set, torch.get_num_threads()), shape)
    else:
        job = GpuJob(frames.gpu, request, shape, [term.graphs for term in terms], tropical)
    if (counting := tally.get()) is not None:
        counting.add(*job.sizes())
        return DryJob(job, shape, frames.scores.device)
    if kernels.budget and sum(job.sizes()) > kernels.budget:
        warnings.warn(
            f"a call cannot fit the workspace budget of {kernels.budget} bytes, and runs in the "
            "least that it can, which asrloss.workspace_size tells",
            stacklevel=1,  # one place, so that it is shown once
        )
    return job


def check_readable(name: str, tensor: torch.Tensor) -> None:
    """The engine reads memory behind torch's back, which some of torch's modes would not notice."""
    refuse_transforms()
    if tensor.numel() and not tensor.data_ptr():
        raise TypeError(
            f"{name} must be an ordinary tensor, but this {type(tensor).__name__} has no memory "
            "of its own; gather a sharded tensor first"
        )
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record asrloss; call it outside the trace")
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise RuntimeError(f"asrloss has no forward-mode derivative, but {name} has a tangent")
