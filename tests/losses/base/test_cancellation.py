"""A normalised loss is the difference of two totals, and keeps its value however large they are."""

import math

import pytest
import torch
from cases_options import CtcOptions, MmiOptions
from criteria import CASES, Asg, AsgMatrix, Graphs, Mmi, MmiFsa, to_fsa
from harness import CPU, Batch, Subject, assert_within, both_dtypes, expect, run

import asrloss

NORMALIZED = {
    **{name: case for name, case in CASES.items() if case.den_scale == 1 and not case.penalized},
    "logits": CtcOptions(from_logits=True),
    "boosted": MmiOptions(boost=0.5),
    "xent": MmiOptions(xent=0.25),
    "xent-head": MmiOptions(xent=0.25, xent_head=True),
}
NEVER_NEGATIVE = {name: case for name, case in NORMALIZED.items() if case.never_negative}


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=list(cases))


@each(NORMALIZED)
@both_dtypes
def test_a_huge_frame_counts_as_one_of_zeros(subject, dtype):
    lowest, highest = torch.finfo(dtype).min, torch.finfo(dtype).max
    levels = [{2: lowest}, {0: lowest, 3: lowest, 4: lowest}, {1: 1e30, 4: -1e30}, {}]
    levels += [{2: highest, 3: highest}, {1: -1e15}, {0: lowest, 2: -1e20, 4: -1e9}]
    scores = subject.scores(9, 1, dtype).repeat(1, len(levels), 1)
    zeroed, rest = scores.clone(), (subject.ids([0, 1]) * len(levels), [9] * len(levels))
    for n, by_frame in enumerate(levels):
        for frame, level in by_frame.items():
            scores[frame, n], zeroed[frame, n] = level, 0
    expected = expect(subject.case, Batch(zeroed, *rest))
    outcome = run(subject.criterion(dtype), scores, *rest)
    assert outcome.stats.status == [asrloss.Status.OK] * len(levels)
    assert_within(outcome.loss, expected.loss, 1e-5 if dtype == torch.float32 else 1e-11)
    assert_within(outcome.grad, expected.grad, 1e-4, what="gradient")
    assert outcome.stats.denominator[5].item() == pytest.approx(-1e15)
    assert outcome.stats.numerator[5].item() == pytest.approx(-1e15)


@each(NORMALIZED)
def test_a_large_offset_keeps_the_differences_within_its_frame(subject):
    scores, *rest = subject.batch()
    scores = (4 * scores).round() / 4  # which the offset leaves exact
    expected = expect(subject.case, Batch(scores, *rest))
    scores[3] += 2.0**48
    scores[1] -= 2.0**40
    assert_within(run(subject.criterion(), scores, *rest).loss, expected.loss, 1e-11)


@each({"asg": Asg(), "matrix": AsgMatrix(), "logits": NORMALIZED["logits"]})
def test_a_huge_frame_hides_no_mask_that_the_transcript_must_cross(subject):
    scores = subject.scores(4, 1, torch.float32)
    scores[0], scores[2, :, :-1] = torch.finfo().min, -1e9
    loss = subject.criterion(torch.float32)(scores, subject.ids([0, 1]))
    assert loss.item() == pytest.approx(1e9)


@each({"asg": Asg(), "matrix": AsgMatrix(), "mmi": Mmi()})
@both_dtypes
def test_huge_weights_that_every_path_crosses(subject, dtype):
    values, criterion, batch = subject.case.values(), subject.criterion(dtype), subject.batch(dtype)
    values[0] = 0
    with torch.no_grad():
        next(criterion.parameters())[0] = torch.finfo().min
    assert_within(criterion(*batch), expect(subject.case, batch, values=values).loss, 1e-5)


@each({"asg": Asg(), "matrix": AsgMatrix()})
def test_a_huge_weight_hides_no_lesser_one_that_only_the_transcript_crosses(subject):
    criterion = subject.criterion()
    criterion.transitions.data[0], criterion.transitions.data[3, 1] = torch.finfo().min, -1e9
    assert criterion(subject.scores(6, 1), [[1, 2]]).item() == pytest.approx(1e9)


@each(CASES)
@pytest.mark.parametrize("level", [-1e20, 1e20, torch.finfo().min])
def test_alignment_and_search_see_past_a_huge_frame(case, level):
    subject = Subject(case, CPU)
    criterion, scores, (target,) = (
        subject.criterion(),
        subject.scores(9, 1)[:, 0],
        subject.ids([0, 1]),
    )
    found = []
    for scores[1] in (0, level):
        (best,) = asrloss.BeamDecoder(criterion, unit="token")(scores)
        found.append((criterion.align(scores, target).labels.tolist(), best.labels.tolist()))
    assert found[0] == found[1]
    assert best.score == pytest.approx(level) or getattr(case, "from_logits", False)


@each({"fsa": MmiFsa()})
@both_dtypes
def test_huge_final_weights(subject, dtype):
    graph, values, batch = subject.case.lm_graph(), subject.case.values(), subject.batch(dtype)
    finals = torch.tensor([label == -1 for _, _, label in graph.arcs])
    criterion = subject.criterion(dtype, lm=to_fsa(graph, values.masked_fill(finals, -1e30)))
    expected = expect(subject.case, batch, values=values.masked_fill(finals, 0))
    assert_within(criterion(*batch), expected.loss, 1e-5)


@each({"mmi": Mmi(den_scale=0.5), "graphs": Graphs()})
def test_a_scaled_denominator_keeps_its_share_of_the_offset(subject):
    scores, *rest = subject.batch()
    scores[2] = -1e9
    criterion = subject.criterion()
    criterion.den_scale = 0.5
    loss, stats = criterion(scores, *rest, return_stats=True)
    assert_within(loss, 0.5 * stats.denominator.cpu() - stats.numerator.cpu(), 1e-14)
    assert_within(loss, [5e8] * 4, 1e-6)


def test_logits_of_a_huge_frame_are_read_as_uniform():
    logits = torch.zeros(3, 4)
    logits[1] = torch.finfo().min
    criterion = asrloss.CTCLoss(from_logits=True)
    assert criterion.align(logits, [1]).score == pytest.approx(-3 * math.log(4))
    assert asrloss.BeamDecoder(criterion)(logits)[0].score == pytest.approx(-3 * math.log(4))


def test_segments_and_half_precision(backend):
    logits = Subject(Asg(), backend).scores(8, 2, torch.bfloat16)
    zeroed, segments = logits.clone(), asrloss.Segments([1, 0, 1], [2, 0, 0], [5, 4, 8])
    logits[3, 1], zeroed[3, 1] = torch.finfo(torch.bfloat16).min, 0
    for criterion in (asrloss.CTCLoss(from_logits=True), asrloss.ASGLoss(2).to(backend.device)):
        losses = [criterion(scores, [[1]] * 3, segments) for scores in (logits, zeroed)]
        assert_within(losses[0], losses[1].item(), 1e-6)


@each(NEVER_NEGATIVE)
@both_dtypes
def test_a_confident_model_never_rounds_below_zero(subject, dtype):
    criterion, targets = subject.criterion(dtype), subject.ids([0, 1])
    path = criterion.align(subject.scores(7, 1, dtype), targets)[0].labels
    peaks = torch.nn.functional.one_hot(path, subject.case.num_outputs).to(subject.backend.device)
    heights = torch.arange(10, 60, device=subject.backend.device)[:, None]
    scores = subject.scores(7, 50, dtype) + heights * peaks[:, None]
    loss, stats = criterion(scores, targets * 50, return_stats=True)
    assert (loss >= 0).all() and (stats.loss >= 0).all()


def test_a_loss_that_rounds_to_zero_keeps_its_gradient():
    logits = torch.tensor([[0.0, 17.0]] * 2)
    outcome = run(asrloss.CTCLoss(from_logits=True), logits, [1])
    assert outcome.loss >= 0
    logits[1] = torch.tensor([17.0, 0.0])
    exact = run(asrloss.CTCLoss(from_logits=True), logits.double(), [1])
    assert_within(run(asrloss.CTCLoss(from_logits=True), logits, [1]).grad, exact.grad, 1e-7)
    assert exact.grad.any()


def test_a_loss_that_is_truly_negative_stays_so():
    logits = torch.tensor([[0.0, 30.0]] * 3)
    criterion = asrloss.CTCLoss(reduction="sum", topology="modified", from_logits=True)
    assert criterion(logits, [1, 1]).item() == pytest.approx(-math.log(2))
