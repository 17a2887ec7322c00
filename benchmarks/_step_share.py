"""`step-share`: the part of a training step of the AN4 recipe that the loss takes."""

from collections.abc import Iterator

from benchmarks import _an4
from benchmarks._options import Options
from benchmarks._table import Table, verdict

SHARE = 0.05
_TABLE = Table(
    {
        "Criterion": 0,
        "Model": 7,
        "Step, ms": 0,
        "`prepare`, ms": 0,
        "Call and backward, ms": 0,
        "Share": 0,
        "Target": 10,
    }
)


def report(options: Options) -> Iterator[str]:
    epochs = list(_an4.epochs(options.an4_runs))
    yield _TABLE.header()
    for criterion, model, epoch in epochs:
        times = (epoch.seconds, epoch.prepare_seconds, epoch.loss_seconds)
        share = (epoch.prepare_seconds + epoch.loss_seconds) / epoch.seconds
        yield _TABLE.row(
            criterion,
            model,
            *(f"{1e3 * seconds / epoch.timed_steps:.2f}" for seconds in times),
            f"{share:.1%}",
            f"{verdict(share < SHARE)}: {SHARE:.0%}",
        )
