"""Every criterion against brute-force enumeration, on seeded random problems."""

import math
import random
from dataclasses import replace

import oracle
import pytest
import recursion
import torch
from criteria import Asg, Ctc, Graphs, Mmi, MmiFsa, MmiNGram
from harness import Batch, cases

SEEDS = range(6)
FRAMES = 5
DTYPES = (torch.float64, torch.float32)


def _varied(subject, rng, lexicon=False):
    """Other weights, and another vocabulary, blank and scale where the criterion has them."""
    case = subject.case
    case = replace(case, size=rng.choice([2, 3]), seed=rng.randrange(999))
    if case.num_outputs > 4:  # Keeps the paths to list in the thousands.
        case = replace(case, size=2)
    if isinstance(case, Ctc) and case.topology != "chain":
        case = replace(case, blank=rng.choice([0, rng.randint(1, case.size)]))
    if isinstance(case, Mmi):
        case = replace(case, den_scale=rng.choice([1.0, 1.0, 0.75, 0.0]))
    if isinstance(case, MmiFsa):
        case = replace(case, complete=rng.random() < 0.5)
    if isinstance(case, Asg) and lexicon:
        case = replace(case, ids=tuple(sorted(rng.sample(range(9), case.size))))
    return replace(subject, case=case)


def _batch(subject, rng, targets):
    scores = subject.scores(FRAMES, len(targets), seed=rng.randrange(999))
    scores = (scores * rng.choice([0.25, 1, 16])).float().double()
    if rng.random() < 0.3:
        scores.view(-1)[rng.sample(range(scores.numel()), scores.numel() // 10)] = -math.inf
    return Batch(scores, targets, [rng.choice([0, 1, 2, 3, 4, 4, 5, 5, 5]) for _ in targets])


def _check(subject, rng, batch):
    upstream = [rng.choice([1.0, -0.5, 0.25]) for _ in batch.targets]
    for dtype in DTYPES:
        scores = batch.scores.to(dtype)
        outcome = subject.check(batch._replace(scores=scores), upstream, term=oracle.term)
        if subject.case.den_scale == 1 and subject.case.never_negative:
            assert (outcome.loss >= 0).all()
        elif isinstance(subject.case, Graphs):  # Only their maker knows that they are normalised.
            rounding = 8 * torch.finfo(dtype).eps * outcome.stats.denominator.cpu().abs()
            assert (outcome.loss >= -rounding.nan_to_num(0, 0) - 1e-6).all()
    return outcome


@cases()
@pytest.mark.parametrize("seed", SEEDS)
def test_token_targets(subject, seed):
    rng = random.Random(seed)
    subject = _varied(subject, rng)
    targets = [rng.choices(subject.case.tokens, k=n % 5) for n in range(12)]
    _check(subject, rng, _batch(subject, rng, targets))


@cases()
@pytest.mark.parametrize("seed", SEEDS)
def test_lexicons(subject, seed):
    """So few tokens make duplicate lines, shared prefixes and silence inside words common."""
    rng = random.Random(100 + seed)
    subject = _varied(subject, rng, lexicon=True)
    positions = range(subject.case.size)
    lines = [
        (word, rng.choices(positions, k=rng.choice([1, 1, 2, 3])), rng.choice([1.0, 0.5, 0.125]))
        for word in "abc"
        for _ in range(rng.randint(1, 4))
    ]
    subject = subject.with_words(lines, rng.choice([None, *positions]), rng.choice([0.5, 0.25]))
    targets = [" ".join(rng.choices("abc", k=n % 4)) for n in range(12)]
    _check(subject, rng, _batch(subject, rng, targets))


@cases()
def test_a_single_token(subject):
    subject, rng = subject.but(size=1), random.Random(0)
    _check(subject, rng, _batch(subject, rng, subject.ids([], [0], [0, 0], [0, 0, 0]) * 2))


AMBIGUOUS = {
    "a duplicate line": ([("a", [0], 1.0), ("a", [0], 0.5), ("b", [1], 1.0)], None),
    "two ways to split": (
        [("a", [0], 0.5), ("a", [0, 1], 1.0), ("b", [1, 0], 1.0), ("b", [0], 0.25)],
        None,
    ),
    "silence inside a word": ([("a", [0], 1.0), ("a", [0, 1], 1.0), ("b", [1], 1.0)], 1),
    "equal once neighbours merge": (
        [("a", [0], 0.25), ("a", [0, 0], 1.0), ("a", [0, 1], 0.5), ("b", [1], 1.0)],
        None,
    ),
}


@cases()
@pytest.mark.parametrize("name", AMBIGUOUS)
def test_a_sequence_derived_twice_counts_once_at_its_best(subject, name):
    subject = subject.but(size=2).with_words(*AMBIGUOUS[name])
    batch = Batch(subject.scores(FRAMES, 3), ["a b", "a", "b a"], [FRAMES] * 3)
    rng = random.Random(0)
    assert _check(subject, rng, batch).loss.isfinite().any()
    # Scores that follow the transcript leave the loss near zero, where a double count shows.
    posteriors = -subject.check(batch, term=oracle.term).grad.to(batch.scores)
    _check(subject, rng, batch._replace(scores=(200 * posteriors).float().double()))


@cases()
@pytest.mark.parametrize("silence_prob", [1e-60, 1 - 2**-40])
def test_silence_that_is_all_but_ruled_out_or_in(subject, silence_prob):
    subject = subject.but(size=2).with_words([("a", [0], 1.0)], 1, silence_prob)
    subject.check(Batch(subject.scores(11, 3), ["a a", "a", ""], [11, 7, 3]))


@cases(lambda case: type(case) is Ctc and case.topology != "chain")
def test_fixed_token_ids_with_gaps_name_their_columns(subject):
    subject = subject.but(ids=(0, 2, 5), blank=3).with_words(
        [("a", [2, 0], 1.0), ("b", [0], 1.0)], 1
    )
    assert subject.criterion().num_outputs == 6
    batch = Batch(subject.scores(FRAMES, 2), ["a b", "b"], [FRAMES] * 2)
    assert subject.check(batch, term=oracle.term).loss.isfinite().all()


@cases()
@pytest.mark.parametrize("seed", SEEDS)
def test_decode_gives_the_tokens_of_the_best_path(subject, seed):
    rng = random.Random(200 + seed)
    subject = _varied(subject, rng, lexicon=seed % 2)
    if seed % 2:  # The lexicon gives the ids; it does not restrict the path.
        subject = subject.with_words([("a", [0, 1], 1.0)])
    case, (scores, _, lengths) = subject.case, _batch(subject, rng, [None] * 8)
    weights = case.weights(case.values()).numpy()
    for dtype in DTYPES:
        decoded = subject.criterion(dtype).decode(scores.to(dtype), lengths)
        for n, (tokens, frames) in enumerate(zip(decoded, lengths, strict=True)):
            utterance = scores[:frames, n].cpu().numpy()
            assert tokens in oracle.best_readings(case.definition, utterance, weights)


@cases()
def test_long_transcripts_through_a_lexicon(subject):
    """Beyond enumeration: branches that span several vectors, against the plain recursion."""
    rng = random.Random(0)
    subject = subject.but(size=5)
    lines = [
        (word, rng.choices(range(4), k=rng.randint(1, 7)), rng.choice([1.0, 0.5]))
        for word in "aabccd"
    ]
    subject = subject.with_words(lines, 4, 0.25)
    for dtype in DTYPES:
        batch = Batch(subject.scores(60, 2, dtype), ["a b c d", "d b b a"], [60, 55])
        assert subject.check(batch).loss.isfinite().all()


@cases(lambda case: not isinstance(case, Asg) or case == Asg())
def test_decode_beyond_enumeration(subject):
    """No path scores higher than the best one that spells the decoded tokens."""
    subject = subject.but(size=17, **({"order": 2} if isinstance(subject.case, MmiNGram) else {}))
    case, lengths = subject.case, [70, 33, 1]
    weights = case.weights(case.values()).numpy()
    for dtype in DTYPES:
        scores = subject.scores(70, 3, dtype)
        for n, tokens in enumerate(subject.criterion(dtype).decode(scores, lengths)):
            inputs = (case.definition, scores[: lengths[n], n].cpu().double().numpy(), weights)
            wanted = oracle.wanted_labels(case.definition, tokens)
            best = recursion.term(*inputs, semiring="tropical").total
            assert recursion.term(*inputs, wanted, "tropical").total == pytest.approx(
                best, abs=1e-9
            )
