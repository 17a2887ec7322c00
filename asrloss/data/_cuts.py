"""Cuts that stay on disk until they are asked for, in any order.

lhotse's lazy manifests can only be read from the start. An index of 16 bytes a cut lets an epoch
be shuffled as a whole, split evenly among ranks, and entered in the middle at no cost.
"""

import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from lhotse.cut import Cut
from lhotse.cut.set import deserialize_cut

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


def save_array(path: Path, array: np.ndarray) -> None:
    packed = io.BytesIO()  # numpy would not say why a write to a file failed.
    np.save(packed, array)
    path.write_bytes(packed.getbuffer())


@contextmanager
def reading_cache(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, FileNotFoundError, ValueError):
        raise ValueError(
            f"{path} was damaged or removed while in use; the next command prepares it again"
        ) from None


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
