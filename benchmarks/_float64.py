"""`float64`: the float64 kernels, in a step on float64 scores and in `decode`."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from benchmarks._accuracy import evaluate, gradient_error
from benchmarks._measure import median_seconds, step
from benchmarks._options import Options
from benchmarks._table import Table
from benchmarks._workloads import workloads

NAMES = "ctc-char", "ctc-bpe", "asg", "mmi-bigram"
_TABLE = Table(
    {"Workload": 12, "Scores": 0, "float32, ms": 0, "float64, ms": 0, "Ratio": 0, "`decode`, ms": 0}
)


def report(options: Options) -> Iterator[str]:
    yield _TABLE.header()
    for name, kind in product(NAMES, options.kinds):
        single = workloads()[name].build(kind)
        gradient_error(single, evaluate(single))  # which is the warm-up too
        criterion: Any = single.module
        scores = single.scores.detach().double().requires_grad_()
        double = replace(single, module=copy.deepcopy(criterion).double(), scores=scores)
        calls = {
            "float32": partial(step, single.loss, single.scores),
            "float64": partial(step, double.loss, double.scores),
            "decode": partial(criterion.decode, single.scores, single.arguments[1]),
        }
        seconds = median_seconds(calls, [single, double], options.repeats)
        float32, float64, decode = (f"{1e3 * each:.1f}" for each in seconds.values())
        ratio = f"{seconds['float64'] / seconds['float32']:.1f}x"
        yield _TABLE.row(f"`{name}`", kind, float32, float64, ratio, decode)
