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
    "CTC": (_problems.ctc, Shape(4, 8000, 32, (300, 300), ragged=False)),
    "Delayed CTC": (_problems.delayed_ctc, Shape(4, 2000, 32, (20, 20), ragged=False)),
    "Denominator": (
        _problems.denominator,
        Shape(32, 100, 85, states=3000, arcs=20_000, ragged=False),
    ),
}
_SIZES = ("frames", "batch", "arcs", "arcs and states")
_TABLE = Table({"Graph": 11, "Scores": 0, "Base, ms": 0, **{f"10x {size}": 0 for size in _SIZES}})


def _shapes(base: Shape) -> dict[str, Shape]:
    units = (FACTOR * base.units[0], FACTOR * base.units[1])
    more_arcs = replace(base, arcs=FACTOR * base.arcs)
    shapes = {
        "base": base,
        "frames": replace(base, frames=FACTOR * base.frames),
        "batch": replace(base, batch=FACTOR * base.batch),
        "arcs and states": replace(more_arcs, units=units, states=FACTOR * base.states),
    }
    # A transcript cannot have more arcs without more states.
    return {**shapes, "arcs": more_arcs} if base.arcs else shapes


def report(options: Options) -> Iterator[str]:
    yield _TABLE.header()
    for (name, (builder, base)), kind in product(BASES.items(), options.kinds):
        problems = {size: builder(shape, kind == "peaky") for size, shape in _shapes(base).items()}
        for problem in problems.values():
            found = evaluate(problem)  # which is the warm-up too
            if options.float64:
                gradient_error(problem, found, ends_only=True)
        calls = {size: partial(step, each.loss, each.scores) for size, each in problems.items()}
        seconds = median_seconds(calls, list(problems.values()), options.repeats)
        ratios = {size: f"{each / seconds['base']:.1f}x" for size, each in seconds.items()}
        cells = (ratios.get(size, "-") for size in _SIZES)
        yield _TABLE.row(name, kind, f"{1e3 * seconds['base']:.1f}", *cells)
