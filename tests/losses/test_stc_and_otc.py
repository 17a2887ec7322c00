"""STC's schedule and OTC's bypass; the contract suite has the rest of both."""

import math

import oracle
import pytest
import torch
from cases_structured import Otc
from criteria import exact_randn
from harness import Batch, Subject, assert_within, both_dtypes, expect

import asrloss
from asrloss import CTCLoss, OTCLoss, STCLoss

LINES = [("a", [0, 1], 1.0), ("a", [0], 0.5), ("b", [1, 1], 1.0)]


@both_dtypes
@pytest.mark.parametrize("loop", [0.5, -math.inf])
def test_the_bypass_against_enumeration_and_the_recursion(backend, dtype, loop):
    subject = Subject(Otc(size=2, loop=loop), backend).with_words(LINES, 1, 0.25)
    for targets in (["a b", "b", "", "b b a"], subject.ids([0, 0], [1, 0, 1], [], [0] * 4)):
        batch = Batch(subject.scores(5, 4, dtype), targets, [5, 1, 3, 5])
        listed = subject.check(batch, term=oracle.term)
        assert_within(listed.loss, expect(subject.case, batch).loss, 1e-5)
        assert listed.loss[[0, 2, 3]].isfinite().all()


def test_without_stars_otc_is_ctc():
    scores, targets = exact_randn((9, 2, 4), 0), [[1, 1, 3], [2]]
    plain = OTCLoss(-math.inf, -math.inf)(scores, targets)
    assert_within(plain, CTCLoss()(scores, targets), 1e-12)


def test_the_weights_of_otc_may_change_between_calls():
    criterion, scores = OTCLoss(), exact_randn((9, 4), 0)
    criterion(scores, [1, 2])
    criterion.self_loop_weight, criterion.bypass_weight = 1.0, -1.0
    assert criterion(scores, [1, 2]) == OTCLoss(1.0, -1.0)(scores, [1, 2])


def test_at_p_1_stc_is_the_chance_that_the_frames_contain_the_transcript():
    scores = torch.full((4, 3), -math.log(3), dtype=torch.float64)
    assert STCLoss(1.0)(scores, []).abs() < 1e-12
    assert_within(STCLoss(1.0)(scores, [2]), -math.log(1 - (2 / 3) ** 4), 1e-12)
    assert_within(STCLoss(0.0)(scores, [2]), -math.log(4 / 3**4), 1e-12)


def test_the_schedule_counts_training_steps_and_is_stored():
    def scheduled():
        return STCLoss(0.1, final_insertion_prob=0.9, half_life=2)

    criterion, scores = scheduled(), exact_randn((6, 4), 0)
    losses = [criterion(scores, [1]) for _ in range(3)]
    assert_within(losses[0], STCLoss(0.1)(scores, [1]), 1e-12)
    assert_within(losses[2], STCLoss(0.5)(scores, [1]), 1e-12)
    with torch.no_grad():
        criterion(scores, [1])
    assert asrloss.gradcheck(criterion, max_entries=8)
    criterion.eval()(scores, [1])
    resumed = scheduled()
    resumed.load_state_dict(criterion.state_dict())
    assert_within(resumed(scores, [1]), STCLoss(0.9 - 0.8 / 2**1.5)(scores, [1]), 1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"insertion_prob": 2.0}, "between 0 and 1"),
        ({"final_insertion_prob": 0.9, "half_life": 2}, "when the STCLoss is made"),
    ],
)
def test_probabilities_that_are_set_later_are_checked(changes, message):
    criterion = STCLoss(0.5)
    for name, value in changes.items():
        setattr(criterion, name, value)
    with pytest.raises(ValueError, match=message):
        criterion(torch.zeros(3, 3), [1])


def test_alignments_leave_the_stars_out():
    lexicon = asrloss.Lexicon({"a": [["A"]], "b": [["B"]], "c": [["C"]]})
    scores = (20 * torch.eye(4)[[1, 0, 3, 0, 2]]).log_softmax(1)
    for criterion in (STCLoss(0.5, lexicon=lexicon), OTCLoss(lexicon=lexicon)):
        spans = criterion.align(scores, "a b").word_spans
        assert [span[:3] for span in spans] == [("a", 0, 1), ("b", 4, 5)]
        assert_within(criterion.posteriors(scores, "a b"), scores.exp(), 1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: STCLoss(1.5), "insertion_prob must be between 0 and 1, not 1.5"),
        (lambda: STCLoss(0.5, half_life=3), "needs both"),
        (lambda: STCLoss(0.5, final_insertion_prob=1, half_life=0), "half_life"),
        (lambda: STCLoss(0.5)(torch.zeros(3, 1), []), "only the blank's class"),
        (lambda: OTCLoss(math.nan), "self_loop_weight"),
        (lambda: OTCLoss(0, "high"), "bypass_weight"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_otc_refuses_texts_that_were_prepared_without_their_words():
    lexicon = asrloss.Lexicon.from_characters("ab")
    with pytest.raises(ValueError, match="word boundaries"):
        OTCLoss(lexicon=lexicon)(torch.zeros(5, 1, 4), CTCLoss(lexicon=lexicon).prepare(["a b"]))
