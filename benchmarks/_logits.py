"""`logits`: the memory that CTC saves by taking the softmax itself."""

from collections.abc import Iterator
from functools import partial

import asrloss
from benchmarks._options import Options, Skipped
from benchmarks._process import added_megabytes, in_fresh_process
from benchmarks._table import Table
from benchmarks._workloads import workloads

_TABLE = Table({"CTC on `ctc-large`'s scores as logits": 0, "MB": 4})


def _megabytes(from_logits: bool) -> float:
    problem = workloads()["ctc-large"].build("random")
    criterion = asrloss.CTCLoss(reduction="sum", from_logits=from_logits)

    def call() -> None:
        scores = problem.scores if from_logits else problem.scores.log_softmax(2)
        criterion(scores, *problem.arguments).backward()

    return added_megabytes(call)


def report(options: Options) -> Iterator[str]:
    if not options.memory:
        raise Skipped("it measures memory alone")
    yield _TABLE.header()
    for name, from_logits in (("With `from_logits=True`", True), ("Behind `log_softmax`", False)):
        yield _TABLE.row(name, f"{in_fresh_process(partial(_megabytes, from_logits)):.0f}")
