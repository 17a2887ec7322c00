"""LibriSpeech's layout: SPLIT/SPEAKER/CHAPTER/{*.trans.txt, ID.flac}."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from asrloss._files import only_file
from asrloss._text import normalize
from asrloss.data.corpora._kaldi import read_transcripts
from asrloss.data.corpora._split import Found, Source

AUDIO_SUFFIXES = (".flac", ".wav")


def first_transcripts(root: Path, follow_links: bool) -> Path | None:
    folders = _files_by_folder(root, follow_links)
    return next((path for files in folders for path in _transcripts(files)), None)


def read_librispeech(root: Path, encoding: str | None) -> Iterator[Found]:
    """Pair each transcript line under `root` with the audio file beside it."""
    for files in _files_by_folder(root):
        unclaimed = {path for path in files if path.suffix.lower() in AUDIO_SUFFIXES}
        audio = defaultdict(list)
        for path in sorted(unclaimed):
            audio[normalize(path.stem)].append(path)
        for transcripts in _transcripts(files):
            for utterance in read_transcripts(transcripts, encoding):
                what = f"{utterance.place}: utterance {utterance.id}"
                if paths := audio.get(utterance.id):
                    unclaimed.difference_update(paths)
                    path = only_file(paths, what, "move one away") or paths[0]
                    yield Source.of_file(utterance.id, path, utterance)
                else:
                    yield f"{what} has no .flac or .wav file"
        yield from (f"{path}: no transcript line uses this file" for path in sorted(unclaimed))


def _transcripts(files: list[Path]) -> list[Path]:
    return [path for path in files if path.name.endswith(".trans.txt")]


def _files_by_folder(root: Path, follow_links: bool = True) -> Iterator[list[Path]]:
    def fail(error: OSError) -> None:
        raise error

    # Subsets of a corpus are often folders of links. Hidden files are an archiver's or an editor's.
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=follow_links):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
