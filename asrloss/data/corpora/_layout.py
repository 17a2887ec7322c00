"""Finding a split in a corpus, and telling its layout."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from asrloss._files import only_file
from asrloss._text import normalize
from asrloss.data.corpora._kaldi import read_kaldi, read_transcripts
from asrloss.data.corpora._manifests import SUFFIXES, read_cuts, read_recordings
from asrloss.data.corpora._split import Found, Source, Split

AUDIO_SUFFIXES = (".flac", ".wav")


def read_split(corpus: Path, name: str, allow_commands: bool, encoding: str | None = None) -> Split:
    """Read the transcripts of a split and find their audio, but open none of it."""
    if not corpus.is_dir():
        raise ValueError(f"corpus {corpus} is not a folder")
    path = corpus / name
    found = _read(corpus, name, encoding)
    split = Split(path, found if allow_commands else map(_refuse_command, found))
    if split.size == 0:
        cause = "it holds no *.trans.txt with its audio, Kaldi data or lhotse manifests"
        raise ValueError(f"{path} has no utterances: {next(iter(split.problems), cause)}")
    return split


def _read(corpus: Path, name: str, encoding: str | None) -> Iterator[Found]:
    path = corpus / name
    if path.is_file() and path.name.endswith(SUFFIXES):
        return read_cuts(path)
    beside, inside = (corpus, f"[_-]{re.escape(name)}"), (path, "([_-].+)?")
    # Each way to read the split, by a file that tells of it.
    ways = _manifests(*beside)
    if path.is_dir():
        own = _manifests(*inside)
        if (path / "wav.scp").exists():
            own[path / "wav.scp"] = lambda: read_kaldi(path, encoding)
        # A Kaldi directory or a manifest may link to the corpus that holds its audio.
        if transcripts := first_transcripts(path, follow_links=not own):
            own[transcripts] = lambda: read_librispeech(path, encoding)
        ways |= own
    remedy = "move one away, or name a file of cuts as the split"
    if chosen := only_file(ways, f"the split '{name}'", remedy):
        return ways[chosen]()
    for folder, ending in (beside, inside):
        for kind, other in itertools.permutations(("recordings", "supervisions")):
            if alone := _named(folder, kind, ending):
                raise ValueError(f"{alone[0]} needs its {other} too")
    if path.is_dir():
        return read_librispeech(path, encoding)
    folders = ", ".join(sorted(each.name for each in corpus.iterdir() if each.is_dir()))
    raise ValueError(
        f"{corpus} has no split '{name}' (its folders: {folders or 'none'}); "
        "name the splits with data.train, data.dev (may be null) and data.test"
    )


def _manifests(folder: Path, ending: str) -> dict[Path, Callable[[], Iterator[Found]]]:
    ways: dict[Path, Callable[[], Iterator[Found]]]
    ways = {path: partial(read_cuts, path) for path in _named(folder, "cuts", ending)}
    if supervisions := _named(folder, "supervisions", ending):
        found = _named(folder, "recordings", ending)
        if recordings := only_file(found, "the split's recordings", "move one away"):
            ways |= {path: partial(read_recordings, recordings, path) for path in supervisions}
    return ways


def _named(folder: Path, kind: str, ending: str) -> list[Path]:
    """The manifests of a kind, with any prefix."""
    pattern = re.compile(rf"([^.].*[_-])?{kind}{ending}\.jsonl?(\.gz)?")
    return sorted(path for path in folder.glob(f"*{kind}*") if pattern.fullmatch(path.name))


def _refuse_command(found: Found) -> Found:
    if not isinstance(found, str) and found.external:
        raise ValueError(
            f"{found.place}: the audio of {found.id} comes from a shell command or a URL; "
            "if you trust this corpus, set data.allow_commands=true"
        )
    return found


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
