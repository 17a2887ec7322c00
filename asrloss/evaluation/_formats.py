"""The files of `decode` and `align`, and the times in them: JSON, CTM and Praat's TextGrid."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from asrloss._distributed import shared
from asrloss._files import atomic_write
from asrloss.data.corpora._audio import Origin

_DIGITS = 4
_SPACE = re.compile(r"[\x00-\x20]")
_NOT_IN_FILE_NAMES = re.compile(r'^\.|[\x00-\x1f/\\:*?"<>|%]')


def as_field(name: str) -> str:
    """An id as one field of a line: a space becomes `%20`."""
    return _SPACE.sub(lambda match: quote(match[0]), name)


def as_file_name(name: str) -> str:
    """An id as the name of a file that stays in its folder: a slash becomes `%2F`."""
    return _NOT_IN_FILE_NAMES.sub(lambda match: f"%{ord(match[0]):02X}", name)


def check_empty(out: Path | None) -> None:
    if shared(lambda: out is not None and out.is_dir() and any(out.iterdir())):
        raise ValueError(f"{out} is not empty; choose another --out")


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic_write(path) as file:
        file.writelines(f"{line}\n".encode(errors="surrogateescape") for line in lines)


def as_json(version: int, record: dict[str, Any], indent: int | None = None) -> str:
    return json.dumps({"version": version, **record}, indent=indent, ensure_ascii=False)


class Timed(NamedTuple):
    """A word or a token, with its times in seconds."""

    label: str
    start: float
    end: float
    confidence: float


class Place(NamedTuple):
    """An utterance in its recording. Its frame t starts at `first + t * shift` seconds."""

    origin: Origin
    first: float
    shift: float

    def timed(self, spans: Sequence[tuple[str, int, int, float]]) -> list[Timed]:
        """Times for (label, first frame, end frame, confidence), in order and apart.

        One frame of an ASG replabel can stand for several tokens. They get equal parts of it.
        """
        sharers = defaultdict(list)
        for i, (_, start, end, _) in enumerate(spans):
            for frame in {start, end - 1}:
                sharers[frame].append(i)

        def time(frame: int, i: int, side: int) -> float:
            at = frame + (sharers[frame].index(i) + side) / len(sharers[frame])
            seconds = max(self.first + at * self.shift, self.origin.start)
            return round(min(seconds, self.origin.end), _DIGITS)

        return [
            Timed(label, time(start, i, 0), time(end - 1, i, 1), confidence)
            for i, (label, start, end, confidence) in enumerate(spans)
        ]


def ctm_lines(utterances: Iterable[tuple[Origin, Sequence[Timed]]]) -> Iterator[str]:
    """`recording channel start duration label confidence`, in the order that sclite needs."""
    entries = sorted(
        (as_field(origin.recording), origin.channel + 1, start, end, label, confidence)
        for origin, timed in utterances
        for label, start, end, confidence in timed
    )
    for recording, channel, start, end, label, confidence in entries:
        times = f"{start:.3f} {round(end, 3) - round(start, 3):.3f}"
        yield f"{recording} {channel} {times} {as_field(label)} {confidence:.3f}"


Tiers = Mapping[str, Sequence[Timed]]  # Such as the words and the tokens.


def textgrid_lines(duration: float, utterances: Iterable[Tiers]) -> Iterator[str]:
    """Praat's long text format for a recording, from each utterance's intervals by tier.

    Intervals of one tier cannot overlap, so an utterance that overlaps another goes to further
    tiers, as `words 2`.
    """
    lanes: list[dict[str, list[Timed]]] = []
    for tiers in sorted(utterances, key=lambda tiers: _extent(tiers)[0]):
        free = next((lane for lane in lanes if _extent(lane)[1] <= _extent(tiers)[0]), None)
        if free is None:
            lanes.append(free := {})
        for name, intervals in tiers.items():
            free.setdefault(name, []).extend(intervals)
    named = [
        (f"{name} {number}" if number > 1 else name, intervals)
        for number, lane in enumerate(lanes, 1)
        for name, intervals in lane.items()
    ]
    duration = max([round(duration, _DIGITS), *(_extent(lane)[1] for lane in lanes)])
    yield from ('File type = "ooTextFile"', 'Object class = "TextGrid"', "")
    yield from ("xmin = 0", f"xmax = {duration}", "tiers? <exists>", f"size = {len(named)}")
    yield "item []:"
    for number, (name, intervals) in enumerate(named, 1):
        filled = list(_fill(intervals, duration))
        yield f"    item [{number}]:"
        yield '        class = "IntervalTier"'
        yield f"        name = {_quoted(name)}"
        yield from ("        xmin = 0", f"        xmax = {duration}")
        yield f"        intervals: size = {len(filled)}"
        for index, (text, start, end) in enumerate(filled, 1):
            yield f"        intervals [{index}]:"
            yield from (f"            xmin = {start}", f"            xmax = {end}")
            yield f"            text = {_quoted(text)}"


def _extent(tiers: Tiers) -> tuple[float, float]:
    used = [intervals for intervals in tiers.values() if intervals]
    return (
        min((intervals[0].start for intervals in used), default=0.0),
        max((intervals[-1].end for intervals in used), default=0.0),
    )


def _fill(intervals: Sequence[Timed], duration: float) -> Iterator[tuple[str, float, float]]:
    """A tier must cover the whole recording, so each gap is an interval with no text."""
    now = 0.0
    for label, start, end, _ in intervals:
        if start > now:
            yield "", now, start
        yield label, start, end
        now = end
    if duration > now:
        yield "", now, duration


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
