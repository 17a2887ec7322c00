"""What a criterion reports beside its loss."""

import dataclasses
from typing import Any, NamedTuple

import torch

from asrloss._ranks import of_all_ranks
from asrloss.engine._devices import upload
from asrloss.engine._frames import Frames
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


class _Call(NamedTuple):
    """What the fields of `Stats` are made from. It must not keep the scores alive."""

    lengths: list[int]
    dtype: torch.dtype
    device: torch.device
    losses: torch.Tensor
    scored: Scored
    counts: Totals

    def tensors(self) -> dict[str, torch.Tensor | None]:
        """These do not wait for the device."""
        # The type first: not every device has float64.
        terms = self.scored.totals.to(self.dtype).to(self.device)
        lengths = torch.tensor(self.lengths, dtype=torch.int64, device="cpu")
        return {
            "loss": self.losses.to(self.dtype, copy=True).to(self.device),
            "frames": upload(lengths, self.device),
            "numerator": terms[0] if len(terms) > 1 else None,
            "denominator": terms[1] if len(terms) > 1 else None,
        }

    def read(self, kept_frames: int | torch.Tensor) -> dict[str, Any]:
        status, fallbacks = self.scored.read()
        totals = dataclasses.replace(
            self.counts,
            loss=float(self.losses.sum()),
            frames=int(kept_frames),
            dropped=sum(each in NO_PATH for each in status),
            fallbacks=fallbacks,
        )
        return {"status": status, "totals": totals}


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
        losses: torch.Tensor,
        scored: Scored,
        kept_frames: int | torch.Tensor,
        counts: Totals,
    ) -> "Stats":
        """Most fields are made when they are first read, which in most steps is never."""
        stats = cls.__new__(cls)
        scored = scored._replace(totals=scored.totals.detach())
        # A copy, since the caller may change a float64 loss in place.
        call = _Call(
            frames.lengths, frames.dtype, frames.device, losses.detach().clone(), scored, counts
        )
        backend = "cpu" if frames.gpu is None else frames.gpu.name
        vars(stats).update(backend=backend, _kept_frames=kept_frames, _call=call)
        return stats

    def __getattr__(self, name: str) -> Any:
        call: _Call | None = vars(self).get("_call")
        if call is None or name not in self.__dataclass_fields__:
            raise AttributeError(f"Stats has no attribute {name!r}")
        if name in ("status", "totals"):
            vars(self).update(call.read(self._kept_frames))
        else:
            vars(self).update(call.tensors())
        return vars(self)[name]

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
