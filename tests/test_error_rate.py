import itertools

import kaldialign
from hypothesis import given, settings
from hypothesis import strategies as st

from asrloss.training._error_rate import TokenErrors, token_errors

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
    assert token_errors(transcript, hypothesis, SILENCE) == TokenErrors(*min(candidates))


def test_three_to_the_200_pronunciations():
    transcript = [[(1, 2), (1, 3, 2), (4,)]] * 200
    hypothesis = [1, 3, 2, 4] * 100
    assert token_errors(transcript, hypothesis) == TokenErrors(0, 400)
    assert token_errors(transcript, [*hypothesis, 9, 9]) == TokenErrors(2, 400)


def test_rate_pools_tokens_and_is_in_percent():
    assert (TokenErrors(1, 2) + TokenErrors(0, 6)).percent == 12.5
