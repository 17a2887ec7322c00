"""The tokens of a run: word pieces that it learns, and phones by their place in a word."""

from pathlib import Path

import pytest
from training_runs import (  # noqa: F401
    command,
    configure,
    fresh_corpus,
    prepare,
    pristine,
    refusal,
    train,
)

from asrloss.data._units import build_lexicon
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


@pytest.mark.parametrize("at", ["AE T", "AE_B T_E"])
def test_word_positions_keep_probabilities_silence_and_oov(at):
    cat, a = ("K AE T", "AH") if at == "AE T" else ("K_B AE_I T_E", "AH_S")
    Path("words.txt").write_text(f"AT 1.0 {at}\nCAT 1.0 {cat}\nA 1.0 {a}\nA 0.25 {at}\n")
    options = "lexicon=words.txt", "units={word_positions: true, silence: SIL, oov: SPN}"
    lexicon = build_lexicon(configure(*options), {})
    assert [*lexicon.tokens] == ["AE_B", "AE_I", "AH_S", "K_B", "SIL", "SPN", "T_E"]
    assert lexicon.pronunciations("CAT") == [("K_B", "AE_I", "T_E")]
    assert lexicon.pronunciations("DOG") == [("SPN",)]
    assert lexicon._spell("A")[0] == [(((3,), 0), ((1, 7), pytest.approx(-1.386294)))]


def test_a_run_with_word_positions_reads_a_dictionary_of_plain_phones():
    train("epochs=1", "units.word_positions=true")
    for out, *options in (["own"], ["plain", "decode.lexicon=corpus/lexicon.txt"]):
        assert command("align", "run", f"--out={out}", *options).exit_code == 0
    assert Path("own/tokens.ctm").read_text() == Path("plain/tokens.ctm").read_text()
    assert "_B " in Path("own/tokens.ctm").read_text()
