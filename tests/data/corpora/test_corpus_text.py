"""The encoding and the spellings of a corpus's text."""

import json
import re
import shutil
import unicodedata
from pathlib import Path

import pytest
import torch
from training_runs import (  # noqa: F401
    add_words,
    command,
    files_in,
    fresh_corpus,
    pristine,
    refusal,
    train,
    weights,
)

from asrloss.data.corpora._layout import read_split
from asrloss.training._recogniser import Recogniser

CYRILLIC = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "АБЦДЕФГХИЙКЛМНОПЯРСТУВШЩЫЗ")


def rewrite(pattern, change, encoding="utf-8"):
    for path in Path("corpus").rglob(pattern):
        path.write_text(change(path.read_text("utf-8")), encoding)


def lexicon_of(run):
    return Recogniser.load(Path(run, "checkpoint.pt")).lexicon


def test_a_corpus_in_cp1251_is_refused_or_trains_as_it_does_in_utf8():
    rewrite("*.txt", lambda text: text.translate(CYRILLIC))
    train("epochs=1", out="plain")
    rewrite("*.txt", str, "cp1251")
    message = refusal()
    assert "1-1.trans.txt, line 1" in message
    assert "encoding=" in message
    assert "name one of Python's" in refusal("encoding=russian")
    train("epochs=1", "encoding=cp1251")
    assert torch.equal(weights("run"), weights("plain"))
    assert files_in("run/test") == files_in("plain/test")

    word = "PEN".translate(CYRILLIC)
    shutil.copy("corpus/dev/3/1/3-1-0000.flac", "a.flac")
    Path("a.lab").write_text(word, "cp1251")
    assert command("align", "run", "a.flac", "--out=aligned").exit_code == 0
    assert Path("aligned/words.ctm").read_text("utf-8").split()[4] == word


def test_kaldis_files_in_cp1251():
    Path("corpus/kaldi").mkdir()
    shutil.copy("corpus/dev/3/1/3-1-0000.flac", "шум.flac")
    for name, line in (("wav.scp", "ж шум.flac"), ("text", "я да"), ("segments", "я ж 0 0.5")):
        Path("corpus/kaldi", name).write_text(line, "cp1251")
    [source] = read_split(Path("corpus"), "kaldi", False, "cp1251").sources
    assert (source.id, Path(source.audio).name) == ("ж", "шум.flac")
    assert source.utterances[0][:2] == ("я", "да")


def test_a_manifest_is_utf8_whatever_the_encoding():
    Path("corpus/cuts.jsonl").write_text(json.dumps({"id": "да"}, ensure_ascii=False), "cp1251")
    message = refusal("data.train=cuts.jsonl", "encoding=cp1251")
    assert message.endswith("cuts.jsonl, line 1: is not utf-8 text; save the file as UTF-8\n")


def test_a_no_break_space_after_an_id_is_named():
    rewrite("1-1.trans.txt", lambda text: text.replace(" ", "\xa0", 1))
    assert "line 1 (whose id runs on past U+00A0" in refusal()


def test_ids_match_by_an_equivalent_spelling_and_transcripts_stay_as_written():
    Path("corpus/kaldi").mkdir()
    files = {"wav.scp": "\u00e9 a.wav", "text": "u \u095b e\u0301", "segments": "u e\u0301 0 1"}
    for name, line in files.items():
        Path("corpus/kaldi", name).write_text(line, "utf-8")
    [utterance] = read_split(Path("corpus"), "kaldi", False).utterances()
    assert utterance.text == "\u095b e\u0301"


def test_the_decoders_lexicon_and_lm_and_the_denominator_are_read_in_the_encoding():
    Path("den.txt").write_text("".join(f"0 0 {n} {n}\n" for n in range(1, 17)) + "0", "utf-16-le")
    Path("words.txt").write_text("да P EH N", "utf-16-le")
    arpa = "\\data\\\nngram 1=3\n\\1-grams:\n-1 <s>\n-1 </s>\n-1 да\n\\end\\\n"
    Path("lm.arpa").write_text(arpa, "utf-16-le")
    rewrite("*.txt", str, "utf-16-le")  # With no byte order mark, so that nothing else can tell.
    files = "lfmmi.denominator=den.txt", "decode.lexicon=words.txt", "decode.lm=lm.arpa"
    train("epochs=1", "criterion=lfmmi", "encoding=utf-16-le", "decode.word_penalties=-8", *files)
    lines = Path("run/test/hypotheses.txt").read_text("utf-8").splitlines()
    assert {word for line in lines for word in line.split()[1:]} == {"да"}


@pytest.mark.parametrize("units", ["phones", "characters", "sentencepiece"])
def test_equivalent_spellings_train_and_score_as_one(units):
    options = "epochs=1", f"units={{type: {units}, vocab_size: 25}}"
    rewrite("*.trans.txt", lambda text: text.replace("E", "É"))
    rewrite("lexicon.txt", lambda text: re.sub(r"(?m)^\S+", lambda m: m[0].replace("E", "É"), text))
    expected = train(*options, out="composed")[0]
    for pattern in ("1-1.trans.txt", "4-1.trans.txt"):
        rewrite(pattern, lambda text: unicodedata.normalize("NFD", text))
    found = train(*options)[0]
    assert lexicon_of("run").tokens == lexicon_of("composed").tokens
    assert torch.equal(weights("run"), weights("composed"))
    assert found["decoding"] == expected["decoding"]
    assert found["decoding"]["perplexity"] > 1


def test_words_that_the_lexicon_tells_apart_by_their_spelling_stay_apart():
    with open("corpus/lexicon.txt", "a", encoding="utf-8") as lexicon:
        lexicon.write("\u095b Z\n\u091c\u093c K AA\n")
    add_words("3-1-0000", "\u095b")
    assert train("epochs=1")[0]["dev"]["utterances"] == 2
    assert command("align", "run", "data.test=dev", "--out=out").exit_code == 0
    assert Path("out/words.ctm").read_text("utf-8").split()[4] == "\u095b"
    tokens = [line.split()[4] for line in Path("out/tokens.ctm").read_text().splitlines()]
    assert next(token for token in tokens if token != "SIL") == "Z"
