"""The contract, for every criterion: a bad argument is an error that names it."""

import re

import pytest
import torch
from harness import cases

from asrloss import BeamDecoder, Segments

pytestmark = [pytest.mark.sanitized, cases()]


def refused(call, *named):
    """The message must hold each word or number, as a whole."""
    with pytest.raises((ValueError, TypeError)) as caught:
        call()
    for each in named:
        assert re.search(rf"(?<![\w-]){each}(?!\d)", str(caught.value)), each


def test_a_label_that_is_not_a_token(subject):
    criterion, (scores, targets, lengths) = subject.criterion(), subject.batch()
    tokens = subject.case.tokens
    # The id below the first token is the blank, where there is one. 2**32 more wraps in int32.
    for label in (tokens[0] - 1, tokens[-1] + 1, -100, 2**32 + tokens[1]):
        wrong = [*targets[:3], [tokens[1], label, tokens[1]]]
        joined = torch.tensor([token for target in wrong for token in target])
        for arguments in ((wrong, lengths), (joined, lengths, [2, 4, 1, 3])):
            refused(lambda a=arguments: criterion(scores, *a), "target", 3, label)
        refused(lambda w=wrong: criterion(scores, criterion.prepare(w), lengths), 3, label)


def test_scores_of_another_width(subject):
    criterion, (scores, targets, lengths) = subject.criterion(), subject.batch()
    needed = subject.case.num_outputs
    for width in (needed - 1, needed + 1, 200):
        wrong = scores.new_zeros(12, 4, width)
        for method in (criterion, criterion.align, criterion.posteriors):
            refused(lambda f=method, x=wrong: f(x, targets, lengths), width, needed, "num_outputs")
        for method in (criterion.decode, BeamDecoder(criterion, unit="token")):
            refused(lambda f=method, x=wrong: f(x, lengths), width, needed, "num_outputs")


def test_bad_input_lengths(subject):
    criterion, (scores, targets, _) = subject.criterion(), subject.batch()
    for length in (-7, 13, 2**32 + 5):
        lengths = [9, 12, length, 10]
        refused(lambda x=lengths: criterion(scores, targets, x), "input_lengths", 2, length)
        refused(lambda x=lengths: criterion.decode(scores, x), "input_lengths", 2, length)
    for lengths in (
        [9, 12, 5],
        [9] * 5,
        [9.5] * 4,
        torch.full((4,), 0.9),
        [[9, 9], [9, 9]],
        "9999",
    ):
        refused(lambda x=lengths: criterion(scores, targets, x), "input_lengths")


def test_bad_target_lengths(subject):
    criterion, (scores, _, lengths) = subject.criterion(), subject.batch()
    padded = torch.full((4, 3), subject.case.tokens[1])
    for size in (-7, 9):
        sizes = [1, 1, size, 1]
        refused(lambda x=sizes: criterion(scores, padded, lengths, x), "target_lengths", 2, size)
    for targets, sizes in [
        (padded, None),
        (padded, [1, 1, 1]),
        (padded, [1.5] * 4),
        (padded.flatten(), [3, 3, 3, 4]),
        (padded.flatten(), [3, 3, 3, 2]),
    ]:
        refused(lambda t=targets, s=sizes: criterion(scores, t, lengths, s), "target_lengths")


def test_bad_targets(subject):
    criterion, (scores, targets, lengths) = subject.criterion(), subject.batch()
    for wrong in (targets[:3], [*targets, targets[0]], [[1.5]] * 4, [None] * 4, None, 7):
        refused(lambda x=wrong: criterion(scores, x, lengths), "target")
    for wrong in (torch.full((4, 2), 1.5), torch.ones(4, 2, 1, dtype=torch.int64)):
        refused(lambda x=wrong: criterion(scores, x, lengths, [2] * 4), "target")
    refused(lambda: criterion(scores, ["a"] * 4, lengths), "lexicon")


def test_bad_scores(subject):
    criterion, (scores, *arguments) = subject.criterion(), subject.batch()
    columns = scores.shape[2]
    refused(lambda: criterion(scores[:, :, 1:], *arguments), "scores", columns - 1)
    refused(lambda: criterion.decode(scores[:, :, 1:]), "scores", columns - 1)
    for wrong in (scores.long(), scores.cdouble(), scores[None], scores[0, 0], scores.tolist()):
        refused(lambda x=wrong: criterion(x, *arguments), "scores")


def test_bad_segments(subject):
    criterion, scores, targets = subject.criterion(), subject.scores(12, 2), subject.ids([0], [1])
    for rows, value in [
        (([0, 2], [0, 0], [5, 5]), 2),
        (([0, -3], [0, 0], [5, 5]), -3),
        (([0, 0], [0, -3], [5, 5]), -3),
        (([0, 0], [0, 0], [5, -3]), -3),
        (([0, 0], [0, 40], [5, 0]), 40),
    ]:
        refused(lambda r=rows: criterion(scores, targets, Segments(*r)), 1, value)
    refused(lambda: criterion(scores, targets, Segments([0, 1], [0], [5, 5])), "start")
    refused(lambda: criterion(scores, targets, Segments([0], [0], [5])), "target")


def test_bad_options(case):
    refused(lambda: case.build(reduction="average"), "reduction", "average")
    refused(lambda: case.build(**{case.size_argument: -2}), case.size_argument, -2)
    refused(lambda: case.build(lexicon="lexicon.txt"), "lexicon")


def test_targets_prepared_for_other_columns_are_refused(subject):
    larger = subject.but(size=5)
    prepared = larger.criterion().prepare(larger.ids([4, 3]))
    refused(lambda: subject.criterion()(subject.scores(9, 1), prepared))
