"""`growth`: the time at ten times the frames, the batch and the arcs, each alone."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from benchmarks import _problems
from benchmarks._accuracy import evaluate, gradient_error
from benchmarks._draws import Shape
from benchmarks._measure import median_seconds, step
from benchmarks._options import Options
from benchmarks._table import Table

FACTOR = 10
# Each base gives both threads whole vectors, or a larger call would only fill idle lanes.
BASES = {
    "CTC": (_problems.ctc, Shape(16, 2000, 32, (80, 80), ragged=False)),
    "Denominator": (
        _problems.denominator,
        Shape(32, 100, 85, states=3000, arcs=20_000, ragged=False),
    ),
}
_TABLE = Table(
    {"Graph": 11, "Scores": 0, "Base, ms": 0, "10x frames": 0, "10x batch": 0, "10x arcs": 0}
)


def grown(base: Shape) -> list[Shape]:
    """States grow with the arcs, as they do in a longer transcript or a richer model."""
    units = (FACTOR * base.units[0], FACTOR * base.units[1])
    return [
        replace(base, frames=FACTOR * base.frames),
        replace(base, batch=FACTOR * base.batch),
        replace(base, units=units, states=FACTOR * base.states, arcs=FACTOR * base.arcs),
    ]


def report(options: Options) -> Iterator[str]:
    yield _TABLE.header()
    for (name, (builder, base)), kind in product(BASES.items(), options.kinds):
        problems = [builder(shape, kind == "peaky") for shape in (base, *grown(base))]
        for problem in problems:
            found = evaluate(problem)  # which is the warm-up too
            if options.float64:
                gradient_error(problem, found, ends_only=True)
        calls = {k: partial(step, each.loss, each.scores) for k, each in enumerate(problems)}
        first, *others = median_seconds(calls, problems, options.repeats).values()
        ratios = (f"{seconds / first:.1f}x" for seconds in others)
        yield _TABLE.row(name, kind, f"{1e3 * first:.1f}", *ratios)
