"""Denominators that would have V * V arcs: partial sums, and the back-off structure."""

import functools
import random

import pytest
import torch
from criteria import exact_randn
from harness import assert_within, both_dtypes, run

import asrloss
import asrloss.fsa as k2
from asrloss.engine._runtime import use_method
from asrloss.lm._back_off import BackOffBigram

pytestmark = pytest.mark.sanitized


def estimate(tokens, order, **options):
    rng = random.Random(0)
    weights = [1 / rank for rank in range(1, len(tokens) + 1)]
    text = [rng.choices(tokens, weights, k=rng.randint(1, 12)) for _ in range(len(tokens))]
    return asrloss.NGram.estimate(text, order, vocabulary=tokens, **options), text


def repeating(frames, size, columns, dtype):
    """Scores under which one token often follows itself, which is what must not be counted."""
    scores = 2 * exact_randn((frames, size, columns), 0)
    favourites = torch.randint(
        columns, (frames // 3, size, 1), generator=torch.Generator().manual_seed(1)
    )
    return scores.scatter_(2, favourites.repeat_interleave(3, 0), 9.0).to(dtype)


@both_dtypes
@pytest.mark.parametrize("size", [64, 65, 73])
def test_partial_sums_count_each_sequence_once(backend, dtype, size):
    """Every sequence of columns is one path of standard CTC, whose total needs no graph."""
    loop = [f"0 0 {k} 0" for k in range(1, size + 1)]
    criterion = asrloss.LFMMILoss(
        k2.Fsa.from_str("\n".join([*loop, "0 1 -1 0", "1"])), reduction="none"
    )
    scores = repeating(12, 3, size + 1, dtype).to(backend.device)
    ours = run(criterion, scores, [[1], [size, size], []])
    theirs = run(
        asrloss.CTCLoss(reduction="none", from_logits=True),
        scores.double(),
        [[1], [size, size], []],
    )
    tolerance = 1e-5 if dtype == torch.float32 else 1e-11
    assert_within(ours.stats.denominator, scores.cpu().double().logsumexp(2).sum(0), tolerance)
    assert_within(ours.grad, theirs.grad, tolerance)


@pytest.mark.parametrize(
    "options",
    [{}, {"blank": 200}, {"topology": "chain"}, {"topology": "selfless", "leaky_hmm": 0.1}],
    ids=str,
)
def test_a_back_off_bigram_equals_all_its_pairs(options):
    blank = options.get("blank", 0)
    lm, text = estimate([k for k in range(201) if k != blank], 2)
    compact, dense = (
        asrloss.LFMMILoss(each, reduction="none", **options) for each in (lm, lm.to_fsa())
    )
    assert isinstance(compact._language_model()[0], BackOffBigram)
    targets = [text[0], [7, 7, 150, 1, 1], []]
    scores = repeating(27, 3, dense.num_outputs, torch.float64)
    wanted = run(dense, scores, targets, [27, 20, 3])
    for dtype, tolerance in ((torch.float64, 1e-11), (torch.float32, 1e-5)):
        found = run(compact, scores.to(dtype), targets, [27, 20, 3])
        assert_within(found.stats.numerator, wanted.stats.numerator, tolerance)
        assert_within(found.stats.denominator, wanted.stats.denominator, tolerance)
        assert_within(found.grad, wanted.grad, tolerance)
    assert compact.decode(scores) == dense.decode(scores)
    best = [each.align(scores, targets)[0].score for each in (compact, dense)]
    assert best[0] == pytest.approx(best[1], abs=1e-9)


def test_a_pair_below_its_back_off_keeps_the_whole_graph(tmp_path):
    """As Katz's discounts allow. No weight on a direct arc could take the difference back."""
    words = [f"w{k}" for k in range(200)]
    unigrams = "".join(f"-2.4 {word} -0.1\n" for word in [*words, "<s>", "</s>"])
    lexicon = asrloss.Lexicon({word: [[word]] for word in words})
    for log_prob, compact in ((-1.0, True), (-3.0, False)):
        path = tmp_path / "lm.arpa"
        path.write_text(
            f"\\data\\\nngram 1=202\nngram 2=1\n\n\\1-grams:\n{unigrams}\n"
            f"\\2-grams:\n{log_prob} w1 w2\n\n\\end\\\n"
        )
        lm = asrloss.NGram.from_arpa(path)
        criterion = asrloss.LFMMILoss(lm, lexicon=lexicon)
        assert isinstance(criterion._language_model()[0], BackOffBigram) == compact
        stats = criterion(torch.zeros(3, 201).double(), "w1 w2 w3", return_stats=True)[1]
        assert stats.numerator.item() == pytest.approx(lm.score("w1 w2 w3"))


def test_five_thousand_tokens():
    """Two frames with no blank hold two different tokens, or one."""
    lm, text = estimate(list(range(1, 5001)), 2)
    seen = sorted({token for sentence in text[:3] for token in sentence})
    scores = torch.full((2, 5001), -torch.inf)
    scores[:, seen] = 0
    stats = asrloss.LFMMILoss(lm)(scores, seen[:2], return_stats=True)[1]
    totals = [lm.score([a, b] if a != b else [a]) for a in seen for b in seen]
    assert_within(stats.denominator, [torch.tensor(totals).double().logsumexp(0)], 1e-5)


def test_decoding_over_the_vocabulary_of_a_language_model():
    scores = torch.zeros(5, 100_000)
    scores[range(5), [7, 7, 0, 7, 99_999]] = 1
    assert asrloss.CTCLoss().decode(scores) == [7, 7, 99_999]


@functools.cache
def wide_graph(shape, size):
    """Both take any column in the first frame, so its posteriors are the softmax."""
    if shape == "many-columns":
        lines = [f"0 0 {k + 1} 0" for k in range(size)]
        return k2.Fsa.from_str("\n".join([*lines, "0 1 -1 0", "1"]))
    # Each then has a state of its own for the second frame, and those all read the first column.
    lines = [f"0 {k + 1} {k + 1} 0" for k in range(size)] + [f"0 {2 * size + 1} -1 0"]
    lines += [f"{k + 1} {size + k + 1} 1 0" for k in range(size)]
    lines += [f"{size + k + 1} 0 0 0" for k in range(size)]
    return k2.Fsa.from_str("\n".join([*lines, str(2 * size + 1)]))


@pytest.mark.parametrize("method", ["fastest", "extended"])
@pytest.mark.parametrize("shape", ["many-columns", "many-states"])
def test_a_confident_frame_keeps_its_thousands_of_tiny_posteriors(backend, shape, method):
    """Each is below float32's rounding of the large one, and together they are 5e-4."""
    size = 12_000
    scores = torch.full((2, size), -17.0)
    scores[:, 1] = 0
    wanted = scores.double().softmax(1)
    if shape == "many-states":
        wanted[1] = torch.eye(1, size)
    scores = scores.to(backend.device).requires_grad_()
    with use_method(method):
        asrloss.graph_score(wide_graph(shape, size), scores, label_offset=1).backward()
    assert_within(scores.grad, wanted, 3e-6, what="gradient")
