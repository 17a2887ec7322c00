"""lhotse's manifests: cuts, or recordings with supervisions.

They are read as plain JSON, a line at a time, so that a fault has a line number, and so that what
would run a command is seen before lhotse is given it.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

from lhotse import Recording, SupervisionSegment
from lhotse.cut import Cut
from lhotse.cut.set import deserialize_cut

from asrloss._text import iter_lines, normalize, split_fields
from asrloss.training.corpora._split import Found, Source, Utterance, pair

Parsed = TypeVar("Parsed")
SUFFIXES = (".jsonl.gz", ".jsonl")


def read_cuts(path: Path) -> Iterator[Found]:
    return _parse_lines(path, "cut", _cut)


def read_recordings(recordings: Path, supervisions: Path) -> Iterator[Found]:
    return pair(
        _parse_lines(recordings, "recording", _recording),
        _parse_lines(supervisions, "supervision", _supervision),
    )


def utterance_ids(cut: Cut) -> list[str]:
    """A name for each supervision: its cut's, unless the cut holds several."""
    return [cut.id] if len(cut.supervisions) == 1 else [each.id for each in cut.supervisions]


def _parse_lines(path: Path, what: str, parse: Callable[[str, str], Parsed]) -> Iterator[Parsed]:
    for number, line in enumerate(iter_lines(path), 1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                yield parse(line, place)
            except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                raise ValueError(f"{place}: not a lhotse {what} in JSON ({cause})") from None


def _cut(line: str, place: str) -> Found:
    cut = deserialize_cut(json.loads(line))
    if not cut.has_recording:
        return f"{place}: cut {cut.id} has no recording to compute features from"
    if not cut.supervisions or any(each.text is None for each in cut.supervisions):
        return f"{place}: cut {cut.id} lacks a transcript"
    named = zip(utterance_ids(cut), cut.supervisions, strict=True)
    utterances = [Utterance(key, words_of(each), place) for key, each in named]
    return _source("cut", cut.id, line, place, utterances)


def _recording(line: str, place: str) -> Found:
    return _source("recording", Recording.from_dict(json.loads(line)).id, line, place, [])


def _supervision(line: str, place: str) -> tuple[str, Utterance] | str:
    each = SupervisionSegment.from_dict(json.loads(line))
    channels = each.channel if isinstance(each.channel, list) else [each.channel]
    if each.text is None:
        return f"{place}: supervision {each.id} lacks a transcript"
    if len(channels) != 1:
        return f"{place}: supervision {each.id} has {len(channels)} channels, not one"
    utterance = Utterance(each.id, words_of(each), place, each.start, each.end, channels[0])
    return normalize(each.recording_id), utterance


def words_of(supervision: SupervisionSegment) -> str:
    return " ".join(split_fields(supervision.text))


def _source(
    kind: Literal["recording", "cut"], key: str, line: str, place: str, utterances: list[Utterance]
) -> Source:
    manifest = json.loads(line)  # Again, since lhotse takes apart what it is given.
    audio = list(_audio_sources(manifest))
    files = [each["source"] for each in audio if each["type"] == "file"]
    external = len(files) < len(audio)
    return Source(kind, normalize(key), place, manifest, files, external, utterances)


def _audio_sources(value: Any) -> Iterator[dict[str, Any]]:
    """At any depth: mixed cuts and reverberation hold recordings of their own."""
    if isinstance(value, dict):
        if "type" in value and "source" in value:
            yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _audio_sources(item)
