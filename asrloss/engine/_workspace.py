"""The budget for a call's working memory, and dry runs that tell how much a call would take."""

import contextvars
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from asrloss._arguments import limit
from asrloss.engine._runtime import kernels
from asrloss.engine._spares import free_spares


def set_workspace_budget(size: int | None) -> None:
    """Keep the working memory of every later call, in any thread, within `size` bytes.

    Past it a call checkpoints its forward pass, and then scores fewer utterances at a time. One
    that still cannot fit warns, and runs in the least that it can. None lifts the budget.

    Example:
        >>> asrloss.set_workspace_budget(2**20)
        >>> asrloss.workspace_size(asrloss.CTCLoss(), (2000, 1, 3), [[1, 2] * 100]) <= 2**20
        True
        >>> asrloss.set_workspace_budget(None)
    """
    kernels.budget = limit("size", size, 0)
    if kernels.budget:
        free_spares()


def get_workspace_budget() -> int | None:
    """The size given to `set_workspace_budget`; None if there is no budget.

    Example:
        >>> asrloss.get_workspace_budget() is None
        True
    """
    return kernels.budget or None


@dataclasses.dataclass
class Tally:
    """The memory of a dry run's jobs, in bytes. Results last, and scratch does not."""

    results: int = 0
    peak: int = 0

    def add(self, result_bytes: int, scratch_bytes: int) -> None:
        self.results += result_bytes
        self.peak = max(self.peak, self.results + scratch_bytes)


tally: contextvars.ContextVar[Tally | None] = contextvars.ContextVar("tally", default=None)


def is_dry_run() -> bool:
    return not torch.compiler.is_compiling() and tally.get() is not None


@contextmanager
def dry_run() -> Iterator[Tally]:
    """In this thread, jobs are planned and not run. Their totals are zero."""
    counted = Tally()
    token = tally.set(counted)
    try:
        yield counted
    finally:
        tally.reset(token)
