"""What a batch gave, in a form that adds up over batches and ranks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from asrloss._distributed import of_all_ranks


@dataclass(frozen=True)
class Result:
    """Joining results gives what one batch of all their utterances would have given.

    Attributes:
        size: what the losses are means over, such as frames.
        losses: by name. Joining weighs each by its size.
        outputs: by name, a value for each utterance. Joining concatenates them in order.
        summaries: by name, a count or a list. Joining adds them; one that is absent is zero.
    """

    size: int = 0
    losses: dict[str, float] = field(default_factory=dict)
    outputs: dict[str, list[Any]] = field(default_factory=dict)
    summaries: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        lengths = {name: len(values) for name, values in self.outputs.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"outputs must have one length, not {lengths}")

    @classmethod
    def join(cls, results: Iterable[Result]) -> Result:
        size = 0
        sums: dict[str, float] = {}
        outputs: dict[str, list[Any]] = {}
        summaries: dict[str, Any] = {}
        for result in results:
            for kind, mine, theirs in (
                ("losses", sums, result.losses),
                ("outputs", outputs, result.outputs),
            ):
                if mine and theirs and mine.keys() != theirs.keys():
                    raise ValueError(f"cannot join the {kind} {sorted(mine)} and {sorted(theirs)}")
            size += result.size
            for name, loss in result.losses.items():
                # A mean over nothing may be NaN, and has no weight.
                sums[name] = sums.get(name, 0.0) + (loss * result.size if result.size else 0.0)
            for name, values in result.outputs.items():
                outputs.setdefault(name, []).extend(values)
            for name, value in result.summaries.items():
                summaries.setdefault(name, type(value)())
                summaries[name] += value
        losses = {name: total / max(1, size) for name, total in sums.items()}
        return cls(size, losses, outputs, summaries)

    def __add__(self, other: Result) -> Result:
        return Result.join([self, other])

    def gather(self) -> Result:
        """The join of every rank's result, in order of rank. Every rank must call it."""
        everyone = of_all_ranks(self)
        return Result.join(everyone) if len(everyone) > 1 else self

    def with_outputs(self, **outputs: list[Any]) -> Result:
        return replace(self, outputs={**self.outputs, **outputs})

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each utterance's outputs."""
        for values in zip(*self.outputs.values(), strict=True):
            yield dict(zip(self.outputs, values, strict=True))
