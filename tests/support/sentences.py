"""From the score of every token sequence to the sentences that a search must find."""

import math

import pytest

import asrloss

WIDE = {"beam": math.inf, "max_active": None}
CLOSED = {"unknown_penalty": math.inf, **WIDE}


def parses(words, tokens, pause=True):
    """Every sentence that can be said as `tokens`, with the probability of saying it so."""
    if pause and words.silence is not None:
        ways = [(tokens, 1 - words.silence_prob)]
        ways += [(tokens[1:], words.silence_prob)] * (tokens[:1] == (words.silence,))
        for rest, p in ways:
            yield from ((sentence, p * q) for sentence, q in parses(words, rest, False))
        return
    if not tokens:
        yield (), 1.0
    for word, ids, p in words.lines:
        if tokens[: len(ids)] == ids:
            for sentence, q in parses(words, tokens[len(ids) :]):
                yield (word, *sentence), p * q


def sentence_scores(by_tokens, words, decoder):
    best = {}
    for tokens, acoustic in by_tokens.items():
        for sentence, p in parses(words, tokens):
            if p > 0:
                best[sentence] = max(best.get(sentence, -math.inf), acoustic + math.log(p))
    return with_lm(best, decoder)


def with_lm(scores, decoder):
    found = {}
    for sentence, value in scores.items():
        log_prob = 0.0 if decoder.lm is None else decoder.lm.score(sentence)
        if log_prob > -math.inf:
            value += decoder.lm_weight * log_prob - decoder.word_penalty * len(sentence)
            found[sentence] = value + hotword_score(sentence, decoder.hotwords)
    return found


def hotword_score(words, hotwords):
    return sum(
        weight * (tuple(words[i : i + len(phrase.split())]) == tuple(phrase.split()))
        for phrase, weight in hotwords.items()
        for i in range(len(words))
    )


def random_hotwords(rng, words):
    phrases = [" ".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(rng.randrange(5))]
    return {phrase: rng.choice([-2, 0.5, 3]) for phrase in phrases}


def unknown_cost(words, decoder):
    """By the manual, for words in characters or pieces."""
    known = {*decoder.lm.vocabulary, *" ".join(decoder.hotwords).split()}
    starts = {w[:n] for w in decoder.lm.vocabulary if w != "<unk>" for n in range(len(w) + 1)}
    new = [sum(w[: n + 1] not in starts for n in range(len(w))) for w in words if w not in known]
    return sum(decoder.unknown_penalty + 3 * decoder.lm_weight * (n + 1) for n in new)


def spelled_scores(by_text, decoder):
    """From the acoustic score of each text. The lm must have `<unk>`."""
    best = {}
    for text, value in by_text:
        best[tuple(text.split())] = max(value, best.get(tuple(text.split()), -math.inf))
    totals = {words: value - unknown_cost(words, decoder) for words, value in best.items()}
    return {words: v for words, v in with_lm(totals, decoder).items() if v > -math.inf}


def assert_parts_add_up(found, decoder):
    for each in found:
        assert each.lm_score == pytest.approx(decoder.lm.score(each.words))
        assert each.lexicon_score == pytest.approx(-unknown_cost(each.words, decoder))
        assert each.hotword_score == pytest.approx(hotword_score(each.words, decoder.hotwords))
        words = decoder.lm_weight * each.lm_score - decoder.word_penalty * len(each.words)
        parts = each.acoustic_score + each.lexicon_score + each.hotword_score
        assert each.score == pytest.approx(parts + words)


def assert_best(found, key, expected, nbest):
    assert [each.score for each in found] == pytest.approx(sorted(expected.values())[::-1][:nbest])
    assert len({key(each) for each in found}) == len(found)
    for each in found:
        assert each.score == pytest.approx(expected[key(each)])


def random_lm(rng, vocabulary):
    if not (order := rng.randrange(4)):
        return None
    text = [rng.choices(vocabulary, k=rng.randrange(4)) for _ in range(5)]
    smoothing = rng.choice(["witten-bell", "witten-bell", None])
    return asrloss.NGram.estimate(text, order, smoothing=smoothing, vocabulary=vocabulary)


def random_weights(rng):
    return {"lm_weight": rng.choice([0, 0.5, 2]), "word_penalty": rng.choice([-2, 0, 1]), **WIDE}
