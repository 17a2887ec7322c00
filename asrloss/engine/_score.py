"""The one call by which scores reach the kernels. It scores graphs, masks and reduces."""

import enum
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from asrloss.engine import _autograd as rows
from asrloss.engine._autograd import as_array, empty_gradient, record_job, report_of
from asrloss.engine._devices import CPU, to_float64, upload
from asrloss.engine._frames import Frames
from asrloss.engine._gpu import GpuJob
from asrloss.engine._runtime import kernels, native
from asrloss.engine._workspace import tally

LOG, TROPICAL = native.Semiring.log, native.Semiring.tropical


class Status(str, enum.Enum):
    """What became of an utterance, in `Stats.status` and `Alignment.status`.

    `TOO_SHORT` means fewer frames than any path needs. `NOT_ALLOWED` means enough frames, but the
    graph or scores of -inf leave no path. `NAN` means NaN or +inf in what the graph reads.

    Example:
        >>> _, stats = asrloss.CTCLoss()(torch.zeros(2, 2, 3), [[1], [1, 1]], return_stats=True)
        >>> stats.status == [asrloss.Status.OK, asrloss.Status.TOO_SHORT]
        True
    """

    OK = "ok"
    TOO_SHORT = "too short"
    NOT_ALLOWED = "not allowed"
    NAN = "nan"

    def __str__(self) -> str:
        return self.value


STATUSES = tuple(Status)  # in the engine's order


class Graphs(NamedTuple):
    """A graph for each utterance, or one for all, as the kernels read them.

    Attributes:
        parameters: the flat tensor of log weights that their arcs point into.
        frames: the scores that they read, if those are derived from the model's.
        levels: constants, shaped as those scores but with one class, that the engine takes off
            each frame exactly. The later graphs of a loss must read scores that already lack them.
        holds_numerator: whether these graphs have all the weight of the first in their loss, so
            that the difference of the two totals cannot be negative.
    """

    batch: native.GraphBatch
    parameters: torch.Tensor | None = None
    frames: Frames | None = None
    levels: torch.Tensor | None = None
    holds_numerator: bool = False


Signed = Sequence[tuple[float, Graphs]]


class Reduction(NamedTuple):
    """What a call returns: a criterion's reduction, or each of the graphs' "totals"."""

    name: str
    target_lengths: Sequence[int] = ()
    zero_infinity: bool = False
    dtype: torch.dtype = torch.float64


class Partial(NamedTuple):
    """A part of each loss that came from other calls. All are float64, and end in (utterances,)."""

    losses: torch.Tensor
    codes: torch.Tensor  # two rows: the place in STATUSES, and 1 after a fallback
    totals: torch.Tensor  # a row for each of the graphs, detached


class Scored(NamedTuple):
    """What a call gave. Its tensors are on the device of the scores."""

    value: torch.Tensor
    results: torch.Tensor
    shape: tuple[int, int]  # the number of signed graphs, and of utterances
    partial: Partial | None

    def report(self) -> torch.Tensor:
        """A copy of the job's report, with whole totals, and those of other calls after them."""
        report = report_of(self.results, *self.shape)
        report = (
            report.clone() if self.partial is None else torch.cat([report, self.partial.totals])
        )
        report[rows.TOTALS :] += report[rows.OFFSET]
        return report

    def as_partial(self, losses: torch.Tensor) -> Partial:
        report = self.report()
        return Partial(losses, report[rows.STATUS : rows.FELL_BACK + 1], report[rows.TOTALS :])

    def statuses(self) -> list[Status]:
        """This waits for the device."""
        return [
            STATUSES[int(k)] for k in report_of(self.results, *self.shape)[rows.STATUS].tolist()
        ]


_TOTALS = Reduction("totals")


def totals(
    frames: Frames, graphs: Sequence[Graphs], semiring: native.Semiring = LOG
) -> torch.Tensor:
    """The (graphs, utterances) float64 log totals of graphs that all read `frames`."""
    return score(frames, [(1.0, each) for each in graphs], semiring=semiring).value


def score(
    frames: Frames,
    signed: Signed,
    reduction: Reduction = _TOTALS,
    extra: torch.Tensor | Partial | None = None,
    semiring: native.Semiring = LOG,
) -> Scored:
    """Reduces each utterance's sum of signs times log totals, plus its `extra`.

    The value is differentiable in the scores, the parameters and `extra`. An utterance with no
    path in any of the graphs, or an `extra` of +inf, gets no gradient. Nothing here waits for the
    device.
    """
    partial, extra = (extra, None) if isinstance(extra, Partial) else (None, extra)
    is_nonnegative, other_signs = False, 0.0
    if len(signed) == 2:
        (first_sign, _), (sign, second) = signed
        is_nonnegative = second.holds_numerator and sign == -first_sign == 1
        if second.frames is not None:  # A job has one array of scores.
            apart = score(second.frames, [(1.0, second._replace(frames=None))])
            partial = apart.as_partial(sign * apart.value[0])
            signed, other_signs = signed[:1], sign
    lengths: Sequence[int] = ()  # what the reduction counts, if the graphs read other frames
    if signed and signed[0][1].frames is not None:
        lengths, frames = frames.lengths, signed[0][1].frames
    both = codes = None
    if partial is not None or extra is not None:
        zeros = frames.scores.new_zeros(len(frames.rows), dtype=torch.float64)
        parts = zeros if partial is None else partial.losses, zeros if extra is None else extra
        both, codes = torch.stack(parts), None if partial is None else partial.codes.contiguous()
        check_readable("the extra term", both)

    name, target_lengths, zero_infinity, dtype = reduction
    how = name, target_lengths, lengths, zero_infinity, is_nonnegative, dtype is torch.float64
    job = _Job(frames, signed, how, semiring, other_signs)
    size = len(signed), len(frames.rows)
    shape = size if name == "totals" else size[1:] if name == "none" else ()
    value = job.run(shape, dtype, both, codes)
    if job.wants_gradient or (both is not None and both.requires_grad):
        done = job.native, value, job.results, frames.batch_first, job.places
        scores = frames.scores if signed else None
        value = record_job(done, scores, both, *job.learned)
    return Scored(value, job.results, size, partial)


@torch.no_grad()
def posteriors(frames: Frames, graphs: Graphs) -> torch.Tensor:
    """The gradient of the sum of the totals, in `frames.dtype`, outside autograd."""
    job = _Job(frames, [(1.0, graphs)], wants_gradient=True)
    one = job.run((), torch.float64).fill_(1)
    gradient = empty_gradient(frames.scores, frames.dtype)
    array = as_array(gradient, frames.batch_first)
    job.native.backward(job.results.data_ptr(), one.data_ptr(), array, [])
    return gradient


@torch.no_grad()
def best_tokens(frames: Frames, graphs: Graphs) -> list[list[int]]:
    """The tokens along each utterance's best path; none where there is no path."""
    job = _Job(frames, [(1.0, graphs)], semiring=TROPICAL, wants_tokens=True)
    value = job.run((), torch.float64)
    refuse_nan(Scored(value, job.results, (1, len(frames.rows)), None).statuses())
    return job.native.tokens(job.results)


def refuse_nan(statuses: list[Status]) -> None:
    if Status.NAN in statuses:
        raise ValueError(
            f"utterance {statuses.index(Status.NAN)} has NaN or +inf in its scores or in the "
            "criterion's parameters, so it has no best path"
        )


class _Job:
    """Plans a call for the CPU or a GPU, and keeps alive what it reads.

    Attributes:
        learned: the distinct parameters that need a gradient, as the kernels read them.
        places: for each of the graphs, the place of its parameters among those, or None.
    """

    def __init__(
        self,
        frames: Frames,
        signed: Signed,
        how: Any = ("sum", (), (), False, False, True),
        semiring: native.Semiring = LOG,
        other_signs: float = 0.0,
        wants_gradient: bool = False,
        wants_tokens: bool = False,
    ) -> None:
        self._frames, scores, recording = frames, frames.scores, torch.is_grad_enabled()
        check_readable("scores", scores)
        self.learned: list[torch.Tensor] = []
        self.places: list[int | None] = []
        self._placed: dict[int, tuple[torch.Tensor, int | None]] = {}
        terms = []
        for sign, graphs in signed:
            address, count, place = 0, 0, None
            if graphs.parameters is not None:
                weights, place = self._place(graphs.parameters, recording)
                address, count = weights.data_ptr(), weights.numel()
            terms.append((graphs.batch, sign, address, count, place is not None))
            self.places.append(place)
        self.wants_gradient = wants_gradient or bool(
            self.learned or (recording and terms and scores.requires_grad)
        )
        levels = signed[0][1].levels if signed else None
        request = native.Request(
            as_array(scores, frames.batch_first),
            frames.rows,
            terms,
            how,
            other_signs,
            None if levels is None else as_array(levels, frames.batch_first),
            semiring,
            kernels.method,
            self.wants_gradient,
            wants_tokens,
            kernels.budget,
        )
        self.native: Any
        if frames.gpu is None:
            self.native = native.Job(request, kernels.instruction_set, torch.get_num_threads())
        else:
            self.native = GpuJob(frames.gpu, request, [term[0] for term in terms], semiring)

    def _place(self, given: torch.Tensor, recording: bool) -> tuple[torch.Tensor, int | None]:
        """Graphs that share parameters share one gradient, which cancels before it is rounded."""
        if id(given) not in self._placed:
            device = self._frames.scores.device
            weights = upload(to_float64(given), device).resolve_neg().contiguous()
            check_readable("the parameters", weights)
            learns = recording and weights.requires_grad
            self._placed[id(given)] = weights, len(self.learned) if learns else None
            self.learned += [weights] * learns
        return self._placed[id(given)]

    def run(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        extra: torch.Tensor | None = None,
        codes: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Gives the value, and leaves `results`. In a dry run both are zero."""
        scores, gpu, counting = self._frames.scores, self._frames.gpu, tally.get()
        value = scores.new_empty(shape, dtype=dtype)
        result_bytes, scratch_bytes = self.native.sizes()
        lasting = result_bytes if gpu is None else result_bytes + self.native.table_bytes
        if counting is not None:
            counting.add(lasting, scratch_bytes)
            self.native = _DryJob(len(self._frames.rows))
            size = 8 * (rows.TOTALS + len(self.places)) * len(self._frames.rows)
            self.results = scores.new_zeros(size, dtype=torch.uint8)
            return value.zero_()
        if kernels.budget and lasting + scratch_bytes > kernels.budget:
            warnings.warn(
                f"a call cannot fit the workspace budget of {kernels.budget} bytes, and runs in "
                "the least that it can, which asrloss.workspace_size tells",
                stacklevel=1,  # one place, so that it is shown once
            )
        self.results = results = (
            torch.empty(result_bytes, dtype=torch.uint8, device=CPU)
            if gpu is None
            else gpu.empty(result_bytes)
        )
        self.native.forward(
            results.data_ptr(),
            0 if extra is None else extra.data_ptr(),
            0 if codes is None else codes.data_ptr(),
            value.data_ptr(),
        )
        return value


class _DryJob(NamedTuple):
    """Stands in for a job that is only being sized. Its gradients mean nothing."""

    utterances: int

    def backward(self, *arguments: Any) -> None:
        pass

    def tokens(self, results: torch.Tensor) -> list[list[int]]:
        return [[] for _ in range(self.utterances)]


def check_readable(name: str, tensor: torch.Tensor) -> None:
    """The engine reads memory behind torch's back, which some of torch's modes would not notice."""
    if not tensor.data_ptr() and tensor.numel():
        raise TypeError(
            f"{name} must be an ordinary tensor, but this {type(tensor).__name__} has no memory "
            "of its own; gather a sharded tensor first"
        )
    if torch._C._is_tracing():
        raise RuntimeError("torch.jit.trace cannot record asrloss; call it outside the trace")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise RuntimeError(f"asrloss has no forward-mode derivative, but {name} has a tangent")
