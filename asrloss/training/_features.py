"""Filter banks and lhotse manifests for a split, computed once and cached."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lhotse import CutSet, Fbank, FbankConfig, MonoCut, Recording, SupervisionSegment
from lhotse.audio.utils import AudioLoadingError, DurationMismatchError
from lhotse.features.io import NumpyFilesWriter
from tqdm import tqdm

from asrloss.training._config import FeaturesConfig
from asrloss.training._corpus import Split, Utterance

CACHE_VERSION = 1
# Two analysis windows, so that one is left at the highest speed.
MIN_SECONDS = 0.05


def cached_cuts(
    split: Split, features: FeaturesConfig, speeds: Sequence[float], cache: Path
) -> tuple[CutSet, list[str]]:
    """A cut for each utterance at each speed, and a message for each unusable audio file.

    An entry is named after everything it was made from, so it is never stale. It is built aside
    and renamed into place, so it is never seen half made.
    """
    entry = cache / f"{split.folder.name}-{_fingerprint(split, features, speeds)}"
    if not entry.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="partial-", dir=cache) as scratch:
            partial = Path(scratch, "entry")
            partial.mkdir()
            _build(partial, split, features, speeds)
            try:
                partial.rename(entry)
            except OSError:
                if not entry.is_dir():  # Otherwise a run beside this one finished it first.
                    raise
    problems = json.loads((entry / "entry.json").read_text(encoding="utf-8"))["problems"]
    cuts = CutSet.from_jsonl_lazy(entry / "cuts.jsonl.gz").with_features_path_prefix(entry)
    return CutSet.from_cuts(cuts), problems


def _fingerprint(split: Split, features: FeaturesConfig, speeds: Sequence[float]) -> str:
    digest = hashlib.sha256(json.dumps([CACHE_VERSION, features.model_dump(), speeds]).encode())
    for utterance in split.utterances:
        source: list[object] = [utterance.id, utterance.text, str(utterance.audio)]
        if utterance.audio.exists():  # A dangling link is reported when it is read.
            status = utterance.audio.stat()
            # The change time also tells of a copy that kept its date, and of new permissions.
            source += [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        digest.update(json.dumps(source).encode())
    return digest.hexdigest()[:16]


def _build(folder: Path, split: Split, features: FeaturesConfig, speeds: Sequence[float]) -> None:
    extractor = Fbank(FbankConfig(**features.model_dump()))
    storage = NumpyFilesWriter(folder / "features")
    problems = []
    title = f"features of {split.folder.name}"
    with CutSet.open_writer(folder / "cuts.jsonl.gz") as manifest:
        for utterance in tqdm(split.utterances, title, leave=False, disable=None):
            try:
                cut = _read_cut(utterance, features.sampling_rate)
                copies = [
                    cut if speed == 1 else cut.perturb_speed(speed).with_id(f"{cut.id}@{speed}")
                    for speed in speeds
                ]
                copies = [copy.compute_and_store_features(extractor, storage) for copy in copies]
            except (AudioLoadingError, DurationMismatchError, RuntimeError, ValueError) as error:
                problems.append(f"{utterance.audio}: {_cause(error)}")
                continue
            for copy in copies:
                # A relative path survives the rename, and lets the cache be moved.
                copy.features = replace(copy.features, storage_path="features")
                manifest.write(copy)
    record = {
        "version": CACHE_VERSION,
        "source": str(split.folder),
        "features": features.model_dump(),
        "speeds": speeds,
        "problems": problems,
    }
    (folder / "entry.json").write_text(json.dumps(record, indent=2), encoding="utf-8")


def _read_cut(utterance: Utterance, sampling_rate: int) -> MonoCut:
    recording = Recording.from_file(utterance.audio, recording_id=utterance.id)
    if recording.num_channels != 1:
        raise ValueError(f"it has {recording.num_channels} channels, not one")
    if recording.duration < MIN_SECONDS:
        raise ValueError(f"it lasts {recording.duration:g} s, less than {MIN_SECONDS} s")
    if recording.sampling_rate != sampling_rate:
        recording = recording.resample(sampling_rate)
    cut = recording.to_cut()
    cut.supervisions = [
        SupervisionSegment(utterance.id, recording.id, 0, recording.duration, text=utterance.text)
    ]
    return cut


def _cause(error: Exception) -> str:
    if isinstance(error, ValueError):
        return str(error).splitlines()[0]
    return "it cannot be read as audio"
