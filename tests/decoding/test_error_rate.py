import itertools

import kaldialign
import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from asrloss.decoding._error_rate import (
    Errors,
    count_errors,
    interval,
    pair_up,
    token_errors,
)
from asrloss.evaluation._transcription import error_lines

SILENCE = 0
tokens = st.integers(0, 3)
words = st.lists(
    st.lists(st.lists(tokens, min_size=1, max_size=4), min_size=1, max_size=3), max_size=4
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(words, st.lists(tokens, max_size=10))
def test_equals_the_best_of_all_pronunciations(transcript, hypothesis):
    heard = [token for token in hypothesis if token != SILENCE]
    candidates = []
    for choice in itertools.product(*transcript):
        reference = [token for word in choice for token in word if token != SILENCE]
        errors = kaldialign.edit_distance(reference, heard)["total"] if reference else len(heard)
        candidates.append((errors, len(reference)))
    found = token_errors(transcript, hypothesis, SILENCE)
    assert found.total == min(errors for errors, _ in candidates)
    assert found.length == min(length for _, length in candidates)
    # The kinds of error are those against the shortest of the closest.
    assert len(heard) - found.insertions + found.deletions == min(candidates)[1]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 3), max_size=10), st.lists(st.integers(1, 3), max_size=10))
def test_ties_are_broken_as_in_kaldialign(reference, hypothesis):
    pairs = [(said or 0, heard or 0) for said, heard in pair_up(reference, hypothesis)]
    assert pairs == kaldialign.align(reference, hypothesis, 0)


def test_costs_too_large_for_32_bits():
    transcript = [[(1, 2), (3,)]] * 40_000
    assert token_errors(transcript, [1, 2, 3]) == Errors(deletions=39_998, length=40_000)


def test_three_to_the_200_pronunciations():
    transcript = [[(1, 2), (1, 3, 2), (4,)]] * 200
    hypothesis = [1, 3, 2, 4] * 100
    assert token_errors(transcript, hypothesis) == Errors(length=200)
    assert token_errors(transcript, [*hypothesis, 9, 9]) == Errors(insertions=2, length=200)


def test_rate_pools_tokens_and_is_in_percent():
    assert (Errors(deletions=1, length=2) + Errors(length=6)).percent == 12.5


@pytest.mark.parametrize(
    ("reference", "hypothesis", "expected"),
    [
        ("a b c d e f g", "x b c e f g h", Errors(1, 1, 1, 7)),
        ("a b c d", "b c d", Errors(0, 0, 1, 4)),
        ("", "a b", Errors(0, 2, 0, 0)),
        ("a b", "", Errors(0, 0, 2, 2)),
        ("", "", Errors()),
    ],
)
def test_kinds_of_error(reference, hypothesis, expected):
    assert count_errors(reference.split(), hypothesis.split()) == expected


def test_no_word_is_taken_for_a_gap():
    assert pair_up(["*", "0", "<eps>"], ["*", "<eps>"]) == [("*", "*"), ("0", None), ("<eps>",) * 2]


def test_the_interval_of_independent_errors_is_the_binomial_one():
    low, high = interval([1] * 200 + [0] * 800, [1] * 1000)
    half = 100 * 1.96 * (0.2 * 0.8 / 1000) ** 0.5
    assert (low, high) == pytest.approx((20 - half, 20 + half), abs=0.15)


@pytest.mark.parametrize(("wrong", "words"), [(0, 1), (1, 1), (0, 20), (3, 20), (20, 20)])
def test_for_utterances_of_one_word_the_interval_is_clopper_and_pearsons(wrong, words):
    exact = scipy.stats.binomtest(wrong, words).proportion_ci(method="exact")
    errors = [1] * wrong + [0] * (words - wrong)
    assert interval(errors, [1] * words) == pytest.approx((100 * exact.low, 100 * exact.high))
    # Utterances that are wholly right or wholly wrong tell no more, however long they are.
    assert interval([7 * each for each in errors], [7] * words) == pytest.approx(
        (100 * exact.low, 100 * exact.high)
    )


@pytest.mark.parametrize(
    ("errors", "lengths"),
    [([0, 0, 0], [4, 5, 6]), ([1], [5]), ([1, 2], [5, 10]), ([9, 2], [3, 4]), ([2, 0], [0, 0])],
)
def test_the_interval_holds_the_rate_and_is_never_a_point(errors, lengths):
    low, high = interval(errors, lengths)
    assert 0 <= low <= 100 * sum(errors) / max(1, sum(lengths)) < high


ERRORS = {
    "independent": lambda rng, lengths, rate: rng.binomial(lengths, rate),
    "whole utterances": lambda rng, lengths, rate: lengths * (rng.random(len(lengths)) < rate),
    "insertions": lambda rng, lengths, rate: rng.poisson(rng.exponential(rate * lengths)),
}


@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize(("utterances", "rate"), [(5, 0.06), (30, 0.01), (130, 0.06)])
def test_the_interval_covers_the_true_rate(kind, utterances, rate):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        lengths = rng.integers(1, 14, utterances)
        low, high = interval(ERRORS[kind](rng, lengths, rate).tolist(), lengths.tolist())
        covered += low <= 100 * rate <= high
    assert covered >= 0.95 * 400


def test_the_number_of_tokens_does_not_depend_on_the_hypothesis():
    transcript = [[(1, 3, 2), (1, 2)], [(3,)]]
    found = [token_errors(transcript, heard) for heard in ([1, 3, 2, 3], [1, 2, 3], [])]
    assert found == [Errors(length=3), Errors(length=3), Errors(deletions=3, length=3)]


def test_equivalent_spellings_are_one_word():
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    assert count_errors([composed, "a"], [decomposed]) == Errors(deletions=1, length=2)
    assert list(error_lines([composed], [decomposed])) == [f"ref: {composed}", f"hyp: {decomposed}"]
