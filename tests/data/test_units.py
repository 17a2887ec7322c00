"""Word pieces that a run learns from its transcripts."""

from pathlib import Path

import pytest
from training_runs import fresh_corpus, prepare, pristine, refusal, train  # noqa: F401

from asrloss.training._recogniser import Recogniser


@pytest.mark.parametrize(
    "options", ["criterion=ctc", "criterion=asg units.algorithm=unigram", "criterion=lfmmi"]
)
def test_sentencepiece_is_trained_on_the_spot(options):
    _, lines = train("units.type=sentencepiece", "units.vocab_size=28", *options.split())
    assert (lines[1]["dropped"], lines[1]["oov"]) == (0, 0)
    lexicon = Recogniser.load(Path("run/checkpoint.pt")).lexicon
    assert sorted(lexicon.tokens.values()) == list(range(1, 29))
    word = prepare().train[0].supervisions[0].text.split()[0]
    assert "".join(lexicon.pronunciations(word)[0]) == f"\u2581{word}"


def test_too_many_pieces():
    assert "units.vocab_size=5000" in refusal("units.type=sentencepiece", "units.vocab_size=5000")
