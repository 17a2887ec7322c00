import hashlib
import json
import shutil

import numpy as np
import pytest
import soundfile
from locations import SAMPLES

from asrloss.data import _cache, _features
from asrloss.data._batches import Batches, Job, batches, plan_batches
from asrloss.data._cache import Manifest
from asrloss.data._splits import prepare_data, read_splits
from asrloss.data._synthesis import synthesise_corpus
from asrloss.data.corpora._audio import Origin
from asrloss.training._config_file import load_config

STORED = SAMPLES / "stored"


@pytest.fixture
def corpus(tmp_path):
    synthesise_corpus(tmp_path / "mon corpus é", {"train": (2, 3), "test": (1, 1)})
    return tmp_path / "mon corpus é"


def prepare(corpus, *overrides):
    base = [f"corpus={corpus}", f"cache={corpus.parent / 'cache'}", "data.dev=null"]
    config = load_config("demo", [*base, *overrides])
    return config, prepare_data(config, read_splits(config))


def audio(corpus):
    return corpus / "train/1/1/1-1-0000.flac"


def noise(*shape):
    return np.random.default_rng(0).uniform(-0.5, 0.5, shape)


def entries(corpus):
    return [path.name for path in (corpus.parent / "cache").glob("[!.]*")]


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_synthesis_repeats_and_keeps_test_voices_apart(corpus, tmp_path):
    synthesise_corpus(tmp_path / "again", {"train": (2, 3), "test": (1, 1)})
    assert audio(corpus).read_bytes() == audio(tmp_path / "again").read_bytes()
    voices = [{path.name for path in (corpus / split).iterdir()} for split in ("train", "test")]
    assert voices == [{"1", "2"}, {"3"}]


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


def test_an_entry_of_version_2_opens():
    record = _cache._sound_record(STORED / "cache-2")
    cut = Manifest(STORED / "cache-2", record["digests"]).read(0)
    assert (cut.id, cut.supervisions[0].text, cut.load_features().shape) == ("a", "PEN", (10, 10))
    assert Origin.of(cut.supervisions[0]) == ("call", 0, 1.0, 0.5, 0.5, 0.6)


def test_features_computed_as_they_are_needed_are_the_same(corpus):
    soundfile.write(audio(corpus), noise(22050), 22050)
    inputs = []
    for store in ("false", "true"):
        options = "augment.speeds=[0.9, 1]", f"data.store_features={store}", "data.workers=2"
        config, data = prepare(corpus, *options)
        inputs.append(Batches(data.train, config)[Job(np.arange(12))]["inputs"])
        assert any(corpus.parent.glob("cache/*/features")) == (store == "true")
    assert np.array_equal(*inputs)


def append_line(path, line):
    transcripts = path.with_name("1-1.trans.txt")
    transcripts.write_text(transcripts.read_text() + line)


def dangle(path):
    path.unlink()
    path.symlink_to("nowhere.flac")


def as_wav(path, samples, subtype=None, size=None):
    path.unlink()
    path = path.with_suffix(".wav")
    soundfile.write(path, samples, 16000, subtype)
    path.write_bytes(path.read_bytes()[:size])


DAMAGE = {
    "half a wav": (lambda p: as_wav(p, noise(8000), size=8044), "at 8000 of 16000 bytes", 5),
    "no samples": (lambda p: as_wav(p, noise(0)), "it lasts 0 s", 5),
    "nan": (lambda p: as_wav(p, noise(8000) * np.nan, "FLOAT"), "NaN or infinite", 5),
    "missing": (lambda p: p.unlink(), "line 1: utterance 1-1-0000 has no .flac", 5),
    "empty": (lambda p: p.write_bytes(b""), "1-1-0000.flac: it cannot be read", 5),
    "cut short": (lambda p: p.write_bytes(p.read_bytes()[:3000]), "1-1-0000.flac: it cannot", 5),
    "dangling": (dangle, "1-1-0000.flac: it cannot be read", 5),
    "stereo": (lambda p: soundfile.write(p, noise(8000, 2), 16000), "has 2 channels", 5),
    "brief": (lambda p: soundfile.write(p, noise(16), 16000), "it lasts 0.001 s", 5),
    "stray": (lambda p: p.with_stem("x").write_bytes(p.read_bytes()), "x.flac: no transcript", 6),
    "twice": (lambda p: append_line(p, "1-1-0000 PEN"), "line 4: utterance 1-1-0000 was alr", 6),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_unusable_utterance_is_counted_or_stops_the_run(corpus, kind):
    damage, message, kept = DAMAGE[kind]
    damage(audio(corpus))
    data = prepare(corpus, "data.on_error=skip")[1]
    assert len(data.train) == kept
    assert len(data.skipped) == 1
    assert message in data.skipped[0]
    with pytest.raises(ValueError, match=message):  # From the cache, this time.
        prepare(corpus)


@pytest.mark.parametrize("kind", ["WAVEX", "AIFF", "AU", "W64", "RF64", "OGG", "NIST"])
def test_half_an_audio_file_is_unusable(corpus, kind):
    soundfile.write(audio(corpus), noise(160000), 16000, format=kind)
    assert prepare(corpus)[1].train[0].duration == 10
    whole = audio(corpus).read_bytes()
    audio(corpus).write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ValueError, match=r"1-1-0000\.flac: it is cut short"):
        prepare(corpus)


def test_wav_at_another_rate_is_resampled(corpus):
    audio(corpus).unlink()
    soundfile.write(audio(corpus).with_suffix(".wav"), noise(44100), 44100)
    assert prepare(corpus)[1].train[0].load_features().shape == (100, 40)


def test_splits_are_pooled_unless_they_share_an_utterance(corpus):
    assert len(prepare(corpus, "data.train=[train, test]")[1].train) == 7
    (corpus / "subset").mkdir()
    (corpus / "subset/2").symlink_to(corpus / "train/2")
    with pytest.raises(ValueError, match="2-1-0000 is in more than one of train, subset"):
        prepare(corpus, "data.train=[train, subset]")


def test_missing_split_lists_the_folders(corpus):
    with pytest.raises(ValueError, match=r"no split 'dev' \(its folders: test, train\)"):
        prepare(corpus, "data.dev=dev")


@pytest.mark.parametrize("max_duration", [0.5, 6, 1000])
def test_an_epoch_has_every_utterance_once(corpus, max_duration):
    soundfile.write(audio(corpus), noise(800), 16000)  # Too short for any mask.
    config, data = prepare(corpus, f"data.max_duration={max_duration}", "augment.time_masks=3")
    jobs = [Job(numbers, seed=0) for numbers in plan_batches(data.train, config, epoch=1)]
    for loader in (Batches(data.train, config).load(jobs), batches(data.train, config)):
        seen = [key for batch in loader for key in batch["supervisions"]["id"]]
        assert sorted(seen) == [f"{speaker}-1-000{n}" for speaker in (1, 2) for n in range(3)]
        for rows, frames, _ in (batch["inputs"].shape for batch in loader):
            assert rows == 1 or rows * (frames - 1) <= 100 * max_duration
