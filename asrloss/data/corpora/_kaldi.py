"""A Kaldi data directory: `wav.scp`, `text` and perhaps `segments`.

lhotse's reader for these holds the whole directory in memory, runs its commands unasked, and stops
or drops a recording at a fault without saying on which line.
"""

import functools
import math
import os
import re
import shlex
import shutil
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from asrloss._files import only_file
from asrloss._text import iter_lines, normalize, parse_number, split_fields
from asrloss.data.corpora._split import Found, Source, Table, Utterance, given_twice, pair

_KEY_AND_REST = re.compile(r"[ \t]*([^ \t]+)[ \t]*(.*)", re.DOTALL)
_OTHER_SPACE = re.compile(r"\s")


def read_kaldi(folder: Path, encoding: str | None) -> Iterator[Found]:
    if not (folder / "text").is_file():
        raise ValueError(f"{folder} has wav.scp, as a Kaldi data directory, but no file 'text'")
    if (folder / "segments").exists():
        return pair(_recordings(folder, encoding), _segments(folder, encoding))
    utterances = read_transcripts(folder / "text", encoding)
    return pair(_recordings(folder, encoding), ((each.id, each) for each in utterances))


def read_transcripts(path: Path, encoding: str | None) -> Iterator[Utterance]:
    """Lines of `ID WORD WORD ...`."""
    for place, key, text in _lines(path, encoding):
        yield Utterance(key, " ".join(split_fields(text)), place)


def _lines(path: Path, encoding: str | None) -> Iterator[tuple[str, str, str]]:
    for number, line in enumerate(iter_lines(path, encoding), 1):
        if match := _KEY_AND_REST.match(line):
            place = f"{path}, line {number}"
            if space := _OTHER_SPACE.search(match[1]):  # A message would show it as a plain one.
                place += f" (whose id runs on past U+{ord(space[0]):04X}, not a space or a tab)"
            yield place, normalize(match[1]), match[2].rstrip(" \t")


def _recordings(folder: Path, encoding: str | None) -> Iterator[Source]:
    which = functools.lru_cache(shutil.which)  # Every line names the same programs and flags.
    for place, key, entry in _lines(folder / "wav.scp", encoding):
        if not entry:
            raise ValueError(f"{place}: recording {key} needs a path or a command")
        if entry.endswith("|"):
            command = entry[:-1].rstrip()
            yield Source("command", key, place, command, _files_of(command, which), external=True)
        else:
            path = _find_audio(entry, folder, place)
            yield replace(Source.of_file(key, path), place=f"{place}: {path}")


def _find_audio(entry: str, folder: Path, place: str) -> Path:
    """Kaldi starts a relative path at the folder that its scripts run in, two above `folder`."""
    bases = (Path.cwd(), folder, folder.parent, folder.parent.parent)
    # A copy from another system may have changed how the accents in a file's name are composed.
    for forms in ([entry], [normalize(entry), unicodedata.normalize("NFD", entry)]):
        paths = dict.fromkeys(base / form for base in bases for form in forms)
        if path := only_file(paths, f"{place}: {entry}", "write the absolute path"):
            return path
    return bases[0] / entry


def _files_of(command: str, which: Callable[[str], str | None]) -> list[str]:
    """The files and programs that a command names, so that a cache notices when they change."""
    try:
        words = shlex.split(command)
    except ValueError:
        return []  # The shell will say what is wrong with it.
    found = (word if os.path.isfile(word) else which(word) for word in words)
    return [path for path in found if path]


def _segments(folder: Path, encoding: str | None) -> Iterator[tuple[str, Utterance] | str]:
    spans, used = Table(), Table()
    for place, key, rest in _lines(folder / "segments", encoding):
        span = _parse_segment(place, split_fields(rest))
        if earlier := spans.get(key):
            yield given_twice("segment", key, place, earlier[0][0])
        else:
            spans.add(key, [place, key, *span])
    for utterance in read_transcripts(folder / "text", encoding):
        if rows := spans.get(utterance.id):
            recording, start, end, channel = rows[0][2:]
            used.add(utterance.id, None)
            yield recording, utterance._replace(start=start, end=end, channel=channel)
        else:
            yield f"{utterance.place}: utterance {utterance.id} has no line in 'segments'"
    for place, key, *_ in spans:
        if not used.get(key):
            yield f"{place}: segment {key} has no line in 'text'"


def _parse_segment(place: str, fields: list[str]) -> tuple[str, float, float | None, int | None]:
    numbers = [n for n in map(parse_number, fields[1:]) if n is not None and math.isfinite(n)]
    if len(fields) not in (3, 4) or len(numbers) != len(fields) - 1:
        raise ValueError(f"{place}: expected UTTERANCE RECORDING START END [CHANNEL], in seconds")
    start, end, *channel = numbers
    if channel and not channel[0].is_integer():
        raise ValueError(f"{place}: the channel {fields[3]} is not a whole number")
    # An end of -1 is that of the recording.
    recording = normalize(fields[0])
    return recording, start, None if end == -1 else end, int(channel[0]) if channel else None
