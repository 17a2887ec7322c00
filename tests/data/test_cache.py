"""When an entry of the cache is used again, and when it is prepared again."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import soundfile
from locations import SAMPLES
from small_corpus import audio, noise, prepare, small_corpus  # noqa: F401

from asrloss.data import _cache, _features
from asrloss.data.corpora._audio import Origin

STORED = SAMPLES / "stored"


def entries(corpus):
    return [path.name for path in (corpus.parent / "cache").glob("[!.]*")]


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_cache_is_reused_even_when_moved_and_the_corpus_is_untouched(corpus, monkeypatch):
    before = snapshot(corpus)
    features = prepare(corpus)[1].train[0].load_features()
    moved = (corpus.parent / "cache").rename(corpus.parent / "moved")
    monkeypatch.setattr(_cache, "_build", lambda *_: pytest.fail("computed again"))
    assert np.array_equal(prepare(corpus, f"cache={moved}")[1].train[0].load_features(), features)
    assert snapshot(corpus) == before


def test_cache_notices_audio_text_and_settings(corpus):
    prepare(corpus)
    soundfile.write(audio(corpus), noise(8000), 16000)
    assert prepare(corpus)[1].train[0].load_features().shape == (50, 40)
    transcripts = corpus / "train/1/1/1-1.trans.txt"
    transcripts.write_text(transcripts.read_text().replace("1-1-0000 ", "1-1-0000 NEW "))
    assert prepare(corpus)[1].train[0].supervisions[0].text.startswith("NEW ")
    assert prepare(corpus, "features.num_filters=23")[1].train[0].load_features().shape == (50, 23)
    data = prepare(corpus, "augment.speeds=[0.5, 1]")[1]
    assert [cut.num_frames for cut in data.train][:2] == [100, 50]
    assert (len(data.train), len(data.test)) == (12, 1)


def test_interrupted_preparation_leaves_no_entry(corpus, monkeypatch):
    open_recording = _features.open_recording

    def interrupt(source):
        if source.id == "2-1-0001":
            assert [name[:8] for name in entries(corpus)] == ["partial-"]
            raise KeyboardInterrupt
        return open_recording(source)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_features, "open_recording", interrupt)
        prepare(corpus)
    assert entries(corpus) == []
    assert len(prepare(corpus)[1].train) == 6


def test_what_a_killed_preparation_left_is_cleared(corpus):
    prepare(corpus)
    before = sorted(entries(corpus))
    entry = corpus.parent / "cache" / before[-1]
    entry.rename(entry.with_name(f"partial-{entry.name}-x"))
    assert len(prepare(corpus)[1].train) == 6
    assert sorted(entries(corpus)) == before


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.filterwarnings("ignore:.*is read-only")
def test_an_entry_of_version_1_is_prepared_again_and_left_whole(tmp_path, monkeypatch, writable):
    path = tmp_path / "corpus/train/a.wav"
    path.parent.mkdir(parents=True)
    soundfile.write(path, noise(1600), 16000)
    path.with_name("a.trans.txt").write_text("a PEN")
    # The name of an entry holds the times of the audio, so it cannot be stored with the sample.
    settings, status = [1, {"sampling_rate": 16000, "num_filters": 10}, [1.0]], path.stat()
    source = ["a", "PEN", str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    digest = hashlib.sha256((json.dumps(settings) + json.dumps(source)).encode()).hexdigest()
    entry = shutil.copytree(STORED / "cache-1", tmp_path / "cache" / f"train-{digest[:16]}")
    before = snapshot(entry)
    monkeypatch.setattr(_cache.os, "access", lambda *_: writable)
    [cut] = prepare(tmp_path / "corpus", "features.num_filters=10", "data.test=train")[1].train
    assert (cut.id, cut.supervisions[0].text, cut.load_features().shape) == ("a", "PEN", (10, 10))
    assert snapshot(entry) == before
    assert len(entries(tmp_path / "corpus")) == 1 + writable


def test_an_entry_of_version_2_is_found_by_its_name(tmp_path):
    path = tmp_path / "corpus/train/a.wav"
    path.parent.mkdir(parents=True)
    soundfile.write(path, noise(1600), 16000)
    path.with_name("a.trans.txt").write_text("a ZOOM")
    settings, status = [2, {"sampling_rate": 16000, "num_filters": 10}, [1.0], True], path.stat()
    source = ["a", str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    text = json.dumps(settings) + json.dumps([source, [["a", "ZOOM", 0.0, None, None]]])
    name = f"train-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    shutil.copytree(STORED / "cache-2", tmp_path / "cache" / name)
    [cut] = prepare(tmp_path / "corpus", "features.num_filters=10", "data.test=train")[1].train
    assert cut.supervisions[0].text == "PEN"  # The stored entry's, so it was not prepared again.


def test_an_entry_of_version_2_opens():
    [cut] = _cache.Cuts([_cache._open_entry(STORED / "cache-2")])
    assert (cut.id, cut.supervisions[0].text, cut.load_features().shape) == ("a", "PEN", (10, 10))
    assert Origin.of(cut.supervisions[0]) == ("call", 0, 1.0, 0.5, 0.5, 0.6)
