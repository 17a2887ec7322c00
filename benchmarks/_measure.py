"""The time and the memory of a call."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import TypeVar
from unittest import mock

from torch import Tensor

from asrloss.engine._runtime import native
from benchmarks._problems import Problem
from benchmarks._process import added_megabytes, in_fresh_process

T = TypeVar("T")


def step(loss: Callable[[Tensor], Tensor], scores: Tensor) -> Tensor:
    value = loss(scores)
    value.backward()
    return value.detach()


def median_seconds(
    calls: Mapping[T, Callable[[], object]],
    problems: Sequence[Problem],
    repeats: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[T, float]:
    """Takes turns, so that a slow spell of the machine falls on every contender alike."""
    times: dict[T, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            for problem in problems:
                problem.clear_gradients()
            start = clock()
            result = call()
            times[name].append(clock() - start)
            del result  # Freed off the clock, as the gradients are.
    return {name: statistics.median(each) for name, each in times.items()}


@contextmanager
def engine_seconds() -> Iterator[dict[str, list[float]]]:
    """Collects the time of each "forward" and "backward" call into the CPU's kernels."""
    seconds: dict[str, list[float]] = {"forward": [], "backward": []}

    def clocked(method: Callable[..., None], times: list[float]) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            start = time.perf_counter()
            method(*arguments)
            times.append(time.perf_counter() - start)

        return call

    with ExitStack() as stack:
        for job, (name, times) in product([native.Job, native.Windows], seconds.items()):
            stack.enter_context(mock.patch.object(job, name, clocked(getattr(job, name), times)))
        yield seconds


def timed(call: Callable[[], T]) -> tuple[T, float, float]:
    """The result, the seconds that passed, and the CPU seconds."""
    start, start_cpu = time.perf_counter(), time.process_time()
    result = call()
    return result, time.perf_counter() - start, time.process_time() - start_cpu


def _call_megabytes(build: Callable[[], Problem]) -> float:
    problem = build()
    return added_megabytes(partial(step, problem.loss, problem.scores))


def first_call_megabytes(build: Callable[[], Problem]) -> float:
    """The rise in peak resident size over a fresh process's first call."""
    return in_fresh_process(partial(_call_megabytes, build))
