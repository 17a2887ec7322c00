"""The time that each workload's operations and bytes would take at rates measured here."""

import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import torch

from benchmarks._speed import Result
from benchmarks._table import Table, figures

MATRIX_SIZE = 1024
_TRIES = 9
_TABLE = Table(
    {
        "Workload": 12,
        "Million operations": 0,
        "Operations, ms": 0,
        "MB": 5,
        "Bytes, ms": 0,
        "Measured, ms": 14,
        "Gap": 12,
        "Kernels, ms": 0,
        "Gradient, ms": 0,
        "Rest, ms": 0,
        "Target, ms": 0,
    }
)


class Floor(NamedTuple):
    """In seconds. The two can overlap, so the floor is the larger."""

    arithmetic: float
    memory: float


def _least_seconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=_TRIES))


@cache
def _operations_per_second() -> float:
    matrix, product = torch.ones(2, MATRIX_SIZE, MATRIX_SIZE)
    return MATRIX_SIZE**3 / _least_seconds(partial(torch.mm, matrix, matrix, out=product))


@cache
def _seconds_per_score(size: int) -> tuple[float, float]:
    """To read and to write, in a tensor of that size whose pages are mapped already."""
    tensor = torch.ones(size)
    return _least_seconds(tensor.sum) / size, _least_seconds(tensor.zero_) / size


def floor(result: Result) -> Floor:
    read, write = _seconds_per_score(result.gradient_size)
    return Floor(
        result.work.operations / _operations_per_second(),
        result.work.scores_read * read + result.gradient_size * write,
    )


def report(results: Sequence[Result]) -> Iterator[str]:
    yield _TABLE.header()
    for name, group in groupby(results, lambda result: result.workload.name):
        first, *_ = kinds = list(group)
        least, seconds = floor(first), [each.seconds["asrloss"] for each in kinds]
        target = first.workload.target
        allowed = target.ratio * first.seconds[target.peer]
        parts = *first.passes, seconds[0] - sum(first.passes), allowed
        yield _TABLE.row(
            f"`{name}`",
            f"{first.work.operations / 1e6:.1f}",
            f"{1e3 * least.arithmetic:.2f}",
            f"{4 * (first.work.scores_read + first.gradient_size) / 1e6:.1f}",
            f"{1e3 * least.memory:.2f}",
            figures((1e3 * each for each in seconds), ".2f"),
            ", ".join(f"{each / max(least):.1f}x" for each in seconds),
            *(f"{1e3 * each:.2f}" for each in parts),
        )
    yield f"\n`torch.mm` did {_operations_per_second() / 1e9:.0f} billion multiply-adds a second."
