"""The two short cuts of a call against the general path, which the contract checks."""

import itertools
import math
from unittest import mock

import pytest
import torch
from harness import CPU, Subject, cases, randn

import asrloss
from asrloss.losses import _ctc
from asrloss.losses.base import _criterion

REDUCTIONS = ["none", "sum", "mean", "frame"]
ROWS = [[1, 2, 2], [], [3]]
PADDED = torch.tensor([[1, 2, 2, -100], [0, 0, 0, 0], [3, 99, 0, 0]])
LENGTHS = [7, 4, 5]


def outcome(call, scores, *arguments, parameters=()):
    leaf = scores.detach().requires_grad_()
    loss = call(leaf, *arguments)
    upstream = torch.linspace(-2, 3, loss.numel(), dtype=loss.dtype).reshape(loss.shape)
    return loss, *torch.autograd.grad(loss, [leaf, *parameters], upstream)


def general(call, *arguments, parameters=()):
    with (
        mock.patch.object(_ctc, "plain_ctc", return_value=None),
        mock.patch.object(_criterion, "Sum"),
        mock.patch.object(_criterion, "score_sum", lambda *a: _criterion.score(*a[:2])),
    ):
        return outcome(call, *arguments, parameters=parameters)


def only_plain(call, *arguments):
    with mock.patch.object(_criterion, "Frames", None):
        return outcome(call, *arguments)


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)


@cases()
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_summing_in_one_step_changes_no_bit(case, reduction):
    subject = Subject(case, CPU)
    found = []
    for way in (outcome, general):
        criterion = subject.criterion(torch.float32, reduction=reduction)
        batch = subject.batch(torch.float32)
        found.append(way(criterion, *batch, parameters=[*criterion.parameters()]))
    assert_same(*found)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    "arguments",
    [
        (ROWS,),
        (ROWS, tuple(LENGTHS), [2, 0, 1]),
        (PADDED, torch.tensor(LENGTHS), torch.tensor([3, 0, 1])),
        (torch.tensor([1, 2, 2, 3], dtype=torch.int32), LENGTHS, (3, 0, 1)),
    ],
    ids=["lists", "cut-lists", "padded", "concatenated"],
)
def test_plain_ctc_gives_the_same_bits(reduction, arguments):
    wide = randn(7, 3, 10)
    for scores, (blank, knows_width) in itertools.product(
        (wide, wide[:, :, ::2], wide.transpose(0, 1).contiguous().transpose(0, 1)),
        ((0, False), (4, False), (0, True)),
    ):
        num_tokens = scores.shape[2] - 1 if knows_width else None
        for batch_first in (False, True):
            options = {"num_tokens": num_tokens, "batch_first": batch_first}
            call = (
                asrloss.CTCLoss(blank, reduction, **options),
                scores.transpose(0, batch_first + 0),
            )
            assert_same(only_plain(*call, *arguments), general(*call, *arguments))

    def function(*given):
        return asrloss.ctc_loss(*given, reduction=reduction)

    assert_same(only_plain(function, wide, *arguments), general(function, wide, *arguments))


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, -1e9, torch.finfo().min])
def test_plain_ctc_on_bad_scores(zero_infinity, value):
    scores, criterion = randn(7, 3, 4), asrloss.CTCLoss(0, "frame", zero_infinity)
    scores[:, 0, 2] = value
    assert_same(outcome(criterion, scores, ROWS), general(criterion, scores, ROWS))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([[1], [4], [1]],), "label 4 is out of range"),
        (([[1], [2**70], [1]],), "not a token id"),
        (([[1], [0], [1]],), "is the blank"),
        (([[1], [1.5], [1]],), "not a token id"),
        (([[1], 1, [1]],), "must be a list of ids"),
        (([[1], [1]],), "2 utterances"),
        ((ROWS, [7, 8, 7]), "has length 8"),
        ((ROWS, [7, -1, 7]), "must not be negative"),
        ((ROWS, [7, True, 7]), "must hold integers"),
        ((ROWS, torch.tensor([7.0, 7, 7])), "must hold integers"),
        ((ROWS, None, [3, 1, 1]), "has only 0 labels"),
        ((torch.tensor([1, 2, 3]), None, [1, 1, 0]), "add up to 2"),
        ((torch.ones(3, 2, dtype=torch.bool), None, [1, 1, 1]), "must hold integers"),
        ((torch.ones(3, 2, dtype=torch.bool), None, [0, 0, 0]), "must hold integers"),
        ((torch.ones(3, 2, dtype=torch.int64),), "target_lengths is needed"),
        ((torch.ones(3, 0), None, [0, 0, 1]), "has only 0 labels"),
    ],
)
def test_plain_ctc_lets_no_bad_argument_through(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        asrloss.ctc_loss(randn(7, 3, 4), *arguments)


def test_plain_ctc_keeps_to_the_criterion_s_tokens():
    with pytest.raises(ValueError, match="label 3 is out of range"):
        asrloss.CTCLoss(num_tokens=2)(randn(7, 3, 3), ROWS)
    with pytest.raises(ValueError, match="needs 4"):
        asrloss.CTCLoss(num_tokens=3)(randn(7, 3, 5), ROWS)
    with pytest.raises(ValueError, match="needs 5"):
        asrloss.CTCLoss(num_tokens=4)(randn(7, 3, 4), ROWS)
    with pytest.raises(ValueError, match="reduction must be"):
        asrloss.ctc_loss(randn(7, 3, 4), ROWS, reduction="all")


@pytest.mark.parametrize("topology", ["standard", "modified"], ids=["plain", "summed"])
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_unusual_upstream_gradients(topology, reduction):
    scores = randn(7, 3, 4).requires_grad_()
    loss = asrloss.CTCLoss(0, reduction, topology=topology)(scores, ROWS)

    def gradient(upstream, **options):
        return torch.autograd.grad(loss, scores, upstream, retain_graph=True, **options)[0]

    ones = torch.ones_like(loss)
    assert torch.equal(gradient(torch._neg_view(ones)), -gradient(ones))
    assert not gradient(torch._efficientzerotensor(loss.shape)).any()
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient(ones, create_graph=True).sum().backward()


def test_stats_that_are_first_read_in_inference_mode():
    stats = asrloss.ASGLoss(4, num_replabels=0)(randn(7, 2, 4), [[1], [2, 3]], return_stats=True)[1]
    assert {"loss", "numerator", "status"} <= set(dir(stats))
    with torch.inference_mode():
        assert stats.frames.tolist() == [7, 7]
    weights = torch.ones(2, requires_grad=True)
    (weights * stats.loss).sum().backward()
    torch.testing.assert_close(weights.grad, stats.denominator - stats.numerator)
