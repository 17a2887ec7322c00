"""Muon (Jordan et al., 2024), at the scale of AdamW's steps (Liu et al., 2025).

A matrix moves along its momentum with all singular values brought near 1, so that rare directions
learn as fast as common ones. torch's own takes no convolutions and no loss scaling, and multiplies
in bfloat16, which most CPUs must emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

MOMENTUM = 0.95
STEP_SIZE = 0.2  # The root mean square of a typical step of AdamW's, at a rate of 1.
_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 5


def orthogonalize(matrix: torch.Tensor) -> torch.Tensor:
    """The same singular vectors, with values near 1, by Newton-Schulz iterations."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    a, b, c = _QUINTIC
    matrix = matrix / matrix.norm().clamp_min(1e-20)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


def hidden_matrices(weights: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """Not the last, which is the output layer's, nor a depthwise convolution's."""
    matrices = [each for each in weights if each.ndim > 1][:-1]
    return [each for each in matrices if each.ndim != 3 or each.shape[1] > 1]


class Muon(torch.optim.AdamW):
    """AdamW, but for the groups with `is_hidden`. As one optimiser, they skip overflows as one."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("is_hidden")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            for weight in group["params"] if group.get("is_hidden") else ():
                if weight.grad is not None:
                    self._move(weight, weight.grad, group["lr"], group["weight_decay"])

    def _move(self, weight: torch.Tensor, gradient: torch.Tensor, lr: Any, decay: float) -> None:
        state = self.state[weight]
        if not state:  # AdamW loads no state that lacks a step.
            state.update(step=weight.new_zeros(()), momentum=torch.zeros_like(weight))
        momentum = state["momentum"]
        # GradScaler sets this. Reading it would wait for a GPU.
        if (overflows := getattr(self, "found_inf", None)) is not None:
            gradient, lr = gradient.where(overflows == 0, momentum), lr * (overflows == 0)
        momentum.lerp_(gradient, 1 - MOMENTUM)
        direction = orthogonalize(gradient.lerp(momentum, MOMENTUM).flatten(1))
        direction *= lr * STEP_SIZE * max(direction.shape) ** 0.5
        weight.mul_(1 - lr * decay).sub_(direction.reshape(weight.shape))
