"""Finding a split in a corpus and telling its layout, and the reader of LibriSpeech's layout."""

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
from asrloss.data.corpora._manifests import SUFFIXES, read_cuts, read_supervisions
from asrloss.data.corpora._split import Source, Split

AUDIO_SUFFIXES = (".flac", ".wav")
# Fills a split, given the file that shows the split to be in the reader's layout.
Reader = Callable[[Split, Path], None]


def read_split(corpus: Path, name: str, allow_commands: bool, encoding: str | None = None) -> Split:
    """Read the transcripts of a split and find their audio, but open none of it."""
    if not corpus.is_dir():
        raise ValueError(f"corpus {corpus} is not a folder")
    split = Split(corpus / name, allow_commands, encoding)
    read, path = _choose_reader(corpus, name)
    read(split, path)
    if split.size == 0:
        cause = "it holds no *.trans.txt with its audio, Kaldi data or lhotse manifests"
        raise ValueError(f"{split.path} has no utterances: {next(iter(split.problems), cause)}")
    return split


def _choose_reader(corpus: Path, name: str) -> tuple[Reader, Path]:
    path = corpus / name
    if path.is_file() and path.name.endswith(SUFFIXES):
        return read_cuts, path
    # Where manifests may lie, and how their names end there.
    outside, inside = (corpus, f"[_-]{re.escape(name)}"), (path, "([_-].+)?")
    readers = _manifest_readers(*outside)
    if path.is_dir():
        own = _manifest_readers(*inside)
        if (path / "wav.scp").exists():
            own[path / "wav.scp"] = read_kaldi
        # A Kaldi directory or a manifest may link to the corpus that holds its audio.
        folders = _files_by_folder(path, follow_links=not own)
        if transcripts := next(filter(None, map(_transcripts, folders)), None):
            own[transcripts[0]] = _read_librispeech
        readers |= own
    remedy = "move one away, or name a file of cuts as the split"
    if chosen := only_file(readers, f"the split '{name}'", remedy):
        return readers[chosen], chosen
    for folder, ending in (outside, inside):
        for kind, other in itertools.permutations(("recordings", "supervisions")):
            if alone := _manifests(folder, kind, ending):
                raise ValueError(f"{alone[0]} needs its {other} too")
    if path.is_dir():
        return _read_librispeech, path
    names = ", ".join(sorted(each.name for each in corpus.iterdir() if each.is_dir()))
    raise ValueError(
        f"{corpus} has no split '{name}' (its folders: {names or 'none'}); "
        "name the splits with data.train, data.dev (may be null) and data.test"
    )


def _manifest_readers(folder: Path, ending: str) -> dict[Path, Reader]:
    readers: dict[Path, Reader] = dict.fromkeys(_manifests(folder, "cuts", ending), read_cuts)
    if supervisions := _manifests(folder, "supervisions", ending):
        found = _manifests(folder, "recordings", ending)
        if path := only_file(found, "the split's recordings", "move one away"):
            readers |= dict.fromkeys(supervisions, partial(read_supervisions, recordings=path))
    return readers


def _manifests(folder: Path, kind: str, ending: str) -> list[Path]:
    """The manifests of a kind, with any prefix."""
    pattern = re.compile(rf"([^.].*[_-])?{kind}{ending}\.jsonl?(\.gz)?")
    return sorted(path for path in folder.glob(f"*{kind}*") if pattern.fullmatch(path.name))


def _read_librispeech(split: Split, _: Path) -> None:
    """Pair each line of a *.trans.txt with the audio file of its id in the same folder."""
    for files in _files_by_folder(split.path):
        unused = {path for path in files if path.suffix.lower() in AUDIO_SUFFIXES}
        audio = defaultdict(list)
        for path in sorted(unused):
            audio[normalize(path.stem)].append(path)
        for transcripts in _transcripts(files):
            for utterance in read_transcripts(transcripts, split.encoding):
                what = f"{utterance.place}: utterance {utterance.id}"
                if paths := audio.get(utterance.id):
                    unused.difference_update(paths)
                    path = only_file(paths, what, "move one away") or paths[0]
                    split.add(Source.of_file(utterance.id, path, utterance))
                else:
                    split.problems.append(f"{what} has no .flac or .wav file")
        split.problems += [f"{path}: no transcript line uses this file" for path in sorted(unused)]


def _transcripts(files: list[Path]) -> list[Path]:
    return [path for path in files if path.name.endswith(".trans.txt")]


def _files_by_folder(root: Path, follow_links: bool = True) -> Iterator[list[Path]]:
    def fail(error: OSError) -> None:
        raise error

    # Subsets of a corpus are often folders of links. Hidden files are an archiver's or an editor's.
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=follow_links):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
