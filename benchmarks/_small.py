"""`ctc-small`: a call so small that the work around the kernel decides its time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

import asrloss
from benchmarks import _problems
from benchmarks._accuracy import check_peer, evaluate, gradient_error
from benchmarks._draws import Shape
from benchmarks._measure import median_seconds, step
from benchmarks._options import Options
from benchmarks._problems import Problem
from benchmarks._table import Table, figures, verdict

SHAPE = Shape(1, 50, 30, (10, 10), ragged=False)
CALLS_IN_A_REPEAT = 200
TARGET = 2
_TIMES = {"µs": 8, "torch, µs": 0, "Empty, µs": 0}
_TABLE = Table({"Call": 10, "Reduction": 0, **_TIMES, "Speed": 12, "Target": 16})


class _Empty(torch.autograd.Function):
    """What a loss pays that joins autograd from Python and computes nothing."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> Tensor:
        ctx.save_for_backward(scores)
        return scores.new_empty(size=())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return torch.empty_like(ctx.saved_tensors[0])


def _seconds(problem: Problem, call: str, reduction: str, repeats: int) -> dict[str, float]:
    def bind(module: type[nn.Module], function: Callable[..., Tensor]) -> Callable[[], Tensor]:
        if call == "CTCLoss":
            return partial(step, replace(problem, module=module(reduction=reduction)).loss, scores)
        return partial(step, lambda x: function(x, *problem.arguments, reduction=reduction), scores)

    scores = problem.scores
    calls: dict[str, Callable[[], Tensor]] = {
        "asrloss": bind(asrloss.CTCLoss, asrloss.ctc_loss),
        "torch": bind(nn.CTCLoss, nn.functional.ctc_loss),
        "empty": partial(step, _Empty.apply, scores),
    }
    ours = calls["asrloss"]().item()
    check_peer("torch", calls["torch"]().item(), ours, max(1.0, ours))
    return median_seconds(calls, [problem], repeats * CALLS_IN_A_REPEAT)


def report(options: Options) -> Iterator[str]:
    problems = [_problems.ctc(SHAPE, kind == "peaky") for kind in options.kinds]
    if options.float64:
        for problem in problems:
            gradient_error(problem, evaluate(problem))
    yield _TABLE.header()
    for call, reduction in product(("CTCLoss", "ctc_loss"), ("mean", "sum")):
        times = [_seconds(problem, call, reduction, options.repeats) for problem in problems]
        speeds = [each["torch"] / each["asrloss"] for each in times]
        yield _TABLE.row(
            f"`{call}`",
            reduction,
            *(figures((1e6 * each[name] for each in times), ".0f") for name in times[0]),
            ", ".join(f"{speed:.2f}x" for speed in speeds),
            f"{verdict(min(speeds) >= TARGET)}: {TARGET}x torch",
        )
