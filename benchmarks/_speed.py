"""The table of the workloads that have a bar for speed."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor

from benchmarks._accuracy import check_peer, evaluate, gradient_error
from benchmarks._measure import engine_seconds, first_call_megabytes, median_seconds, step
from benchmarks._options import Options, WrongResult
from benchmarks._problems import Problem
from benchmarks._table import Table, figure, verdict
from benchmarks._work import Work
from benchmarks._workloads import Bar, Workload

_TABLE = Table(
    {
        "Workload": 12,
        "Scores": 0,
        "ms": 6,
        "Y, ms": 0,
        "In Y": 5,
        "Against the peer": 29,
        "MB": 4,
        "Gradient error": 0,
        "Fallbacks": 0,
        "Bar": 20,
        "Target": 26,
    }
)


@dataclass(frozen=True)
class Result:
    """`seconds` holds median times by contender, and `passes` those of our kernels' two passes.

    None marks what was not measured.
    """

    workload: Workload
    kind: str
    seconds: dict[str, float]
    passes: list[float]
    megabytes: float | None
    gradient_error: float | None
    fallbacks: int | None
    work: Work
    gradient_size: int


def measure(workload: Workload, kind: str, yardstick: Problem, options: Options) -> Result:
    """Checks the result, then times it. Y is the time of torch's CTC on `yardstick`."""
    problem = workload.build(kind)
    found = evaluate(problem)
    error = gradient_error(problem, found) if options.float64 else None
    found.gradients.clear()

    calls: dict[str, Callable[[], Tensor]] = {
        "asrloss": partial(step, problem.loss, problem.scores),
        "Y": partial(step, yardstick.peers["torch"], yardstick.scores),
    }
    for name, peer in problem.peers.items():
        calls[name] = partial(step, peer, problem.scores)
    if workload.target.peer == "zeros_like":
        calls["zeros_like"] = partial(torch.zeros_like, problem.scores)
    for name, call in calls.items():
        warm_up = call()
        if name in problem.peers:
            check_peer(name, warm_up.item(), found.loss, found.size)
    del warm_up

    with engine_seconds() as passes:
        seconds = median_seconds(calls, [problem, yardstick], options.repeats)
    megabytes = first_call_megabytes(partial(workload.build, kind)) if options.memory else None
    return Result(
        workload,
        kind,
        seconds,
        [statistics.median(each) for each in passes.values()],
        megabytes,
        error,
        found.fallbacks,
        problem.work,
        problem.scores.numel(),
    )


def _verdict(bar: Bar, result: Result) -> str:
    met = bar.met(result.seconds, result.megabytes)
    return f"{'time met' if met is None else verdict(met)}: {bar}"


def _row(result: Result) -> str:
    ours, yardstick = result.seconds["asrloss"], result.seconds["Y"]
    peers = [
        f"{ours / seconds:.2f} {name}" if name == "zeros_like" else f"{seconds / ours:.1f}x {name}"
        for name, seconds in result.seconds.items()
        if name not in ("asrloss", "Y")
    ]
    return _TABLE.row(
        f"`{result.workload.name}`",
        result.kind,
        f"{1e3 * ours:.2f}",
        f"{1e3 * yardstick:.0f}",
        f"{ours / yardstick:.3f}",
        ", ".join(peers) or "-",
        figure(result.megabytes, ".0f"),
        figure(result.gradient_error, ".0e"),
        figure(result.fallbacks, "d"),
        _verdict(result.workload.first_bar, result),
        _verdict(result.workload.target, result),
    )


def report(
    chosen: Sequence[Workload], unit: Workload, options: Options, results: list[Result]
) -> Iterator[str]:
    """Adds to `results` as it goes. One wrong result does not keep the others from their rows."""
    yield _TABLE.header()
    yardstick = unit.build("random")
    wrong = []
    for workload, kind in product(chosen, options.kinds):
        try:
            results.append(measure(workload, kind, yardstick, options))
        except WrongResult as error:
            wrong.append(f"{workload.name} on {kind} scores was not timed: {error}")
        else:
            yield _row(results[-1])
    yield "\nY is the time of torch's `ctc_loss` on random `ctc-bpe`, taken in turns with each row."
    yield '"12x torch" is 12 times as fast as torch; "1.5 zeros_like" takes 1.5 times as long.'
    if quoted := [f"- `{each.name}`: {each.baseline}" for each in chosen if each.baseline]:
        yield "\nStated baselines, not run here (torch 2.13, two AVX2 cores):\n"
        yield from quoted
    if wrong:
        raise WrongResult("\n".join(wrong))
