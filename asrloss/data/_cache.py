"""The cuts of a split, prepared once and kept.

An entry is named after everything it was made from, so it is never stale. It is built aside and
renamed into place, so it is never seen half made. It has a checksum, so a damaged one is not used.
"""

import atexit
import hashlib
import itertools
import json
import os
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from lhotse.cut import Cut
from lhotse.cut.set import deserialize_cut
from tqdm import tqdm

from asrloss._files import locked, writing
from asrloss.data._features import FEATURES, Preparation, reading_cache, save_array
from asrloss.data.corpora._split import Split

# Version 1 has no checksums, and does not say where in its recording an utterance lies.
CACHE_VERSION = 2
RECORD = "entry.json"
SOURCES_AT_ONCE = 64


# The number is the format's version.
LINES = "index-1.jsonl"
INDEX = "index-1.npy"
_ROW = np.dtype([("offset", "<i8"), ("duration", "<f4"), ("utterances", "<i4")])


def write_manifest(cuts: Iterable[Cut], folder: Path) -> None:
    """A line for each cut, and an index of the lines. lhotse's writer would keep every id."""
    with open(folder / LINES, "wb") as lines:

        def rows() -> Iterator[tuple[int, float, int]]:
            for cut in cuts:
                yield lines.tell(), cut.duration, len(cut.supervisions)
                lines.write(f"{json.dumps(cut.to_dict())}\n".encode())

        index = np.fromiter(rows(), _ROW)
    save_array(folder / INDEX, index)


class Manifest:
    """The cuts of the cache entry in `folder`, and `digests` of their transcripts and audio."""

    def __init__(self, folder: Path, digests: Mapping[str, str]) -> None:
        self._folder, self._lines, self.digests = folder, folder / LINES, digests
        self.rows: np.ndarray = np.load(folder / INDEX)

    def read(self, number: int) -> Cut:
        with reading_cache(self._lines), open(self._lines, "rb") as lines:
            lines.seek(self.rows[number]["offset"])
            cut = deserialize_cut(json.loads(lines.readline()))
        return cut.with_features_path_prefix(self._folder) if cut.has_features else cut


class Cuts(Sequence[Cut]):
    """Several manifests as one sequence."""

    def __init__(self, manifests: Sequence[Manifest]) -> None:
        self._manifests = manifests

    def __len__(self) -> int:
        return sum(len(manifest.rows) for manifest in self._manifests)

    def __getitem__(self, number: int) -> Cut:  # type: ignore[override]
        if number < 0:
            number += len(self)
        for manifest in self._manifests:
            if 0 <= number < len(manifest.rows):
                return manifest.read(number)
            number -= len(manifest.rows)
        raise IndexError("there is no cut of that number")

    @property
    def num_utterances(self) -> int:
        return sum(int(manifest.rows["utterances"].sum()) for manifest in self._manifests)

    @property
    def digests(self) -> dict[str, list[str]]:
        """They change with the transcripts and the audio, and not with where these are kept."""
        names = self._manifests[0].digests
        return {name: [each.digests[name] for each in self._manifests] for name in names}

    @property
    def durations(self) -> np.ndarray:
        columns = [manifest.rows["duration"] for manifest in self._manifests]
        return np.concatenate([np.empty(0, np.float32), *columns])


def cached_cuts(
    split: Split, preparation: Preparation, cache: Path, threads: int
) -> tuple[Manifest, list[str]]:
    """A cut for each utterance at each speed, and a message for each one that is unusable."""
    entry = cache / f"{split.path.name}-{_fingerprint(split, preparation)}"
    record = _sound_record(entry)
    if record is None:
        if cache.is_dir() and not os.access(cache, os.W_OK):
            warnings.warn(f"{cache} is read-only, so {entry.name} is not kept", stacklevel=2)
            entry = Path(tempfile.mkdtemp(prefix="asrloss-cache-"), entry.name)
            atexit.register(shutil.rmtree, entry.parent, ignore_errors=True)
        with locked(entry.parent / ".locks" / entry.name) as alone, writing(entry):
            # Another process may have held the lock to build it.
            record = _sound_record(entry) or _add_entry(entry, alone, split, preparation, threads)
    return Manifest(entry, record["digests"]), record["problems"]


def _fingerprint(split: Split, preparation: Preparation) -> str:
    features = preparation.features.model_dump()
    settings = [CACHE_VERSION, features, preparation.speeds, preparation.store]
    digest = hashlib.sha256(json.dumps(settings).encode())
    for source in split.sources():
        audio = [source.id, source.audio]
        for path in filter(os.path.exists, source.files):  # The rest are reported when read.
            status = os.stat(path)
            # The change time also tells of a copy that kept its date, and of new permissions.
            audio += [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        said = [[key, text, *span] for key, text, _, *span in source.utterances]
        digest.update(json.dumps([audio, said]).encode())
    return digest.hexdigest()[:16]


def _sound_record(entry: Path) -> dict[str, Any] | None:
    """None if the entry is missing or damaged."""
    with suppress(FileNotFoundError, ValueError):
        record = json.loads((entry / RECORD).read_bytes())
        if isinstance(record, dict) and record.pop("checksum", None) == _checksum(entry, record):
            return record
    return None


def _checksum(folder: Path, record: dict[str, Any]) -> int:
    parts = sorted(folder.glob(f"{FEATURES}/[0-9]*"))
    features = (path for part in parts for path in sorted(part.glob("[0-9]*.npy")))
    checksum = zlib.crc32(json.dumps(record).encode())
    for path in itertools.chain([folder / LINES, folder / INDEX], features):
        with open(path, "rb") as file:
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return checksum


def _add_entry(
    entry: Path, alone: bool, split: Split, preparation: Preparation, threads: int
) -> dict[str, Any]:
    prefix = f"partial-{entry.name}-"
    for path in entry.parent.iterdir():
        if alone and path.name.startswith(prefix):  # Left by a process that was killed.
            shutil.rmtree(path)
    is_damaged = entry.is_dir()
    if is_damaged:
        warnings.warn(f"{entry} is damaged, and is prepared again", stacklevel=2)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=entry.parent) as scratch:
        partial = Path(scratch, "entry")
        partial.mkdir()
        record = _build(partial, split, preparation, threads)
        if is_damaged:
            entry.rename(Path(scratch, "damaged"))
        try:
            partial.rename(entry)
        except OSError:
            if not entry.is_dir():  # Otherwise a run beside this one finished it first.
                raise
    return record


def _build(folder: Path, split: Split, preparation: Preparation, threads: int) -> dict[str, Any]:
    problems = []
    transcripts, audio = hashlib.sha256(), hashlib.sha256()

    def usable() -> Iterator[Cut]:
        for cut in _prepared(folder, split, preparation, threads):
            if isinstance(cut, str):
                problems.append(cut)
                continue
            for said in cut.supervisions:
                transcripts.update(json.dumps(said.text).encode())
                audio.update(f"{said.checksum} {said.start:.4f} {said.duration:.4f};".encode())
            yield cut

    write_manifest(usable(), folder)
    record = {
        "version": CACHE_VERSION,
        "source": str(split.path),
        "features": preparation.features.model_dump(),
        "speeds": preparation.speeds,
        "problems": problems,
        "digests": {"transcripts": transcripts.hexdigest(), "audio": audio.hexdigest()},
    }
    text = json.dumps({**record, "checksum": _checksum(folder, record)}, indent=2)
    (folder / RECORD).write_text(text, encoding="utf-8")
    return record


def _prepared(
    folder: Path, split: Split, preparation: Preparation, threads: int
) -> Iterator[Cut | str]:
    sources = enumerate(split.sources())
    title = f"preparing {split.path.name}"
    with (
        ThreadPoolExecutor(threads) as pool,
        tqdm(desc=title, total=split.size, unit="utt", leave=False, disable=None) as bar,
    ):
        while chunk := list(itertools.islice(sources, SOURCES_AT_ONCE)):
            jobs = pool.map(lambda job: preparation.cuts_of(job[1], folder, job[0]), chunk)
            for (_, source), made in zip(chunk, jobs, strict=True):
                yield from made
                bar.update(len(source.utterances))
