"""`CTCLoss` and `ctc_loss` can stand in for torch's."""

import inspect
import math
from functools import cache

import pytest
import torch
from harness import TOLERANCES, assert_within, both_dtypes

import asrloss


def _loss_and_grad(function, logits, *arguments, **options):
    """At the logits, the only place where torch's gradient is the true one."""
    logits = logits.detach().requires_grad_()
    loss = function(logits.log_softmax(-1), *arguments, **options)
    return loss.detach(), torch.autograd.grad(loss.sum(), logits)[0]


def _inputs(frames, columns, sizes, blank=0):
    generator = torch.Generator().manual_seed(frames)
    logits = torch.randn(frames, len(sizes), columns, generator=generator).double()
    targets = torch.randint(columns - 1, (len(sizes), max(sizes)), generator=generator)
    lengths = [frames - n for n in range(len(sizes))]
    return logits, targets + (targets >= blank), lengths, list(sizes)


@cache
def _from_torch(*shape, **options):
    return _loss_and_grad(torch.nn.functional.ctc_loss, *_inputs(*shape), **options)


@pytest.mark.parametrize("blank", [0, 2, 5])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_module_and_function_equal_torch(backend, blank, reduction):
    logits, *arguments = _inputs(30, 6, [8, 0, 1, 12], blank)
    wanted = _loss_and_grad(torch.nn.CTCLoss(blank, reduction), logits, *arguments)
    logits = logits.to(backend.device)
    for found in (
        _loss_and_grad(asrloss.CTCLoss(blank, reduction), logits, *arguments),
        _loss_and_grad(asrloss.ctc_loss, logits, *arguments, blank, reduction),
    ):
        torch.testing.assert_close(found, wanted, rtol=1e-11, atol=1e-11, check_device=False)


@both_dtypes
@pytest.mark.parametrize(
    ("frames", "columns", "sizes"),
    [
        (150, 3, range(67)),  # Every remainder of a vector's width, and many repeats.
        (90, 700, [40, 3, 65]),
        (700, 33, [255, 256, 257]),
        (1400, 40, [1100]),
    ],
)
def test_every_target_length_equals_torch(backend, dtype, frames, columns, sizes):
    logits, *arguments = _inputs(frames, columns, sizes)
    options = {"reduction": "none", "zero_infinity": True}
    wanted = _from_torch(frames, columns, tuple(sizes), **options)
    found = _loss_and_grad(
        asrloss.ctc_loss, logits.to(backend.device, dtype), *arguments, **options
    )
    for ours, theirs, tolerance in zip(found, wanted, TOLERANCES[dtype], strict=True):
        assert_within(ours, theirs, tolerance)


def test_zero_infinity_and_one_utterance_equal_torch(backend):
    logits, targets, lengths, sizes = _inputs(6, 5, [3, 6, 2])
    for arguments in [
        (logits, targets, lengths, sizes, 0, "mean", True),
        (logits[:, 0], targets[0, :3], torch.tensor(5), torch.tensor(3), 0, "none"),
    ]:
        torch.testing.assert_close(
            _loss_and_grad(asrloss.ctc_loss, arguments[0].to(backend.device), *arguments[1:]),
            _loss_and_grad(torch.nn.functional.ctc_loss, *arguments),
            check_device=False,
        )


def test_the_function_has_torchs_signature():
    ours, theirs = (
        list(inspect.signature(function).parameters.values())
        for function in (asrloss.ctc_loss, torch.nn.functional.ctc_loss)
    )
    assert [p.name for p in ours[:7]] == [p.name for p in theirs]
    assert [p.default for p in ours[4:7]] == [p.default for p in theirs[4:]]


@both_dtypes
def test_the_true_gradient_on_uniform_scores(backend, dtype):
    scores = torch.full((3, 3), math.log(1 / 3), dtype=dtype, device=backend.device)
    loss = asrloss.CTCLoss(reduction="sum")(scores.requires_grad_(), [1])
    loss.backward()
    assert loss.item() == pytest.approx(math.log(4.5))
    assert scores.grad[:, 1].tolist() == pytest.approx([-1 / 2, -2 / 3, -1 / 2])
    assert scores.grad[:, 2].tolist() == [0, 0, 0]


def test_an_empty_transcript_costs_the_blank_scores(backend):
    scores = _inputs(7, 4, [1])[0].to(backend.device)
    assert asrloss.CTCLoss()(scores, [[]]).item() == pytest.approx(-scores[:, 0, 0].sum().item())


def test_without_num_tokens_the_columns_bound_the_labels(backend):
    criterion, scores = asrloss.CTCLoss(), torch.zeros(5, 2, 4, device=backend.device)
    assert criterion.num_outputs is None
    for targets in ([[1], [4]], criterion.prepare([[1], [4]])):
        with pytest.raises(ValueError, match="4"):
            criterion(scores, targets)
    with pytest.raises(ValueError, match="blank"):
        asrloss.CTCLoss(blank=4)(scores, [[1], [2]])
