"""Unknown words, hotwords and the blank penalty, against a list of every path."""

import itertools
import math
import random

import pytest
import torch
from peaks import peaks, times
from pieces import train_pieces
from sentences import (
    WIDE,
    assert_best,
    assert_parts_add_up,
    hotword_score,
    random_hotwords,
    random_weights,
    spelled_scores,
)

from asrloss import ASGLoss, BeamDecoder, CTCLoss, Lexicon, MinimumRiskLoss, NGram, WordPieceLoss

pytestmark = pytest.mark.sanitized

TOKENS = {
    "letters": ["a", "é", " "],
    "pieces": ["a", "é", " ", " a", "aé"],
    "spanning": ["a", "é", " ", "é aa ", "a é"],
}
WORDS = ["a", "aé", "éaa", "é", "aa"]
LETTERS = CTCLoss(lexicon=Lexicon.from_characters("acost"))


def said(text, height=8.0):
    """Each letter on one frame, and a blank after it."""
    return peaks([k for i in LETTERS.lexicon.encode(text) for k in (i, 0)], 7, height)


def every_text(names, scores, blank_penalty):
    """The tokens, text and score of every CTC path. The blank is last."""
    rows = [[*row[:-1], row[-1] - blank_penalty] for row in scores.tolist()]
    for path in itertools.product(range(len(names) + 1), repeat=len(rows)):
        tokens = tuple(k for k, _ in itertools.groupby(path) if k < len(names))
        yield tokens, "".join(names[k] for k in tokens), sum(map(list.__getitem__, rows, path))


def problem(name, seed):
    rng, names = random.Random(seed), TOKENS[name]
    criterion = CTCLoss(len(names), lexicon=Lexicon.from_characters("aé", tokens=names))
    if seed % 3 == 0:
        criterion = WordPieceLoss(names, "optional", False)
    generator = torch.Generator().manual_seed(seed)
    scores = 2 * torch.randn(9 - len(names), len(names) + 1, generator=generator).double()
    settings = random_weights(rng) | {"blank_penalty": rng.choice([-1, 0, 2])}
    return rng, criterion, scores, settings | {"hotwords": random_hotwords(rng, WORDS)}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", TOKENS)
def test_the_best_sentences_of_any_words(name, seed):
    rng, criterion, scores, settings = problem(name, seed)
    known = [*WORDS[:3], "<unk>"]
    text, smoothing = [rng.choices(known, k=3) for _ in range(4)], [None, *3 * ["witten-bell"]]
    lm = NGram.estimate(text, rng.randint(1, 3), vocabulary=known, smoothing=rng.choice(smoothing))
    decoder = BeamDecoder(criterion, lm=lm, unknown_penalty=rng.choice([-6, 0, 2]), **settings)
    paths = list(every_text(TOKENS[name], scores, decoder.blank_penalty))
    expected = spelled_scores([path[1:] for path in paths], decoder)
    for nbest in (1, 5, 9999):
        found = decoder(scores, nbest=nbest)
        assert_best(found, lambda each: tuple(each.words), expected, nbest)
        assert_parts_add_up(found[:50], decoder)
    for each in found[:50]:
        owners = [span for span in each.token_spans for _ in TOKENS[name][span.label]]
        written = zip("".join(TOKENS[name][k] for k in each.tokens), owners, strict=True)
        runs = itertools.groupby(written, lambda pair: pair[0] != " ")
        words = [[span for _, span in run] for is_word, run in runs if is_word]
        assert [s[1:3] for s in each.word_spans] == [(w[0].start, w[-1].end) for w in words]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", TOKENS)
def test_hotwords_among_tokens_with_no_lm(name, seed):
    _, criterion, scores, settings = problem(name, seed)
    decoder, expected = BeamDecoder(criterion, **settings), {}
    for tokens, text, value in every_text(TOKENS[name], scores, decoder.blank_penalty):
        value += hotword_score(text.split(), decoder.hotwords) - decoder.word_penalty * len(tokens)
        expected[tokens] = max(value, expected.get(tokens, -math.inf))
    for nbest in (1, 5, 200):
        assert_best(decoder(scores, nbest=nbest), lambda h: tuple(h.tokens), expected, nbest)


@pytest.mark.parametrize("hotwords", [None, {"aèéaa": 1e-9, "èèa": 1e-9, "aéa": 1e-9}])
@pytest.mark.parametrize("pieces", [[], ["aè", "éaè", " aéè", "è aéa", "a è"]])
def test_an_unknown_word_pays_for_the_letters_that_leave_the_lms_words(pieces, hotwords):
    """In any split, and whatever hotword it starts like. é and è share their first byte."""
    names, lm = ["a", "é", "è", " ", *pieces], NGram.estimate(["aéa éé", "<unk>"], 1)
    criterion = CTCLoss(len(names), lexicon=Lexicon.from_characters("aéè", tokens=names))
    decoder = BeamDecoder(criterion, lm=lm, lm_weight=2, hotwords=hotwords, beam=99)
    new = {"aé": 0, "aéaa": 1, "aè": 1, "aéè": 1, "aèéa": 3, "aèéaè": 4, "èè": 2, "éaè": 2}
    for tokens in itertools.product(range(len(names)), repeat=2 if pieces else 4):
        scores = peaks([k for token in tokens for k in (token, len(names))], len(names) + 1, 999)
        (found,) = decoder(scores)
        assert found.words == "".join(names[k] for k in tokens).split()
        assert_parts_add_up([found], decoder)
        if found.text in new:
            assert found.lexicon_score == -2 * 3 * (new[found.text] + 1)


def test_unknown_words_are_the_default_and_infinity_closes_the_vocabulary():
    lm = NGram.estimate(["a cat", "a cat", "a cat sat"], 2)
    decoder = BeamDecoder(LETTERS, lm=lm)
    (found,) = decoder(said("a coast", 12))
    assert times(found.word_spans) == [("a", 0, 1), ("coast", 4, 13)]
    # With no <unk>, it is as likely as the rarest word, and what follows it has no history.
    unigram = (1 + 4 * 1 / 4) / (10 + 4), (3 + 4 * 1 / 4) / (10 + 4)
    after_a = 1 / 4 * unigram[0]
    assert found.lm_score == pytest.approx(math.log((3 + unigram[1]) / 4 * after_a * unigram[1]))
    closed = BeamDecoder(LETTERS, lm=lm, unknown_penalty=math.inf)
    assert [(each.lm_weight, each.beam) for each in (decoder, closed)] == [(0.5, 8), (1, 20)]
    assert BeamDecoder(LETTERS, lm=lm, lm_weight=1).lm_weight == 1
    decoder.unknown_penalty = math.inf
    assert decoder(said("a coast", 12))[0].text == "a cat"
    decoder.hotwords = ["coast"]
    assert decoder(said("a coast", 12))[0].text == "a coast"
    with pytest.raises(ValueError, match="cannot spell 'dog'"):
        decoder.hotwords = ["dog"]
    assert decoder.hotwords == {"coast": 10}


@pytest.mark.parametrize("lm", [None, NGram.estimate(["a cat", "cats cost a tacos"], 2)])
@pytest.mark.parametrize("hotword", ["cat", "ats", "catsa", "a cats a", "a cats tacos a"])
def test_a_partial_match_keeps_no_bonus_and_prunes_nothing(lm, hotword):
    """The weight is far above the beam."""
    scores, decoder = said("a cats tacos", 90), BeamDecoder(LETTERS, lm=lm, beam=5)
    expected = decoder(scores)
    decoder.hotwords = {hotword: 60}
    assert decoder(scores) == expected


@pytest.mark.parametrize("lm", [None, NGram.estimate(["a cat", "cost"], 2)])
def test_a_hotword_survives_a_narrow_beam(lm):
    scores = said("a cast cat", 20)
    scores[6, LETTERS.lexicon.tokens["o"]] = 10
    decoder = BeamDecoder(LETTERS, lm=lm, beam=4, hotwords=[("a  cost cat", 40)])
    assert [(h.text, h.hotword_score) for h in decoder(scores)] == [("a cost cat", 40)]


def test_characters_with_no_separator():
    criterion = CTCLoss(lexicon=Lexicon.from_characters("北京人大", word_separator=None))
    scores = peaks(criterion.lexicon.encode("北京大人"), 5, 20)
    lm = NGram.estimate(["北京 人", "<unk>"], 1)
    decoder = BeamDecoder(criterion, lm=lm, hotwords={"京 大": 0.5})
    (found,) = decoder(scores)
    assert (found.words, found.hotword_score) == (["北京", "大", "人"], 0.5)
    decoder.hotwords = None
    assert decoder(scores)[0].words == ["北京", "大", "人"]
    for each in decoder(scores, nbest=20):
        unknown = [word for word in each.words if word not in lm.vocabulary]
        assert each.lexicon_score == -3 * 0.5 * len(unknown)
        assert each.lm_score == pytest.approx(lm.score(each.words))
        parts = each.acoustic_score + each.lexicon_score + 0.5 * each.lm_score
        assert each.score == pytest.approx(parts - decoder.word_penalty * len(each.words))
    assert BeamDecoder(criterion, hotwords=["京大"])(scores)[0].hotword_score == 10


@pytest.mark.parametrize("replabels", [0, 1])
def test_unknown_words_in_asg_and_between_silences(replabels):
    lexicon = Lexicon.from_characters("ab", silence="_", silence_prob=0.25)
    criterion, text = ASGLoss(lexicon=lexicon, num_replabels=replabels), "ab_ bab_"
    scores = peaks([lexicon.tokens[c] - 1 + replabels for c in text], criterion.num_outputs, 30)
    found = BeamDecoder(criterion, lm=NGram.estimate(["ab a"], 1), **WIDE)(scores, nbest=9)
    assert times(found[0].word_spans) == [("ab", 0, 2), ("bab", 4, 7)]
    assert found[0].lexicon_score == pytest.approx(math.log(0.75 * 0.25**2) - 3 * 0.5 * (3 + 1))


def test_bytes_that_read_alike_are_one_hypothesis():
    lexicon = Lexicon.from_sentencepiece(train_pieces(byte_fallback=True, vocab_size=280))
    criterion = CTCLoss(lexicon=lexicon)
    scores = torch.zeros(1, criterion.num_outputs)
    scores[0, [lexicon.tokens["<0xF0>"], lexicon.tokens["<0xF1>"]]] = 30
    found = BeamDecoder(criterion, lm=NGram.estimate(["the cat"], 1))(scores, nbest=3)
    assert [each.text for each in found].count("\ufffd") == 1


def test_minimum_risk_counts_an_unknown_word_as_it_is_written():
    decoder = BeamDecoder(LETTERS, lm=NGram.estimate(["a cat"], 2))
    risk = MinimumRiskLoss(LETTERS, decoder=decoder, unit="word", reduction="none")
    scores = said("a coast", 15).log_softmax(1)
    assert risk(scores, "a coast").item() == pytest.approx(0, abs=1e-3)
    assert risk(scores, "a cat").item() == pytest.approx(1, abs=1e-3)
