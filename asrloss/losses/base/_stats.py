"""What a criterion reports beside its loss."""

import array
import dataclasses
from typing import Any, NamedTuple

import torch

from asrloss._distributed import of_all_ranks
from asrloss.engine._autograd import Sum
from asrloss.engine._devices import upload
from asrloss.engine._eager import eager
from asrloss.engine._frames import Frames
from asrloss.engine._jobs import as_tensor
from asrloss.engine._score import NO_PATH, Scored, Status


@dataclasses.dataclass(frozen=True)
class Totals:
    """Sums that add across batches, with `+` or `sum`, and across ranks, with `all_reduce`.

    Attributes:
        loss: the sum of the kept losses. `zero_infinity` leaves out those with no path.
        frames: the frames of the kept utterances.
        utterances: all utterances, kept or not.
        dropped: utterances with no path, which gave no gradient.
        oov: unknown words.
        clipped: segments that were clipped to the end of their sequence.
        fallbacks: utterances that had to be redone in a wider arithmetic.
    """

    loss: float = 0.0
    frames: int = 0
    utterances: int = 0
    dropped: int = 0
    oov: int = 0
    clipped: int = 0
    fallbacks: int = 0

    @property
    def per_frame(self) -> float:
        """The objective per frame, as `reduction="frame"` gives it."""
        return self.loss / max(1, self.frames)

    def __add__(self, other: "Totals") -> "Totals":
        if not isinstance(other, Totals):
            return NotImplemented
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Totals(*(mine + theirs for mine, theirs in pairs))

    def __radd__(self, other: int) -> "Totals":
        return self if other == 0 else NotImplemented

    def all_reduce(self, group: Any = None) -> "Totals":
        """The sum over the ranks of `group`; these totals outside distributed training."""
        return sum(of_all_ranks(self, group), Totals())


class _InTensors(NamedTuple):
    """A call's outcome, beside its scores. Only `read` waits for the device."""

    losses: torch.Tensor
    scored: Scored

    def tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The losses, and the totals of the terms."""
        return self.losses, self.scored.whole_totals

    def read(self) -> tuple[float, list[Status], int]:
        """The sum of the losses, the statuses and the fallbacks."""
        return float(self.losses.sum()), *self.scored.read()


class _OnHost(NamedTuple):
    """The same, for a call in which all went well."""

    how: Sum
    totals: "array.array[float]"

    def tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        shape = len(self.how.factors), len(self.how.divisors)
        losses = torch.tensor(self.how.losses(self.totals), dtype=torch.float64, device="cpu")
        return losses, as_tensor(self.totals, torch.float64, shape)

    def read(self) -> tuple[float, list[Status], int]:
        return sum(self.how.losses(self.totals), 0.0), [Status.OK] * len(self.how.divisors), 0


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Stats:
    """One call's details, in the order of the targets. Its tensors are (N,) and detached.

    They stay on the device of the scores. Reading `status`, `totals` or a count waits for it.

    Attributes:
        loss: as `reduction="none"` gives it.
        frames: after any clipping.
        status: whether each utterance was scored, and if not, why.
        numerator: the log total of the transcript; None for a criterion with no denominator.
        denominator: the log total of all sequences, before any scale; or None.
        backend: what computed the loss: "cpu" or "cuda".
        totals: the batch's sums.
    """

    loss: torch.Tensor
    frames: torch.Tensor
    status: list[Status]
    numerator: torch.Tensor | None
    denominator: torch.Tensor | None
    backend: str
    totals: Totals

    @classmethod
    def _of_call(
        cls,
        frames: Frames,
        oov: int,
        losses: torch.Tensor,
        scored: Scored,
        kept_frames: int | torch.Tensor,
    ) -> "Stats":
        # A copy, since the caller may change a float64 loss in place.
        outcome = _InTensors(
            losses.detach().clone(), scored._replace(totals=scored.totals.detach())
        )
        return cls._unread(frames, oov, outcome, kept_frames)

    @classmethod
    def _of_sum(cls, frames: Frames, oov: int, how: Sum, totals: "array.array[float]") -> "Stats":
        return cls._unread(frames, oov, _OnHost(how, totals), sum(frames.lengths))

    @classmethod
    def _unread(
        cls,
        frames: Frames,
        oov: int,
        outcome: _InTensors | _OnHost,
        kept_frames: int | torch.Tensor,
    ) -> "Stats":
        """Most fields are made when they are first read. None keeps the scores alive."""
        stats = cls.__new__(cls)
        vars(stats).update(
            backend="cpu" if frames.gpu is None else frames.gpu.name,
            _kept_frames=kept_frames,
            _outcome=outcome,
            _counts={"utterances": len(frames.rows), "oov": oov, "clipped": frames.clipped},
            _layout=(frames.lengths, frames.dtype, frames.device),
        )
        return stats

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self.__dataclass_fields__})

    @eager
    def __getattr__(self, name: str) -> Any:
        if "_outcome" not in vars(self) or name not in self.__dataclass_fields__:
            raise AttributeError(f"Stats has no attribute {name!r}")
        vars(self).update(self._read() if name in ("status", "totals") else self._tensors())
        return vars(self)[name]

    def _read(self) -> dict[str, Any]:
        loss, status, fallbacks = self._outcome.read()
        dropped = sum(each in NO_PATH for each in status)
        totals = Totals(
            loss, int(self._kept_frames), dropped=dropped, fallbacks=fallbacks, **self._counts
        )
        return {"status": status, "totals": totals}

    @torch.inference_mode(False)  # The mode of the first reader must not bind the others.
    def _tensors(self) -> dict[str, torch.Tensor | None]:
        lengths, dtype, device = self._layout
        # The type first: not every device has float64.
        losses, terms = (each.to(dtype, copy=True).to(device) for each in self._outcome.tensors())
        return {
            "loss": losses,
            "frames": upload(torch.tensor(lengths, dtype=torch.int64, device="cpu"), device),
            "numerator": terms[0] if len(terms) > 1 else None,
            "denominator": terms[1] if len(terms) > 1 else None,
        }

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def oov(self) -> int:
        """The number of unknown words."""
        return self.totals.oov

    @property
    def clipped(self) -> int:
        """The number of segments that were clipped to the end of their sequence."""
        return self.totals.clipped

    @property
    def fallbacks(self) -> int:
        """The number of utterances that had to be redone in a wider arithmetic."""
        return self.totals.fallbacks
