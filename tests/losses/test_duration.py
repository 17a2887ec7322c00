"""`DurationCRFLoss`: frame labels, segmentations and its three parameters."""

import itertools

import definitions
import numpy as np
import oracle
import pytest
import torch
from criteria import exact_randn
from harness import TOLERANCES, assert_within

import asrloss
from asrloss import DurationCRFLoss


def randomised(longest=2, **options):
    criterion = DurationCRFLoss(3, longest, reduction="none", **options).double()
    for seed, parameter in enumerate(criterion.parameters()):
        assert not parameter.any()
        parameter.detach().copy_(exact_randn(parameter.shape, seed))
    return criterion


def table(transitions, durations, extension):
    return torch.cat([transitions, durations.T, extension[None]]).detach().flatten().numpy()


@pytest.mark.parametrize("longest", [1, 2, 6])
def test_frame_labels_against_enumeration(backend, longest):
    criterion = randomised(longest, frame_labels=True)
    paths, weights = (
        definitions.Durations((0, 1, 2), longest, False),
        table(*criterion.parameters()),
    )
    scores, labels = exact_randn((5, 3), 7), (2, 2, 2, 2, 0)
    every = oracle.term(paths, scores.numpy(), weights)
    (path,) = (path for path in paths.paths(5) if path.columns == labels)
    own = scores[range(5), labels].sum() + weights[list(path.arcs)].sum()
    counts = every.weight_counts - np.bincount(path.arcs, minlength=len(weights))
    criterion.to(backend.device)
    for dtype, (for_loss, for_gradient) in TOLERANCES.items():
        leaf = scores.to(backend.device, dtype, copy=True).requires_grad_()
        loss = criterion(leaf, torch.tensor(labels))
        grad, *rest = torch.autograd.grad(loss, [leaf, *criterion.parameters()])
        assert_within(loss, every.total - own, for_loss)
        assert_within(grad, every.score_counts - np.eye(3)[list(labels)], for_gradient)
        assert_within(torch.tensor(table(*(each.cpu() for each in rest))), counts, for_gradient)


@pytest.mark.parametrize("frame_labels", [False, True])
def test_the_probabilities_of_all_targets_add_up_to_one(frame_labels):
    sizes = [4] if frame_labels else range(5)
    targets = [each for size in sizes for each in itertools.product(range(3), repeat=size)]
    scores = exact_randn((4, 1, 3), 0).expand(-1, len(targets), -1)
    assert_within((-randomised(frame_labels=frame_labels)(scores, targets)).exp().sum(), 1.0, 1e-12)


@pytest.mark.parametrize("frame_labels", [False, True])
def test_gradcheck_on_made_up_inputs(frame_labels):
    assert asrloss.gradcheck(randomised(frame_labels=frame_labels), max_entries=12)


@pytest.mark.parametrize("frame_labels", [False, True])
def test_decode_gives_the_best_segmentation(frame_labels):
    criterion, scores = randomised(frame_labels=frame_labels), exact_randn((5, 6, 3), 3)
    transitions, durations, extension = (each.detach() for each in criterion.parameters())

    def score(own, way):
        total, frames, before = 0, iter(own), None
        for label, length in way:
            total += transitions[0, label] if before is None else transitions[1 + label, before]
            total += durations[label, min(length, 2) - 1] + max(0, length - 2) * extension[label]
            total += sum(frame[label] for frame in itertools.islice(frames, length))
            before = label
        return total

    transitions, durations, extension = transitions.numpy(), durations.numpy(), extension.numpy()
    ways = [
        way
        for columns in itertools.product(range(3), repeat=5)
        for way in definitions.divisions(columns, range(3) if frame_labels else ())
    ]
    found, labels = criterion.decode(scores, durations=True), criterion.decode(scores)
    for own, way, read in zip(scores.transpose(0, 1).numpy(), found, labels, strict=True):
        assert way in ways
        assert score(own, way) == pytest.approx(max(score(own, each) for each in ways))
        assert read == [k for k, length in way for _ in range(length if frame_labels else 1)]


def test_padded_frame_labels_take_the_lengths_of_the_scores():
    criterion, scores = randomised(frame_labels=True), exact_randn((3, 2, 3), 0)
    padded = criterion(scores, torch.tensor([[0, 0, 1], [2, -100, -100]]), [3, 1])
    assert torch.equal(padded, criterion(scores, [[0, 0, 1], [2]], [3, 1]))
    with pytest.raises(ValueError, match="utterance 1 has 1 labels for 2 frames"):
        criterion(scores, [[0, 0, 1], [2]], [3, 2])
    with pytest.raises(ValueError, match="rows of 12 labels, but scores has 3 frames"):
        criterion(scores, torch.zeros(2, 12, dtype=torch.int64))
    assert torch.equal(padded, criterion(scores, torch.tensor([0, 0, 1, 2]), [3, 1]))


def test_a_lexicon_that_is_set_later_must_fit_the_parameters():
    criterion = DurationCRFLoss(4, 2)
    criterion.lexicon = asrloss.Lexicon.from_characters("ab")
    with pytest.raises(ValueError, match="num_labels is 4, but the lexicon has 3"):
        criterion(torch.zeros(3, 4), "a")


def test_bad_arguments():
    lexicon = asrloss.Lexicon.from_characters("ab")
    with pytest.raises(ValueError, match="max_duration"):
        DurationCRFLoss(3, 0)
    with pytest.raises(TypeError, match="num_labels"):
        DurationCRFLoss(None, 3)
    with pytest.raises(ValueError, match="num_labels is 2, but the lexicon has 3"):
        DurationCRFLoss(2, 3, lexicon=lexicon)
    with pytest.raises(TypeError, match="not text"):
        DurationCRFLoss(None, 3, frame_labels=True, lexicon=lexicon).prepare(["a"])
