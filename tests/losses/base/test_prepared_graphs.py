"""`prepare` builds the numerators. A call uses them only if it would have built the same."""

import pickle
import random
import zlib
from unittest import mock

import numpy as np
import pytest
import torch
from criteria import CASES
from harness import CPU, Subject, assert_identical, cases, randn, run

from asrloss import (
    ASGLoss,
    CTCLoss,
    DurationCRFLoss,
    LearnedBigram,
    Lexicon,
    LFMMILoss,
    NGram,
    OTCLoss,
    PreparedTargets,
    STCLoss,
    WordPieceLoss,
    fsa,
)
from asrloss.engine._frames import Frames
from asrloss.engine._runtime import native
from asrloss.engine._search import best_paths

pytestmark = pytest.mark.sanitized

TARGETS = [[1, 2, 2], [2, 1]]
FROM_ZERO = Lexicon({"w": [["x"]]}, tokens={"x": 0, "y": 1, "z": 2})


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def outcome(criterion, targets):
    return run(criterion, randn(12, 2, criterion.num_outputs), targets)


def with_weights(criterion):
    with torch.no_grad():
        for each in criterion.parameters():
            each.copy_(randn(*each.shape))
    return criterion


def restored(state):
    targets = PreparedTargets.__new__(PreparedTargets)
    targets.__setstate__(state)
    return targets


@cases(lambda case: case not in (CASES["graphs"], CASES["minimum-risk"]))
def test_another_instance_builds_nothing_for_targets_that_came_as_a_pickle(case):
    subject = Subject(case, CPU)
    (scores, targets, lengths), criterion = subject.batch(), subject.criterion()
    wanted = run(criterion, scores, targets, lengths)
    prepared = pickled(pickled(criterion).prepare(targets))
    builders = [(native.Topology, "compile_tokens"), (native.Topology, "compile_lattices")]
    builders += [(native.Pieces, "numerators"), (native, "otc_graphs")]
    builders += [(native.Durations, "numerators"), (native, "stc_graphs")]
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in builders:
            patch.setattr(owner, name, mock.Mock(side_effect=AssertionError("it built graphs")))
        assert_identical(run(criterion, scores, prepared, lengths), wanted)
        with pytest.raises(AssertionError, match="it built graphs"):
            criterion(scores, targets, lengths)


def ngram(order):
    return NGram.estimate([[1, 2, 3], [3, 2, 2, 1]], order)


def loop():
    return fsa.Fsa.from_str("0 0 1 -1\n0 0 2 -2\n0 0 3 -3\n0 1 -1 0\n1")


def pieces(names=("a", "b", "ab", "c"), **options):
    return WordPieceLoss(names, **options)


# A criterion, and an attribute that shapes its numerators.
CHANGES = [
    (lambda: CTCLoss(num_tokens=3), "blank", 3),
    (lambda: CTCLoss(num_tokens=3), "topology", "selfless"),
    (lambda: CTCLoss(num_tokens=3), "delay_penalty", 0.1),
    (lambda: CTCLoss(num_tokens=3, topology="chain"), "lexicon", FROM_ZERO),
    (lambda: LFMMILoss(loop()), "topology", "minimal"),
    (lambda: LFMMILoss(loop()), "biphones", True),
    (lambda: LFMMILoss(loop()), "lm", LearnedBigram(3)),
    (lambda: LFMMILoss(ngram(2)), "lm", ngram(3)),
    (lambda: DurationCRFLoss(3, 2), "frame_labels", True),
    (lambda: STCLoss(0.5, num_tokens=3), "num_tokens", 4),
    (lambda: STCLoss(0.5, num_tokens=3), "blank", 3),
    (lambda: OTCLoss(num_tokens=3), "num_tokens", 4),
    (lambda: OTCLoss(num_tokens=3), "bypass_weight", -1.0),
    (lambda: OTCLoss(num_tokens=3), "self_loop_weight", -1.0),
    (pieces, "allow_repeats", True),
    (lambda: pieces(allow_repeats=True), "blank", "forced"),
]


@pytest.mark.parametrize(("make", "name", "value"), CHANGES, ids=[each[1] for each in CHANGES])
def test_an_attribute_that_is_set_after_prepare_or_before(make, name, value):
    targets = [[1] * 6 + [2] * 6, [2] * 12] if name == "frame_labels" else TARGETS
    criterion, unchanged = with_weights(make()), with_weights(make())
    early = criterion.prepare(targets)
    setattr(criterion, name, value)
    assert_identical(outcome(criterion, early), outcome(criterion, targets))
    assert_identical(outcome(unchanged, criterion.prepare(early)), outcome(unchanged, targets))
    assert_identical(outcome(unchanged, early), outcome(unchanged, targets))


def large_bigram(seed):
    """So large that it backs off, and its weights are constants of the numerators."""
    text = random.Random(seed).choices(range(1, 201), k=300)
    return LFMMILoss(NGram.estimate([[*range(1, 201)], text, *TARGETS * (seed + 1)], 2))


@pytest.mark.parametrize(
    "make",
    [
        lambda k: ASGLoss(3 + k),
        lambda k: ASGLoss(4 - k, num_replabels=1 + k),
        lambda k: ASGLoss(4 - k, num_replabels=1, garbage=bool(k)),
        lambda k: CTCLoss(num_tokens=3) if k else ASGLoss(3),
        lambda k: LFMMILoss(num_tokens=3 + k),
        lambda k: LFMMILoss(ngram(1 + k)),
        lambda k: DurationCRFLoss(3, 2 + k),
        lambda k: pieces(ngram=1 + k),
        lambda k: pieces(("a", "b", "ab", "ba" if k else "bb")),
        large_bigram,
    ],
)
def test_targets_that_a_criterion_of_other_structure_prepared(make):
    first, second = with_weights(make(0)), with_weights(make(1))
    for one, other in ((first, second), (second, first)):
        assert_identical(outcome(one, pickled(other.prepare(TARGETS))), outcome(one, TARGETS))


def test_an_lm_whose_labels_or_scores_are_written_after_prepare():
    criterion = LFMMILoss(lm := loop())
    prepared = criterion.prepare(TARGETS)
    for tensor, values in ((lm.scores, [-2, -1]), (lm.labels, [2, 1])):
        before = outcome(criterion, prepared)
        tensor[:2] = torch.tensor(values)
        assert_identical(outcome(criterion, prepared), outcome(criterion, TARGETS))
        assert outcome(criterion, prepared).loss != before.loss


def test_prepare_reads_no_parameter():
    """A forked worker could not, if they were on a GPU."""
    for criterion in (ASGLoss(3), LFMMILoss(num_tokens=3), DurationCRFLoss(3, 2), pieces(ngram=2)):
        wanted = pickle.dumps(criterion.prepare(TARGETS))
        assert pickle.dumps(pickled(criterion).to("meta").prepare(TARGETS)) == wanted


def test_damaged_graphs_are_an_error_and_those_of_another_format_are_built_again():
    criterion = with_weights(ASGLoss(3))
    state = criterion.prepare(TARGETS).__getstate__()
    version, digest, data, checksum = state["_built"]
    for wrong in (data[:-4], data[:-1] + b"\1"):
        with pytest.raises(ValueError, match="PreparedTargets is damaged: its graphs do not match"):
            restored({**state, "_built": (version, digest, wrong, checksum)})
    other = restored({**state, "_built": (version + 1, digest, b"unknown", 0)})
    assert_identical(outcome(criterion, other), outcome(criterion, TARGETS))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_graphs_that_are_wrong_under_a_right_checksum_are_never_read_out_of_bounds(dtype):
    words = Lexicon({"a": [["A"], ["B"]], "b": [["B"]]}, silence="S")
    skips = fsa.Fsa.from_str("0 0 1 0\n0 1 0 -1\n1 0 2 0\n1 2 -1 0\n2")
    rng, refused, tries = random.Random(0), 0, 100
    for criterion, targets in [
        (CTCLoss(num_tokens=3), TARGETS),
        (LFMMILoss(lexicon=words), ["a b", "a"]),
        (pieces(transitions=skips, allow_repeats=True), ["ab", "a"]),
    ]:
        state = criterion.prepare(targets).__getstate__()
        version, digest, data, _ = state["_built"]
        scores = randn(6, 2, criterion.num_outputs).to(dtype)
        frames = Frames(scores, None, False)
        for _ in range(tries):
            numbers = np.frombuffer(data, np.int32).copy()
            place = rng.randrange(len(numbers))
            old = int(numbers[place])
            numbers[place] = rng.choice([old - 1, old + 1, 0, -2, 1000, 2**31 - 1, -(2**31)])
            wrong = numbers.tobytes()
            try:
                prepared = restored(
                    {**state, "_built": (version, digest, wrong, zlib.crc32(wrong))}
                )
                run(criterion, scores, prepared)
                best_paths(frames, criterion._alignment_graphs(frames, prepared))
            except ValueError:
                refused += 1
    assert tries < refused < 3 * tries
