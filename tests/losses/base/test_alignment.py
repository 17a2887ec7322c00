"""`align` and `posteriors`: exact on every topology, and what their spans mean."""

import math
import pickle
import random
from dataclasses import replace

import numpy as np
import oracle
import pytest
import torch
from criteria import CASES, exact_randn, to_fsa
from hypothesis import given, settings
from hypothesis import strategies as st
from interrupts import interrupted
from peaks import peaks, times

import asrloss
import asrloss.fsa as k2
from asrloss import Span, Status
from asrloss.engine._frames import Frames
from asrloss.engine._score import TROPICAL, Graphs, totals
from asrloss.engine._search import SearchGraph, best_paths
from asrloss.fsa.dense._graph_score import lay_out

pytestmark = pytest.mark.sanitized

LINES = [("a", (0,), 1.0), ("a", (1, 1), 0.4), ("b", (1, 0), 1.0), ("c", (0, 0), 0.7)]
ALIGNED = [name for name in CASES if name.split("-")[0] in ("ctc", "mmi", "asg", "graphs")]


@pytest.mark.parametrize("name", ALIGNED)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32), frames=st.integers(0, 4), spelled=st.booleans())
def test_against_every_path(name, seed, frames, spelled):
    rng, case = random.Random(seed), replace(CASES[name], seed=seed % 5)
    target = rng.choices(case.tokens, k=rng.randrange(3))
    if spelled:
        case = case.with_words(LINES, rng.choice([None, 2]), 0.3)
        target = " ".join(rng.choices("abc", k=len(target)))
    criterion, scores = case.build(), exact_randn((frames, case.num_outputs), seed) * 2
    wanted = oracle.wanted_labels(case.definition, target, case.words)
    problem = case.definition, scores.numpy(), case.weights(case.values()).numpy(), wanted

    found, best = criterion.align(scores, target), oracle.term(*problem, "tropical")
    assert found.score == pytest.approx(best.total, abs=1e-5)
    assert [found.status] == criterion(scores, target, return_stats=True)[1].status
    shares = torch.from_numpy(oracle.term(*problem).score_counts)
    torch.testing.assert_close(criterion.posteriors(scores, target), shares, atol=1e-5, rtol=0)
    if found.status is Status.OK:
        assert found.labels.tolist() == best.score_counts.argmax(1).tolist()
        assert found.words == (target.split() if spelled else [])
        said = [ids for ids, _ in case.words.derivations(target)] if spelled else [tuple(target)]
        assert tuple(found.tokens) in said
        assert all(0 <= span.start < span.end <= frames for span in found.token_spans)


@pytest.mark.parametrize("name", ["ctc", "ctc-chain", "mmi-ngram", "mmi-fsa", "asg-garbage"])
@pytest.mark.parametrize("sharpness", [0.0, 30.0])
def test_pruning_by_bounds_never_loses_the_best_path(name, sharpness):
    """The peaks follow another transcript, so the first beam goes astray."""
    rng, case = random.Random(0), CASES[name].with_words(LINES, 2, 0.3)
    criterion = case.build()
    text, other = (" ".join(rng.choices("abc", k=k)) for k in (60, 45))
    scores = exact_randn((500, case.num_outputs), 1)
    scores += peaks(criterion.align(scores, other).labels.tolist(), case.num_outputs, sharpness)
    frames, targets = criterion._batch(scores, text, None, None)
    _, numerator = next(iter(criterion.graphs(frames, targets)))
    exact = totals(frames, [numerator], TROPICAL).detach()
    found = criterion.align(scores, text)
    assert found.score == pytest.approx(float(exact), abs=1e-8)
    # No other path is left, so the labels are those of a path with this score.
    only = scores.masked_fill(peaks(found.labels.tolist(), case.num_outputs) == 0, -math.inf)
    assert criterion.align(only, text).score == pytest.approx(found.score, abs=1e-8)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32), frames=st.integers(0, 60), spread=st.sampled_from([1, 100]))
def test_any_graph_with_cycles_and_arcs_that_take_no_frame(seed, frames, spread):
    rng = random.Random(seed)
    states = rng.randint(1, 20)
    arcs = [(rng.randrange(states), states, -1), (states - 1, states, -1)]
    for a in [*range(states)] * 3:
        b = min(max(a + rng.choice([-3, 0, 0, 1, 1, 1, 2, 5]), 0), states - 1)
        arcs.append((a, b, rng.randint(b <= a, 3)))
    weights = exact_randn(len(arcs), seed) * spread
    graph = to_fsa(oracle.Graph(tuple(sorted(arcs))), weights)
    scores = exact_randn((frames, 3), seed + 1) * spread
    # Each arc's token is its own index, so that the path can be followed.
    marked = SearchGraph(Graphs(lay_out(graph, 1, 1), graph.scores), np.arange(len(arcs)))
    ((path, status),) = best_paths(Frames(scores, None, False), marked)

    exact = asrloss.graph_score(graph, scores, semiring="tropical", label_offset=1)
    assert path.score == pytest.approx(float(exact), abs=1e-8)
    if status is Status.OK:
        sources, destinations, labels = zip(*(sorted(arcs)[i] for i in path.tokens), strict=True)
        assert (*sources, states) == (0, *destinations)
        assert [label - 1 for label in labels if label > 0] == path.labels.tolist()
        total = graph.scores.double()[path.tokens].sum() + scores[range(frames), path.labels].sum()
        assert path.score == pytest.approx(float(total), abs=1e-8)


@pytest.mark.torchaudio
@pytest.mark.parametrize(("frames", "length"), [(1, 1), (40, 12), (300, 140), (3000, 700)])
def test_the_path_of_torchaudio(frames, length):
    from torchaudio.functional import forced_align, merge_tokens

    scores = (exact_randn((frames, 9), frames) * 3 + torch.rand(frames, 9) / 8192).log_softmax(1)
    target = random.Random(frames).choices(range(1, 9), k=length)
    (labels,), (read,) = forced_align(scores[None], torch.tensor([target]))
    found = asrloss.CTCLoss().align(scores, target)
    assert found.score == pytest.approx(float(read.sum()), abs=1e-8)
    assert found.labels.tolist() == labels.tolist()
    theirs = merge_tokens(labels, read.exp())
    assert times(found.token_spans) == [(span.token, span.start, span.end) for span in theirs]
    assert [s.confidence for s in found.token_spans] == pytest.approx([s.score for s in theirs])


def test_it_chooses_pronunciations_and_silences():
    lexicon = asrloss.Lexicon({"a": [["AH"], ["EY"]], "bee": [["B", "IY"]]}, silence="SIL")
    ah, b, ey, iy, sil = lexicon.tokens.values()
    columns = [sil, sil, ey, 0, b, iy, iy, 0, sil, ah]
    scores = peaks(columns, 6)
    scores[5, iy] = 1.0
    found = asrloss.CTCLoss(lexicon=lexicon).align(scores + 7, "a bee a")
    assert found.labels.tolist() == columns
    assert found.tokens == [sil, ey, b, iy, sil, ah]
    assert times(found.word_spans) == [("a", 2, 3), ("bee", 4, 7), ("a", 9, 10)]
    high, low = (math.exp(x) / (math.exp(x) + 5) for x in (8, 1))
    assert found.token_spans[3] == Span(iy, 5, 7, pytest.approx((high + low) / 2))
    assert found.word_spans[1].confidence == pytest.approx((2 * high + low) / 3)
    assert pickle.loads(pickle.dumps(found)) == found


def test_a_word_does_not_hold_its_separator_and_keeps_its_name_if_unknown():
    lexicon = asrloss.Lexicon.from_characters("ab", word_separator="|", oov="?")
    columns = [lexicon.tokens.get(c, 0) for c in "ab-||b?-"]
    found = asrloss.CTCLoss(lexicon=lexicon).align(peaks(columns, 5), "ab bz")
    assert times(found.word_spans) == [("ab", 0, 2), ("bz", 5, 7)]


def test_a_bypassed_word_is_left_out():
    lexicon = asrloss.Lexicon({word: [[word]] for word in "abcd"})
    found = asrloss.OTCLoss(-9, -1, lexicon=lexicon).align(peaks([1, 4, 3], 5, 20), "a b c")
    assert times(found.word_spans) == [("a", 0, 1), ("c", 2, 3)]


def test_asg_shares_frames_between_repeated_tokens():
    lexicon = asrloss.Lexicon({"al": [["a", "l"]], "lla": [["l", "l", "a"]]})
    merged = asrloss.ASGLoss(lexicon=lexicon, num_replabels=0).align(
        peaks([0, 1, 1, 1, 0], 2), "al lla"
    )
    assert times(merged.word_spans) == [("al", 0, 2), ("lla", 2, 5)]
    packed = asrloss.ASGLoss(lexicon=lexicon, num_replabels=2)
    found = packed.align(peaks([2, 3, 3, 1, 2], 4), "al lla")
    assert times(found.token_spans) == [(1, 0, 1), (2, 1, 3), (2, 3, 4), (2, 3, 4), (1, 4, 5)]
    garbage = asrloss.ASGLoss(2, garbage=True).align(peaks([2, 1, 1, 2, 2, 1, 2], 3), [1, 1])
    assert times(garbage.token_spans) == [(1, 1, 3), (1, 5, 6)]


def test_a_graph_may_give_an_arc_several_tokens_or_none():
    def numerator(target):
        graph = k2.Fsa.from_str("0 1 1 0\n1 1 1 0\n1 2 2 0\n2 3 -1 0\n3")
        if target:
            graph.aux_labels = k2.RaggedTensor([[4, 5, 6], [], [0], [7, -1]])
        return graph

    scores = torch.zeros(4, 2, 3)
    marked, bare = asrloss.GraphLoss(numerator).align(scores, [[1], []])
    assert marked.labels.tolist() == bare.labels.tolist() == [1, 1, 1, 2]
    assert times(marked.token_spans) == [(4, 0, 1), (5, 1, 2), (6, 2, 3), (7, 3, 4)]
    assert bare.tokens == []


def test_an_utterance_with_no_path_says_why_and_leaves_the_rest():
    scores = torch.randn(3, 4, 4)
    scores[:, 2, 1], scores[1, 3, 2], scores[:, 0, 3] = -math.inf, math.nan, math.nan
    criterion, targets = asrloss.CTCLoss(), [[1], [1, 1, 1], [1], [2]]
    good, *bad = criterion.align(scores, targets)
    assert good == criterion.align(scores[:, 0, :3], [1])
    assert [each.status for each in bad] == [Status.TOO_SHORT, Status.NOT_ALLOWED, Status.NAN]
    assert [str(each.score) for each in bad] == ["-inf", "-inf", "nan"]
    assert not any(each.tokens or each.words or len(each.labels) for each in bad)
    assert not criterion.posteriors(scores, targets)[:, 1:3].any()
    assert criterion.align(scores[:, :0], []) == []
    with pytest.raises(ValueError, match="targets has 1 utterances"):
        criterion.align(scores, [[1]])


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batches_and_segments(batch_first, dtype):
    criterion = asrloss.LFMMILoss(num_tokens=3, batch_first=batch_first)
    scores, targets = torch.randn(2, 9, 4).to(dtype).requires_grad_(), [[1, 2], [3]]

    def check(given, lengths, parts, width):
        with torch.inference_mode():
            shares = criterion.posteriors(given, targets, lengths)
        shares = shares if batch_first else shares.transpose(0, 1)
        assert shares.shape == (2, width, 4)
        assert shares.dtype == torch.float32
        found = criterion.align(given, targets, lengths)
        for n, part in enumerate(parts):
            assert found[n] == criterion.align(part, targets[n])
            torch.testing.assert_close(
                shares[n, : len(part)], criterion.posteriors(part, targets[n])
            )
            assert not shares[n, len(part) :].any()

    laid_out = scores if batch_first else scores.transpose(0, 1)
    check(laid_out, [5, 7], [scores[0, :5], scores[1, :7]], 9)
    check(laid_out, asrloss.Segments([1, 1], [3, 0], [6, 5]), [scores[1, 3:], scores[1, :5]], 6)
    parts = [scores[0, :5], scores[1, :7]]
    check(torch.nn.utils.rnn.pack_sequence(parts, enforce_sorted=False), None, parts, 7)


def test_ctrl_c_stops_a_long_alignment():
    scores, target = torch.zeros(400_000, 3), [1, 2] * 50_000
    with interrupted(1):
        asrloss.CTCLoss().align(scores, target)
