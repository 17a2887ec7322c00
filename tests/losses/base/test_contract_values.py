"""The contract, for every criterion on every back end: values, gradients and edge cases."""

import math

import pytest
import torch
from harness import (
    TOLERANCES,
    Batch,
    assert_identical,
    assert_matches,
    assert_within,
    both_dtypes,
    cases,
    expect,
    run,
)

import asrloss
from asrloss import Status

pytestmark = [pytest.mark.sanitized, cases()]


def test_num_outputs(subject):
    assert subject.criterion().num_outputs == subject.case.num_outputs


@both_dtypes
def test_value_and_gradient_are_exact(subject, dtype):
    assert subject.check(subject.batch(dtype)).loss.isfinite().all()


@both_dtypes
def test_the_gradient_is_linear_in_the_upstream_gradient(subject, dtype):
    outcome = subject.check(subject.batch(dtype), upstream=[0.5, -1.0, 0.0, 0.125])
    assert not outcome.grad[:, 2].any()


def test_a_scaled_loss_scales_the_gradient(subject):
    criterion, batch = subject.criterion(torch.float32), subject.batch(torch.float32)
    plain, scaled = run(criterion, *batch), run(criterion, *batch, upstream=[65536.0] * 4)
    torch.testing.assert_close(scaled.grad / 65536, plain.grad)
    if subject.case.learned:
        torch.testing.assert_close(scaled.parameter_grad / 65536, plain.parameter_grad)


def test_torch_gradcheck_passes_without_log_softmax(subject):
    criterion = subject.criterion()
    parameters = dict(criterion.named_parameters())
    targets = subject.ids([1, 1], [2])

    def loss(scores, *values):
        state = dict(zip(parameters, values, strict=True))
        return torch.func.functional_call(criterion, state, (scores, targets, [5, 3]))

    leaves = [x.detach().requires_grad_() for x in (subject.scores(5, 2), *parameters.values())]
    criterion._held = {}
    assert torch.autograd.gradcheck(loss, leaves)


def test_second_derivatives_raise(subject):
    scores, *arguments = subject.batch()
    scores.requires_grad_()
    loss = subject.criterion()(scores, *arguments).sum()
    with pytest.raises(RuntimeError, match="no second derivatives"):
        (grad,) = torch.autograd.grad(loss, scores, create_graph=True)
        # The sum with the loss needs grad either way, so a silently constant gradient fails here.
        (loss + grad.square().sum()).backward()


def test_only_what_requires_grad_gets_one(subject):
    batch, criterion = subject.batch(), subject.criterion()
    expected = expect(subject.case, batch)
    loss = criterion(*batch)
    assert loss.requires_grad == subject.case.learned
    if subject.case.learned:
        (grad,) = torch.autograd.grad(loss.sum(), list(criterion.parameters()))
        assert_within(grad, expected.parameter_grad, 1e-9)
    criterion.requires_grad_(False)
    batch.scores.requires_grad_()
    criterion(*batch).sum().backward()
    assert_within(batch.scores.grad, expected.grad, 1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(subject, dtype):
    criterion, (scores, *arguments) = subject.criterion(torch.float32), subject.batch(dtype)
    half, single = run(criterion, scores, *arguments), run(criterion, scores.float(), *arguments)
    assert (half.loss.dtype, half.grad.dtype) == (torch.float32, dtype)
    torch.testing.assert_close(half.loss, single.loss)
    torch.testing.assert_close(half.grad, single.grad.to(dtype))
    torch.testing.assert_close(half.parameter_grad, single.parameter_grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_nothing(subject, dtype):
    criterion, batch = subject.criterion(torch.float32), subject.batch(dtype)
    with torch.autocast(subject.backend.device, torch.bfloat16):
        inside = run(criterion, *batch)
    assert_identical(inside, run(criterion, *batch))


def _one_too_short(subject, dtype):
    return subject.batch(dtype)._replace(lengths=[9, 2, 5, 10])


@both_dtypes
def test_no_path_gives_infinity_and_a_zero_gradient(subject, dtype):
    outcome = subject.check(_one_too_short(subject, dtype))
    assert outcome.loss[1] == math.inf
    assert not outcome.grad[:, 1].any()
    assert outcome.stats.status == [Status.OK, Status.TOO_SHORT, Status.OK, Status.OK]
    assert outcome.stats.totals.dropped == 1


def test_too_short_means_one_frame_fewer_than_a_path_needs(subject):
    targets = subject.ids([1, 1, 1, 0, 2, 2]) * 15
    outcome = subject.check(Batch(subject.scores(14, 15), targets, list(range(15))))
    assert set(outcome.stats.status) == {Status.OK, Status.TOO_SHORT}
    assert [s == Status.OK for s in outcome.stats.status] == outcome.loss.isfinite().tolist()


@both_dtypes
def test_a_frame_of_minus_infinity_leaves_no_path(subject, dtype):
    batch = subject.batch(dtype)
    batch.scores[3, 0] = -math.inf
    outcome = subject.check(batch)
    assert outcome.loss[0] == math.inf
    assert not outcome.grad[:, 0].any()
    assert outcome.stats.status == [Status.NOT_ALLOWED, Status.OK, Status.OK, Status.OK]


def test_zero_infinity_zeroes_only_the_loss_without_a_path(subject):
    batch = _one_too_short(subject, torch.float64)
    expected = expect(subject.case, batch)
    expected.loss[1] = 0
    outcome = run(subject.criterion(zero_infinity=True), *batch)
    assert_matches(outcome, expected)
    assert outcome.stats.status[1] == Status.TOO_SHORT


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "frame"])
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_a_batch_with_nothing_kept_still_has_gradients(subject, reduction, zero_infinity):
    criterion = subject.criterion(reduction=reduction, zero_infinity=zero_infinity)
    outcome = run(criterion, subject.scores(2, 2), subject.ids([0, 1, 2], [2, 1, 0]), [2, 0])
    assert (outcome.loss == (0 if zero_infinity else math.inf)).all()
    assert not outcome.grad.any()
    assert not (subject.case.learned and outcome.parameter_grad.any())


@both_dtypes
def test_minus_infinity_is_a_legal_score(subject, dtype):
    batch = subject.batch(dtype)
    masked = torch.rand(batch.scores.shape, generator=torch.Generator().manual_seed(1)) < 0.15
    batch.scores[masked] = -math.inf
    outcome = subject.check(batch)
    assert outcome.loss.isfinite().any()
    assert not outcome.grad[masked].any()


def _a_named_column(subject, batch, n):
    """One that the numerator of utterance n reads at its third frame."""
    return int(expect(subject.case, batch).grad[2, n].argmin())


@both_dtypes
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_spoils_its_own_utterance_and_the_parameters(subject, dtype, poison):
    batch = subject.batch(dtype)
    expected, column = expect(subject.case, batch), _a_named_column(subject, batch, 0)
    for_loss, for_gradient = TOLERANCES[dtype]
    # At either end no path may pass through the column, and it must be noticed all the same.
    for frame in (0, 2, 8):
        scores = batch.scores.clone()
        scores[frame, 0, column] = poison
        outcome = run(subject.criterion(dtype, zero_infinity=True), scores, *batch[1:])
        assert outcome.stats.status == [Status.NAN, Status.OK, Status.OK, Status.OK]
        assert outcome.loss[0].isnan()
        assert outcome.grad[:9, 0].isnan().any()
        assert not outcome.grad[9:, 0].any()
        assert not subject.case.learned or outcome.parameter_grad.isnan().any()
        assert_within(outcome.loss[1:], expected.loss[1:], for_loss, expected.numerator[1:])
        assert_within(outcome.grad[:, 1:], expected.grad[:, 1:], for_gradient)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "frame"])
def test_nan_outranks_no_path(subject, reduction):
    batch = _one_too_short(subject, torch.float32).pick([1])
    batch.scores[1] = math.nan
    outcome = run(subject.criterion(torch.float32, reduction=reduction, zero_infinity=True), *batch)
    assert outcome.stats.status == [Status.NAN]
    assert outcome.loss.isnan().all()
    assert outcome.grad.isnan().any()
    assert not subject.case.learned or outcome.parameter_grad.isnan().any()


@both_dtypes
def test_nan_counts_only_in_a_column_that_a_graph_names(subject, dtype):
    batch = subject.batch(dtype).pick([2])
    # A column of the last token, which this transcript lacks and any denominator has.
    column = subject.case.num_outputs - 1 - getattr(subject.case, "garbage", 0)
    criterion = subject.criterion(dtype)
    clean = run(criterion, *batch)
    batch.scores[1, 0, column] = math.nan
    outcome = run(criterion, *batch)
    if subject.case.den_scale is None and not subject.case.reads_every_column:
        assert_identical(outcome, clean)
    else:
        assert outcome.stats.status == [Status.NAN]
        assert outcome.loss.isnan().all()
        assert outcome.grad.isnan().any()


def test_nan_leaves_nothing_behind_for_the_next_call(subject):
    criterion, batch = subject.criterion(torch.float32), subject.batch(torch.float32)
    before = run(criterion, *batch)
    spoiled = run(criterion, torch.full_like(batch.scores, math.nan), batch.targets)
    assert spoiled.loss.isnan().all()
    assert_identical(run(criterion, *batch), before)


@both_dtypes
@pytest.mark.parametrize("filler", [math.nan, math.inf, -math.inf, 1e30])
def test_padding_is_never_read(subject, dtype, filler):
    criterion, batch = subject.criterion(dtype), subject.batch(dtype)
    padding = torch.arange(12)[:, None] >= torch.tensor(batch.lengths)
    scores = batch.scores.clone()
    scores[padding] = filler
    targets = torch.tensor([target + [-100] * (6 - len(target)) for target in batch.targets])
    outcome = run(criterion, scores, targets, batch.lengths, [len(t) for t in batch.targets])
    assert_identical(outcome, run(criterion, *batch))
    assert not outcome.grad[padding].any()


@both_dtypes
def test_empty_transcripts_and_zero_frames(subject, dtype):
    targets = subject.ids([], [], [1], [], [0, 2])
    outcome = subject.check(Batch(subject.scores(6, 5, dtype), targets, [6, 0, 0, 1, 6]))
    assert outcome.stats.status[2] == Status.TOO_SHORT
    # With no blank or garbage, nothing can fill the frames of an empty transcript.
    assert outcome.stats.status[0] == (
        Status.OK if outcome.loss[0].isfinite() else Status.NOT_ALLOWED
    )


@both_dtypes
def test_scores_without_frames(subject, dtype):
    subject.check(Batch(subject.scores(0, 2, dtype), subject.ids([], [1]), [0, 0]))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "frame"])
def test_an_empty_batch(subject, reduction):
    outcome = run(subject.criterion(reduction=reduction), subject.scores(5, 0), [], [])
    assert outcome.loss.tolist() == ([] if reduction == "none" else 0)
    assert outcome.grad.shape == (5, 0, subject.case.num_outputs)
    assert not (subject.case.learned and outcome.parameter_grad.any())
    assert outcome.stats.totals == asrloss.Totals()


@both_dtypes
def test_answers_come_in_the_callers_order(subject, dtype):
    for order in ([2, 0, 3, 1], [1, 3, 0, 2], [3, 3, 2, 3, 0]):
        subject.check(subject.batch(dtype).pick(order))


@both_dtypes
@pytest.mark.parametrize("size", [7, 17])
def test_sizes_on_both_sides_of_a_vector(subject, dtype, size):
    """More tokens, more utterances and longer transcripts than a vector has lanes."""
    subject = subject.but(size=size, **({"order": 2} if hasattr(subject.case, "order") else {}))
    sizes = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 5, 6, 12, 23, 24][: size + 1]
    lengths = [2 * n + 1 + 5 * n % 7 for n in sizes]
    outcome = subject.check(subject.random_batch(lengths, sizes, dtype))
    assert outcome.loss.isfinite().all()
