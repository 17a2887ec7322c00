"""The scores of the states of acyclic graphs, and their backward pass."""

from typing import Any

import torch

from asrloss.engine._autograd import FirstDerivative
from asrloss.engine._runtime import native


def state_scores(
    dag: native.Dag, scores: torch.Tensor, backward: bool, semiring: native.Semiring
) -> torch.Tensor:
    """Each state's total from the start, or with `backward` to the end: float64 on the CPU."""
    return _StateScores.apply(scores.cpu().double(), dag, backward, semiring)


class _StateScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: torch.Tensor, dag: native.Dag, backward: bool, semiring: native.Semiring
    ) -> torch.Tensor:
        found = dag.score_states(
            scores.numpy(force=True), backward, semiring, torch.get_num_threads()
        )
        ctx.dag, ctx.sweep, ctx.values = dag, (backward, semiring), found
        ctx.save_for_backward(scores)
        return torch.from_numpy(found.copy())  # the caller may write into it

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (scores,) = ctx.saved_tensors
        arrays = scores.numpy(force=True), ctx.values, upstream.numpy(force=True)
        gradient = torch.from_numpy(
            ctx.dag.differentiate(*arrays, *ctx.sweep, torch.get_num_threads())
        )
        if torch.is_grad_enabled():
            gradient = FirstDerivative.apply(gradient, upstream, scores)
        return gradient, None, None, None
