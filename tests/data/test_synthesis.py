"""The demo's synthetic corpus."""

from small_corpus import audio, small_corpus  # noqa: F401

from asrloss.data._synthesis import synthesise_corpus


def test_synthesis_repeats_and_keeps_test_voices_apart(corpus, tmp_path):
    synthesise_corpus(tmp_path / "again", {"train": (2, 3), "test": (1, 1)})
    assert audio(corpus).read_bytes() == audio(tmp_path / "again").read_bytes()
    voices = [{path.name for path in (corpus / split).iterdir()} for split in ("train", "test")]
    assert voices == [{"1", "2"}, {"3"}]
