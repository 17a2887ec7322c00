"""The workloads that are held to a size in memory alone."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

from benchmarks import _problems
from benchmarks._accuracy import evaluate, gradient_error
from benchmarks._draws import Shape
from benchmarks._measure import first_call_megabytes, median_seconds, step
from benchmarks._options import Options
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
_MOST_REPEATS = 3
_TABLE = Table({"Workload": 12, "Scores": 0, "ms": 5, "MB": 4, "Gradient error": 0, "Target": 15})


def report(names: Sequence[str], options: Options) -> Iterator[str]:
    yield _TABLE.header()
    for name, kind in product(names, options.kinds):
        builder, shape, limit = WORKLOADS[name]
        build = partial(builder, shape, kind == "peaky")
        problem = build()
        found = evaluate(problem)
        error = gradient_error(problem, found, ends_only=True) if options.float64 else None
        call = partial(step, problem.loss, problem.scores)
        seconds = median_seconds({name: call}, [problem], min(options.repeats, _MOST_REPEATS))
        megabytes = first_call_megabytes(build) if options.memory else None
        yield _TABLE.row(
            f"`{name}`",
            kind,
            f"{1e3 * seconds[name]:.0f}",
            figure(megabytes, ".0f"),
            figure(error, ".0e"),
            "-" if megabytes is None else f"{verdict(megabytes <= limit)}: {limit} MB",
        )
