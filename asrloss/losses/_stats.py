"""What a criterion reports beside its loss."""

import dataclasses
from typing import Any

import torch

from asrloss.engine._score import Status

NO_PATH = (Status.TOO_SHORT, Status.NOT_ALLOWED)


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
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return self
        everyone = [Totals()] * torch.distributed.get_world_size(group)
        torch.distributed.all_gather_object(everyone, self, group)
        return sum(everyone, Totals())


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Stats:
    """One call's details, in the order of the targets. Its tensors are (N,) and detached.

    Attributes:
        loss: as `reduction="none"` gives it.
        frames: after any clipping.
        status: whether each utterance was scored, and if not, why.
        numerator: the log total of the transcript; None for a criterion with no denominator.
        denominator: the log total of all sequences, before any scale; or None.
        backend: what computed the loss: "cpu".
        totals: the batch's sums.
    """

    loss: torch.Tensor
    frames: torch.Tensor
    status: list[Status]
    numerator: torch.Tensor | None
    denominator: torch.Tensor | None
    backend: str
    totals: Totals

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
