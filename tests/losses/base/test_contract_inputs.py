"""The contract, for every criterion on every back end: input forms, reductions and statistics."""

import math
import pickle

import numpy as np
import pytest
import torch
from criteria import to_lexicon
from harness import (
    Batch,
    assert_identical,
    assert_matches,
    assert_within,
    both_dtypes,
    cases,
    expect,
    run,
)
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from asrloss import Segments, Status, Totals

pytestmark = [pytest.mark.sanitized, cases()]

LINES = [("a", [0, 1], 1.0), ("a", [0], 0.5), ("b", [1, 1], 1.0), ("unknown", [1, 0], 1.0)]
TEXTS = ["a b", "b a a", "a", "b"]


def _spoken(subject, dtype=torch.float64):
    subject = subject.with_words(LINES, 2, 0.25)
    return subject, subject.batch(dtype)._replace(targets=TEXTS)


@both_dtypes
def test_batch_first(subject, dtype):
    batch = subject.batch(dtype)
    criterion = subject.criterion(dtype, batch_first=True)
    scores = batch.scores.transpose(0, 1).contiguous()
    outcome = run(criterion, scores, *batch[1:])
    assert_matches(outcome._replace(grad=outcome.grad.transpose(0, 1)), expect(subject.case, batch))
    wanted = subject.criterion(dtype).decode(batch.scores, batch.lengths)
    assert criterion.decode(scores, batch.lengths) == wanted


@both_dtypes
def test_any_strides(subject, dtype):
    criterion, (scores, *arguments) = subject.criterion(dtype), subject.batch(dtype)
    spaced = scores.new_full((25, 9, 2 * scores.shape[2] + 1), math.nan)[1::2, 1::2, 1::2]
    views = [
        spaced.copy_(scores),
        scores.permute(2, 1, 0).contiguous().permute(2, 1, 0),
        scores.transpose(0, 1).contiguous().transpose(0, 1),
        scores[:, :1].expand_as(scores),
        scores[:1].expand_as(scores),
        scores[:, :, :1].expand_as(scores),
    ]
    for view in views:
        assert_identical(
            run(criterion, view, *arguments), run(criterion, view.contiguous(), *arguments)
        )


@pytest.mark.parametrize("batch_first", [False, True])
def test_one_utterance(subject, batch_first):
    subject, batch = _spoken(subject)
    criterion, ids = subject.criterion(batch_first=batch_first), subject.ids([1, 0, 0])[0]
    scores, tensor = batch.scores[:, 0], torch.tensor(ids)
    for target, frames, arguments in [
        (ids, 12, (ids,)),
        (ids, 12, (tensor,)),
        (ids, 9, (tensor, torch.tensor(9), torch.tensor(3))),
        (ids, 9, (tensor, (9,), (3,))),
        ("a b", 12, ("a b",)),
    ]:
        outcome = run(criterion, scores, *arguments)
        assert outcome.loss.shape == ()
        outcome = outcome._replace(loss=outcome.loss[None], grad=outcome.grad[:, None])
        assert_matches(outcome, expect(subject.case, Batch(scores[:, None], [target], [frames])))
    assert criterion.decode(scores) == subject.criterion().decode(scores[:, None])[0]


@both_dtypes
@pytest.mark.parametrize("order", [[1, 3, 0, 2], [0, 1, 2, 3]], ids=["sorted", "unsorted"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_packed_sequence(subject, dtype, order, batch_first):
    criterion = subject.criterion(dtype, batch_first=batch_first)
    batch = subject.batch(dtype).pick(order)
    packed = pack_padded_sequence(batch.scores, batch.lengths, enforce_sorted=order[0] == 1)
    upstream = [1.0, -0.5, 0.25, 0.75]
    packed.data.requires_grad_()
    loss = criterion(packed, batch.targets)
    loss.backward(loss.new_tensor(upstream))
    expected = expect(subject.case, batch, upstream)
    grad, _ = pad_packed_sequence(packed._replace(data=packed.data.grad))
    plain = run(subject.criterion(dtype), *batch, upstream=upstream)
    parameter_grad = next((p.grad for p in criterion.parameters()), None)
    assert_matches(plain._replace(loss=loss, grad=grad, parameter_grad=parameter_grad), expected)
    assert criterion.decode(packed) == subject.criterion(dtype).decode(batch.scores, batch.lengths)


def test_every_form_of_targets_and_lengths(subject):
    criterion, batch = subject.criterion(), subject.batch()
    scores, targets, lengths = batch
    sizes = [len(target) for target in targets]
    padded = torch.tensor([target + [0] * (4 - len(target)) for target in targets])
    joined = torch.tensor([token for target in targets for token in target])
    plain = run(criterion, *batch)
    for arguments in [
        (padded, torch.tensor(lengths), torch.tensor(sizes)),
        (padded.int(), torch.tensor(lengths).int(), torch.tensor(sizes).int()),
        (padded.T.contiguous().T, tuple(lengths), tuple(sizes)),
        (padded.to(scores.device), torch.tensor(lengths).to(scores.device), sizes),
        (joined, lengths, sizes),
        (joined.repeat_interleave(2)[::2], torch.tensor(lengths).repeat_interleave(2)[::2], sizes),
        (targets, np.array(lengths)),
        (tuple(tuple(target) for target in targets), lengths),
        (targets, Segments([0, 1, 2, 3], [0, 0, 0, 0], lengths)),
        (criterion.prepare(targets), lengths),
        (criterion.prepare(padded, sizes), lengths),
    ]:
        assert_identical(run(criterion, scores, *arguments), plain)
    assert_identical(run(criterion, scores, targets), run(criterion, scores, targets, [12] * 4))


def test_the_inputs_are_left_as_they_were(subject):
    scores, targets, lengths = subject.batch()
    tensors = [scores, torch.tensor([k for t in targets for k in t]), torch.tensor(lengths)]
    tensors.append(torch.tensor([len(target) for target in targets]))
    before = [tensor.clone() for tensor in tensors]
    run(subject.criterion(), *tensors)
    assert all(torch.equal(a, b) for a, b in zip(tensors, before, strict=True))


@both_dtypes
def test_strings(subject, dtype):
    subject, batch = _spoken(subject, dtype)
    assert subject.check(batch).loss.isfinite().all()


def test_ids_are_taken_as_they_are_beside_a_lexicon(subject):
    subject, _ = _spoken(subject)
    subject.check(subject.batch())


@pytest.mark.parametrize("strings", [False, True])
def test_prepared_targets_pickle_and_are_never_stale(subject, strings):
    subject, batch = _spoken(subject) if strings else (subject, subject.batch())
    # Prepared by another instance, as in a worker whose copy of the weights is old.
    prepared = pickle.loads(pickle.dumps(subject.criterion().prepare(batch.targets)))
    criterion = subject.criterion()
    for _ in range(2):
        with torch.no_grad():
            values = next((p.mul_(-0.5).cpu() for p in criterion.parameters()), None)
        outcome = run(criterion, batch.scores, prepared, batch.lengths)
        assert_matches(outcome, expect(subject.case, batch, values=values))


def test_an_unknown_word_is_an_error_unless_it_is_mapped(subject):
    subject, batch = _spoken(subject)
    texts = ["a b", "a", "zebra", "zebra"]
    with pytest.raises(ValueError, match=r"zebra.*\b2\b|\b2\b.*zebra"):
        subject.criterion()(batch.scores, texts, batch.lengths)
    lexicon = to_lexicon(subject.case.words, subject.case.tokens, oov="unknown")
    criterion = subject.criterion(lexicon=lexicon)
    expected = expect(subject.case, batch._replace(targets=["a b", "a", "unknown", "unknown"]))
    for targets in (texts, criterion.prepare(texts)):
        outcome = run(criterion, batch.scores, targets, batch.lengths)
        assert_matches(outcome, expected)
        assert outcome.stats.oov == outcome.stats.totals.oov == 2


@both_dtypes
@pytest.mark.parametrize("batch_first", [False, True])
def test_segments_in_any_order_and_overlapping(subject, dtype, batch_first):
    rows = [(2, 3, 9), (0, 8, 12), (2, 0, 5), (2, 3, 10)]  # Sequence 1 has none.
    scores, targets = subject.scores(20, 3, dtype), subject.batch().targets
    upstream = [1.0, 0.5, -0.25, 0.125]
    cut = scores.new_zeros(12, 4, scores.shape[2])
    covered = torch.zeros(20, 3, dtype=torch.bool)
    for n, (sequence, start, length) in enumerate(rows):
        cut[:length, n] = scores[start : start + length, sequence]
        covered[start : start + length, sequence] = True
    lengths = [length for _, _, length in rows]
    expected = expect(subject.case, Batch(cut, targets, lengths), upstream)
    pieces, expected.grad = expected.grad, torch.zeros(scores.shape, dtype=torch.float64)
    for n, (sequence, start, length) in enumerate(rows):
        expected.grad[start : start + length, sequence] += pieces[:length, n]

    scores[~covered] = math.nan
    if batch_first:
        scores, expected.grad = scores.transpose(0, 1).contiguous(), expected.grad.transpose(0, 1)
    criterion = subject.criterion(dtype, batch_first=batch_first)
    segments = Segments(*torch.tensor(rows).T)
    outcome = run(criterion, scores, targets, segments, upstream=upstream)
    assert_matches(outcome, expected)
    assert outcome.stats.frames.tolist() == lengths
    assert criterion.decode(scores, segments) == subject.criterion(dtype).decode(cut, lengths)


def _supervisions(*rows):
    keys = ("sequence_idx", "start_frame", "num_frames")
    return dict(zip(keys, torch.tensor(rows, dtype=torch.int32).T, strict=True))


def test_lhotse_segments_are_floored_and_clipped(subject):
    criterion, scores, targets = subject.criterion(), subject.scores(12, 2), subject.ids([0], [1])
    segments = Segments.from_lhotse(_supervisions((1, 7, 27), (0, 11, 59)), subsampling=4)
    outcome = run(criterion, scores, targets, segments)
    assert_identical(outcome, run(criterion, scores, targets, Segments([1, 0], [1, 2], [6, 10])))
    assert outcome.stats.frames.tolist() == [6, 10]
    assert outcome.stats.clipped == outcome.stats.totals.clipped == 1


def test_a_segment_too_far_past_the_end_is_named(subject):
    criterion, scores, targets = subject.criterion(), subject.scores(12, 2), subject.ids([0], [1])
    for segments in [
        Segments.from_lhotse(_supervisions((0, 0, 20), (0, 8, 60)), subsampling=4),
        Segments.from_lhotse(_supervisions((0, 0, 20), (0, 8, 44)), 4, allow_truncate=0),
        Segments([0, 0], [0, 2], [5, 11]),
    ]:
        with pytest.raises(ValueError, match=r"segment 1\b"):
            criterion(scores, targets, segments)


@pytest.mark.parametrize("reduction", ["sum", "mean", "frame"])
@pytest.mark.parametrize("strings", [False, True])
@pytest.mark.parametrize("dropped", [False, True])
def test_reductions(subject, reduction, strings, dropped):
    subject, batch = _spoken(subject) if strings else (subject, subject.batch())
    # A string is as long as its shortest pronunciation, without silence.
    sizes = [3, 4, 1, 2] if strings else [2, 4, 1, 3]
    if dropped:
        batch = batch._replace(lengths=[9, 1, 5, 10])
    weights = {
        "sum": [1.0] * 4,
        "mean": [1 / (4 * size) for size in sizes],
        "frame": [1 / (24 if dropped else 36)] * 4,
    }[reduction]
    expected = expect(subject.case, batch, weights)
    kept = expected.loss.nan_to_num(posinf=0.0)
    outcome = run(subject.criterion(reduction=reduction, zero_infinity=True), *batch)
    assert_within(outcome.loss, kept @ kept.new_tensor(weights), 1e-11)
    assert_within(outcome.grad, expected.grad, 1e-9)
    if subject.case.learned:
        assert_within(outcome.parameter_grad, expected.parameter_grad, 1e-9)
    assert_within(outcome.stats.loss, kept, 1e-11)
    assert (subject.criterion(reduction=reduction)(*batch) == math.inf) == dropped


def test_the_default_is_the_mean_and_an_empty_transcript_counts_as_one_token(subject):
    criterion = subject.case.build(zero_infinity=True).to(subject.backend.device)
    batch = Batch(subject.scores(6, 2, torch.float32), subject.ids([], [0, 1]), [6, 6])
    losses = expect(subject.case, batch).loss.nan_to_num(posinf=0.0)
    assert_within(criterion(*batch), (losses[0] + losses[1] / 2) / 2, 1e-5)


def test_stats(subject):
    batch = subject.batch()
    expected = expect(subject.case, batch)
    stats = run(subject.criterion(reduction="mean"), *batch).stats
    assert_within(stats.loss, expected.loss, 1e-11)
    assert not stats.loss.requires_grad
    assert (stats.frames.tolist(), stats.frames.dtype) == (batch.lengths, torch.int64)
    assert stats.status == [Status.OK] * 4
    assert (stats.oov, stats.clipped, stats.backend) == (0, 0, subject.backend.name)
    if subject.case.den_scale is None:
        assert stats.numerator is None
        assert stats.denominator is None
    else:
        assert_within(stats.numerator, expected.numerator, 1e-11)
        assert_within(stats.denominator, expected.denominator, 1e-11)


def test_totals_add_across_batches(subject):
    criterion = subject.criterion(reduction="frame", zero_infinity=True)
    batch = subject.batch()._replace(lengths=[9, 2, 5, 10])
    whole = run(criterion, *batch)
    totals = sum(run(criterion, *batch.pick(rows)).stats.totals for rows in ([0, 1], [2], [3]))
    assert isinstance(totals, Totals)
    assert (totals.frames, totals.utterances, totals.dropped) == (24, 4, 1)
    assert totals.per_frame == pytest.approx(whole.loss.item(), rel=1e-12)
    assert totals.loss == pytest.approx(whole.stats.totals.loss, rel=1e-12)


def test_decode_gives_nothing_without_a_path_and_refuses_nan(subject):
    criterion, (scores, _, lengths) = subject.criterion(), subject.batch()
    clean = criterion.decode(scores, lengths)
    scores[3, 0] = -math.inf
    scores[5:, 2] = math.nan
    assert criterion.decode(scores, [9, 0, 5, 10]) == [[], [], clean[2], clean[3]]
    assert criterion.decode(scores[:, :0]) == []
    with pytest.raises(ValueError, match="NaN"):
        criterion.decode(scores, [9, 0, 6, 10])
