"""Times, listings, ensembles and perplexity, on examples small enough to work out."""

import math

import numpy as np
import pytest
import torch

from asrloss import ASGLoss, CTCLoss, Lexicon, LFMMILoss, NGram
from asrloss.data.corpora._audio import Origin
from asrloss.decoding._ensemble import check_same_outputs, mean_posteriors, mean_weights
from asrloss.evaluation._formats import Place, Timed, ctm_lines, textgrid_lines
from asrloss.evaluation._plot import plot_alignment
from asrloss.evaluation._transcription import error_lines
from asrloss.lm._ngram import perplexity
from asrloss.losses.base._outputs import output_names

ORIGIN = Origin("a call", 1, 30.0, offset=2.0, start=2.02, end=3.0)


def test_tokens_that_share_a_frame_divide_it_and_all_stay_in_the_utterance():
    spans = [("a", 0, 2, 1), ("b", 2, 4, 1), ("b", 3, 4, 1), ("b", 3, 5, 1), ("c", 16, 17, 1)]
    times = [(each.start, each.end) for each in Place(ORIGIN, 2.0, 0.06).timed(spans)]
    assert times == [(2.02, 2.12), (2.12, 2.2), (2.2, 2.22), (2.22, 2.3), (2.96, 3.0)]


def test_ctm_is_in_order_of_time():
    late, early = [Timed("b", 10, 10.5, 0.25)], [Timed("a", 9, 9.03, 1)]
    assert list(ctm_lines([(ORIGIN, late), (ORIGIN, early)])) == [
        "a%20call 2 9.000 0.030 a 1.000",
        "a%20call 2 10.000 0.500 b 0.250",
    ]


def test_a_textgrid_covers_the_recording_and_gives_overlapping_speech_its_own_tier():
    words = [Timed("c", 2, 3, 1), Timed('say "a"', 1, 2, 1), Timed("b", 1.5, 4, 1)]
    text = "\n".join(textgrid_lines(4, [{"words": [word]} for word in words]))
    values = [line.split("= ")[1] for line in text.splitlines() if "= " in line]
    assert " ".join(values) == (
        '"ooTextFile" "TextGrid" 0 4 2 '
        '"IntervalTier" "words" 0 4 4 0.0 1 "" 1 2 "say ""a""" 2 3 "c" 3 4 "" '
        '"IntervalTier" "words 2" 0 4 2 0.0 1.5 "" 1.5 4 "b"'
    )


def test_the_error_listing_lines_up_wide_characters():
    assert list(error_lines(["猫", "b", "c", "d", "e"], ["x", "b", "d", "e", "f"])) == [
        "ref: 猫 b c d e *",
        "hyp: x  b * d e f",
        "     S    D     I",
    ]


def test_a_long_plot_has_pages_that_show_each_word_once():
    place = Place(Origin("r", 0, 25, 0, 0, 25), 0, 0.5)
    words = [Timed(f"$w{i}", 2.0 * i, 2.0 * i + 1, 1) for i in range(12)]
    posteriors = np.eye(3)[np.arange(50) % 3]
    pages = list(plot_alignment("r", place, np.ones((250, 4)), posteriors, [0], words, []))
    assert len(pages) == 3
    shown = [(text.get_text(), text.xy[0]) for page in pages for text in page.axes[0].texts]
    assert shown == [(word.label, word.start + 0.5) for word in words]


def test_output_names():
    lexicon = Lexicon.from_characters("ab")
    assert output_names(CTCLoss(lexicon=lexicon)) == ["<blank>", "<space>", "a", "b"]
    assert output_names(CTCLoss(lexicon=lexicon, topology="chain"))[2:] == ["a", "a+", "b", "b+"]
    asg = ASGLoss(lexicon=lexicon, num_replabels=1, garbage=True)
    assert output_names(asg) == ["<repeat1>", "<space>", "a", "b", "<garbage>"]


@pytest.mark.parametrize("topology", ["standard", "chain"])
def test_biphones_are_named_as_the_aligner_reads_them(topology):
    lexicon = Lexicon.from_characters("ab")
    criterion = LFMMILoss(lexicon=lexicon, topology=topology, biphones=True, xent_head=True)
    names = output_names(criterion)
    assert 2 * len(names) == criterion.num_outputs
    labels = criterion.align(torch.zeros(4, criterion.num_outputs), "ba b").labels
    assert [names[column] for column in labels] == ["<s>-b", "b-a", "a-<space>", "<space>-b"]


def test_each_member_of_an_ensemble_counts_alike_whatever_its_scale():
    first, second = torch.tensor([[[0.9, 0.1]]]), torch.tensor([[[0.0, 50.0], [1.0, 1.0]]])
    mean = mean_posteriors([first.log(), second.log()]).exp()
    torch.testing.assert_close(mean, torch.tensor([[[0.45, 0.55]]]))


def test_models_that_do_not_fit_are_refused_by_name():
    with pytest.raises(ValueError, match="tokens of one and three differ: only three has 'c'"):
        check_same_outputs([("one", "ab"), ("two", "ab"), ("three", "abc")])
    with pytest.raises(ValueError, match="in different orders"):
        check_same_outputs([("one", "ab"), ("two", "ba")])
    with pytest.raises(ValueError, match=r"one and two cannot be averaged.*'w'"):
        mean_weights([("one", {"w": torch.zeros(1)}), ("two", {"w": torch.zeros(2)})])


def test_averaging_keeps_integers():
    states = [{"w": torch.tensor(w), "steps": torch.tensor(n)} for w, n in ((1.0, 3), (2.0, 4))]
    assert mean_weights(zip("ab", states, strict=True)) == {"w": 1.5, "steps": 3}


def test_perplexity_counts_sentence_ends_and_leaves_out_unknown_words():
    lm = NGram.estimate(["a b c", "a c", "b b a"], 3)
    texts = ["a b b c", "", "c"]
    expected = math.exp(-sum(map(lm.score, texts)) / 8)
    assert perplexity(lm, texts) == (pytest.approx(expected), 0)
    unigram = NGram.estimate(["a a a"], 1, smoothing=None)
    assert perplexity(unigram, ["x a y"]) == (pytest.approx((3 / 4 * 1 / 4) ** -0.5), 2)
    assert perplexity(NGram.estimate(["a b"], 2, smoothing=None), ["b a"])[0] == math.inf
