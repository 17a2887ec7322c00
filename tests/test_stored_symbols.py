"""Version 1 of lexicons, models and tables, stored with all their symbols in NFC."""

import pickle

import pytest
from locations import SAMPLES


def test_text_finds_the_symbols_that_it_found_when_they_were_stored():
    pytest.importorskip("sentencepiece")
    stored = pickle.loads((SAMPLES / "stored/spellings-1.pkl").read_bytes())
    text, (lm, vocabulary, score) = stored["text"], stored["lm"]
    assert len(stored["lexicons"]) == 3
    for lexicon, tokens, ids in stored["lexicons"].values():
        assert (lexicon.tokens, lexicon.encode(text)) == (tokens, ids)
    assert (lm.vocabulary, lm.score(text)) == (vocabulary, score)
    assert [stored["table"][word] for word in text.split()] == [1, 2]
