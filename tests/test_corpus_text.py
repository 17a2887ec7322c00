"""The encoding and the spellings of a corpus's text."""

import json
import shutil
from pathlib import Path

import torch
from training_runs import (  # noqa: F401
    command,
    files_in,
    fresh_corpus,
    pristine,
    refusal,
    train,
    weights,
)

from asrloss.training._recogniser import Recogniser
from asrloss.training.corpora._layout import read_split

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
    [source] = read_split(Path("corpus"), "kaldi", False, "cp1251").sources()
    assert (source.id, Path(source.audio).name) == ("ж", "шум.flac")
    assert source.utterances[0][:2] == ("я", "да")


def test_a_manifest_is_utf8_whatever_the_encoding():
    Path("corpus/cuts.jsonl").write_text(json.dumps({"id": "да"}, ensure_ascii=False), "cp1251")
    message = refusal("data.train=cuts.jsonl", "encoding=cp1251")
    assert message.endswith("cuts.jsonl, line 1: is not utf-8 text; save the file as UTF-8\n")


def test_ids_match_by_an_equivalent_spelling_and_transcripts_stay_as_written():
    Path("corpus/kaldi").mkdir()
    files = {"wav.scp": "\u00e9 a.wav", "text": "u \u095b e\u0301", "segments": "u e\u0301 0 1"}
    for name, line in files.items():
        Path("corpus/kaldi", name).write_text(line, "utf-8")
    [utterance] = read_split(Path("corpus"), "kaldi", False).utterances()
    assert utterance.text == "\u095b e\u0301"
