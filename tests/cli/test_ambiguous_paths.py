"""Where two files fit one name, no command picks one."""

import shutil
import sys
import unicodedata
from pathlib import Path

import pytest
from locations import SAMPLES
from training_runs import command, fresh_corpus, pristine, refusal  # noqa: F401

from asrloss.data.corpora._layout import read_split

AUDIO = Path("corpus/dev/3/1/3-1-0000.flac")
STORED = SAMPLES / "stored"


def audio_of(split):
    return [Path(source.audio) for source in read_split(Path("corpus"), split, False).sources]


def write_kaldi(*entries):
    folder = Path("corpus/kaldi")
    folder.mkdir()
    lines = [f"u{n} {entry}\n" for n, entry in enumerate(entries)]
    (folder / "wav.scp").write_text("".join(lines), encoding="utf-8")
    (folder / "text").write_text("".join(f"u{n} PEN\n" for n in range(len(entries))))


@pytest.mark.parametrize("other", ["1.wav", "corpus/1.wav"])
def test_a_relative_path_in_wav_scp(other):
    write_kaldi("1.wav")
    beside = Path(shutil.copy(AUDIO, "corpus/kaldi/1.wav"))
    shutil.copy(AUDIO.with_stem("3-1-0001"), other)
    message = refusal("data.train=kaldi", "data.on_error=skip")
    assert all(part in message for part in ("wav.scp, line 1", "kaldi/1.wav", other, "absolute"))
    Path(other).unlink()
    Path(other).symlink_to(beside.resolve())
    assert audio_of("kaldi")[0].samefile(beside)


def test_the_exact_spelling_of_a_path_is_the_only_one_that_fits():
    names = [unicodedata.normalize(form, "é.wav") for form in ("NFC", "NFD")]
    write_kaldi(*names)
    for name in names:
        shutil.copy(AUDIO, name)
    assert [path.name for path in audio_of("kaldi")] == names


def test_flac_and_wav_of_one_utterance():
    shutil.copy(AUDIO, AUDIO.with_suffix(".wav"))
    assert "3-1-0000.flac or " in refusal("data.on_error=skip")
    AUDIO.with_suffix(".wav").unlink()
    AUDIO.with_suffix(".wav").symlink_to(AUDIO.name)
    assert read_split(Path("corpus"), "dev", False).problems == []


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("dev", "dev/wav.scp"),
        ("dev", "dev/cuts.jsonl.gz"),
        ("dev", "cuts_dev.json"),
        ("a", "cuts_a.json cuts_a.jsonl"),
        ("a", "one_cuts_a.jsonl two_cuts_a.jsonl"),
        ("a", "cuts_a.jsonl recordings_a.jsonl supervisions_a.jsonl"),
        ("a", "recordings_a.jsonl recordings_a.json supervisions_a.jsonl"),
        ("a", "recordings_a.jsonl supervisions_a.json supervisions_a.jsonl"),
    ],
)
def test_two_ways_to_read_a_split(split, names):
    for name in names.split():
        Path("corpus", name).touch()
    with pytest.raises(ValueError, match=r"the split.* could be \S+ or \S+; move one away"):
        audio_of(split)


def test_a_kaldi_directory_may_link_to_a_corpus_in_another_layout():
    write_kaldi("audio/3/1/3-1-0000.flac")
    Path("corpus/kaldi/audio").symlink_to("../dev")
    assert [path.resolve() for path in audio_of("kaldi")] == [AUDIO.resolve()]


def test_a_file_with_the_name_of_a_shipped_config():
    Path("demo").write_text("corpus: mine")
    assert "config 'demo' could be demo or " in refusal()
    assert "mine is not a folder" in command("train", "./demo").output


def test_two_transcripts_beside_an_audio_file():
    shutil.copy(AUDIO, "a.flac")
    Path("a.txt").write_text("a")
    Path("a.lab").write_text("bee")
    output = command("align", STORED / "checkpoint-1.pt", "a.flac").output
    assert "the transcript of a.flac could be a.txt or a.lab" in output


def test_a_run_with_the_name_of_a_setting():
    Path("seed=1").mkdir()
    assert "could be a setting or a path" in command("decode", "corpus", "seed=1").output
    assert "seed=1 holds no checkpoint" in command("decode", "./seed=1").output


def test_a_model_here_and_on_pythons_path(monkeypatch):
    Path("installed").mkdir()
    monkeypatch.setattr(sys, "path", [str(Path("installed").resolve()), *sys.path])
    for path in ("twice.py", "installed/twice.py"):
        Path(path).touch()
    assert "installed/twice.py; rename one" in refusal("model.type=twice:Net")
