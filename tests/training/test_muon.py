"""`optimizer.type=muon`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from asrloss.training._muon import Muon, hidden_matrices, orthogonalize


def optimizer_of(matrix, bias):
    groups = [{"params": [bias]}, {"params": [matrix], "is_hidden": True}]
    return Muon(groups, lr=0.01, weight_decay=0.1, fused=True)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_the_singular_vectors_stay_and_the_values_come_near_one(shape):
    u, _, v = torch.linalg.svd(torch.randn(shape, dtype=torch.float64), full_matrices=False)
    inner = u.T @ orthogonalize(1e-6 * u * torch.logspace(0, -2, 8) @ v) @ v.T
    assert_close(inner, inner.diag().diag())
    assert 0.65 < inner.diag().min() <= inner.diag().max() < 1.25
    assert not orthogonalize(torch.zeros(shape)).any()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has it from 2.9")
def test_steps_are_those_of_torchs_muon_and_adamw():
    torch.manual_seed(0)
    start = torch.randn(8, 4, 3) / 10, torch.randn(8)
    ours = [nn.Parameter(each.clone()) for each in start]
    theirs = [nn.Parameter(start[0].flatten(1).clone()), nn.Parameter(start[1].clone())]
    optimizers = [
        optimizer_of(*ours),
        torch.optim.Muon(theirs[:1], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1:], 0.01, weight_decay=0.1),
    ]
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(ours[1], theirs[1])
    moved, expected = ours[0] - start[0], theirs[0].view(8, 4, 3) - start[0]
    assert (moved - expected).norm() < 0.03 * expected.norm()  # torch's is in bfloat16.


@pytest.mark.parametrize("overflowing", [0, 1])
def test_a_step_that_overflows_anywhere_leaves_no_trace(overflowing):
    def trained(factors):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(4))]
        optimizer, scaler = optimizer_of(*weights), torch.amp.GradScaler("cpu")
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale(sum(each.square().sum() for each in weights)).backward()
            weights[overflowing].grad *= factor
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return weights

    assert_close(trained([1, torch.inf, 1]), trained([1, 1]))


def test_the_output_layer_and_depthwise_convolutions_are_left_to_adamw():
    layers = nn.Conv2d(1, 4, 3), nn.Conv1d(4, 4, 3, groups=4), nn.Linear(4, 4), nn.Linear(4, 4)
    hidden = hidden_matrices(nn.Sequential(*layers).parameters())
    assert [*map(id, hidden)] == [id(layers[0].weight), id(layers[2].weight)]
