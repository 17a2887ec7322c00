"""The workloads that are held to a size in memory alone."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

import asrloss
from benchmarks import _problems
from benchmarks._accuracy import Evaluation, evaluate, gradient_error
from benchmarks._draws import Shape
from benchmarks._measure import first_call_megabytes, median_seconds, step
from benchmarks._options import Options, WrongResult
from benchmarks._problems import Problem
from benchmarks._table import Table, figure, verdict

# The builder, the shape and the most megabytes. Full lengths are the worst case.
WORKLOADS = {
    "den-large": (
        _problems.denominator,
        Shape(32, 500, 2501, states=30_000, arcs=200_000, ragged=False),
        512,
    ),
    "mmi-pieces": (_problems.mmi_pieces, Shape(8, 300, 5001, (40, 70), ragged=False), 1000),
}
BUDGET_SHARE = 0.9  # of the workspace that a call takes without a budget
_MOST_REPEATS = 3
_TABLE = Table(
    {
        "Workload": 12,
        "Scores": 0,
        "Budget": 0,
        "`workspace_size`": 0,
        "Gradient": 0,
        "Measured": 0,
        "ms": 5,
        "Gradient error": 0,
        "Target": 15,
    }
)


def _row(name: str, kind: str, problem: Problem, error: float | None, options: Options) -> str:
    builder, shape, limit = WORKLOADS[name]
    call = partial(step, problem.loss, problem.scores)
    seconds = median_seconds({name: call}, [problem], min(options.repeats, _MOST_REPEATS))
    build = partial(builder, shape, kind == "peaky")
    megabytes = first_call_megabytes(build) if options.memory else None
    sizes = (asrloss.get_workspace_budget(), problem.workspace_size(), problem.scores.nbytes)
    return _TABLE.row(
        f"`{name}`",
        kind,
        *("-" if size is None else f"{size / 1e6:.0f}" for size in sizes),
        figure(megabytes, ".0f"),
        f"{1e3 * seconds[name]:.0f}",
        figure(error, ".0e"),
        "-" if megabytes is None else f"{verdict(megabytes <= limit)}: {limit} MB",
    )


def _check_same(found: Evaluation, expected: Evaluation) -> None:
    if found.loss != expected.loss or not all(
        map(torch.equal, found.gradients.values(), expected.gradients.values())
    ):
        raise WrongResult("a budget changes the loss or the gradient")


def report(names: Sequence[str], options: Options) -> Iterator[str]:
    """Unless a budget is set, each workload gets a last row under one."""
    yield _TABLE.header()
    for name in names:
        builder, shape, _ = WORKLOADS[name]
        for kind in options.kinds:
            problem = builder(shape, kind == "peaky")
            found = evaluate(problem)
            error = gradient_error(problem, found, ends_only=True) if options.float64 else None
            yield _row(name, kind, problem, error, options)
        if asrloss.get_workspace_budget() is None:
            asrloss.set_workspace_budget(int(BUDGET_SHARE * problem.workspace_size()))
            try:
                _check_same(evaluate(problem), found)
                yield _row(name, kind, problem, error, options)
            finally:
                asrloss.set_workspace_budget(None)
