"""Reading a folder in LibriSpeech's layout: SPLIT/SPEAKER/CHAPTER/{*.trans.txt, ID.flac}."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from asrloss._text import normalize, read_lines, split_fields

AUDIO_SUFFIXES = (".flac", ".wav")


@dataclass(frozen=True)
class Utterance:
    id: str
    text: str
    audio: Path


@dataclass(frozen=True)
class Split:
    """One folder of a corpus. `problems` has a message for each utterance that was left out."""

    folder: Path
    utterances: list[Utterance]
    problems: list[str]


def read_split(corpus: Path, name: str) -> Split:
    """Pair each transcript line under `corpus / name` with its audio file."""
    if not corpus.is_dir():
        raise ValueError(f"corpus {corpus} is not a folder")
    root = corpus / name
    if not root.is_dir():
        found = ", ".join(sorted(path.name for path in corpus.iterdir() if path.is_dir()))
        raise ValueError(
            f"{corpus} has no split '{name}' (its folders: {found or 'none'}); "
            "name the splits with data.train, data.dev (may be null) and data.test"
        )
    utterances, problems = [], []
    seen: dict[str, str] = {}
    for files in _files_by_folder(root):
        unclaimed = {path for path in files if path.suffix.lower() in AUDIO_SUFFIXES}
        audio = {normalize(path.stem): path for path in sorted(unclaimed, reverse=True)}
        for place, key, text in _transcript_lines(files):
            if key in seen:
                problems.append(f"{place}: utterance {key} was already given at {seen[key]}")
            elif key not in audio:
                problems.append(f"{place}: utterance {key} has no .flac or .wav file")
            else:
                utterances.append(Utterance(key, text, audio[key]))
                seen[key] = place
                unclaimed.remove(audio[key])
        problems += [f"{path}: no transcript line uses this file" for path in sorted(unclaimed)]
    if not utterances:
        raise ValueError(f"{root} has no utterances: no *.trans.txt with its audio beside it")
    return Split(root, utterances, problems)


def _files_by_folder(root: Path) -> Iterator[list[Path]]:
    def fail(error: OSError) -> None:
        raise error

    # Subsets of a corpus are often folders of links. Hidden files are an archiver's or an editor's.
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield [Path(folder, name) for name in sorted(names) if not name.startswith(".")]


def _transcript_lines(files: list[Path]) -> Iterator[tuple[str, str, str]]:
    for path in files:
        if path.name.endswith(".trans.txt"):
            for number, line in enumerate(read_lines(path), 1):
                if fields := split_fields(line):
                    yield f"{path}, line {number}", fields[0], " ".join(fields[1:])
