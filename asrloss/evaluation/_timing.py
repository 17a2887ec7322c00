"""Spans of frames as times in a recording, and the files that hold times: CTM and TextGrid."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asrloss.evaluation._listing import as_field

_DIGITS = 4


class Timed(NamedTuple):
    """A word or a token, with its times in seconds."""

    label: str
    start: float
    end: float
    confidence: float


@dataclass(frozen=True)
class Place:
    """Where an utterance lies, in seconds. Frame t starts at `origin + t * shift`."""

    recording: str
    channel: int
    recording_duration: float
    start: float
    end: float
    origin: float
    shift: float

    def time(self, frame: float) -> float:
        return round(min(max(self.origin + frame * self.shift, self.start), self.end), _DIGITS)

    def timed(self, spans: Sequence[tuple[str, int, int, float]]) -> list[Timed]:
        """Times for (label, first frame, end frame, confidence), in order and apart.

        One frame of an ASG replabel can stand for several tokens. They get equal parts of it.
        """
        sharers = defaultdict(list)
        for i, (_, start, end, _) in enumerate(spans):
            for frame in {start, end - 1}:
                sharers[frame].append(i)

        def part(frame: int, i: int, side: int) -> float:
            return self.time(frame + (sharers[frame].index(i) + side) / len(sharers[frame]))

        return [
            Timed(label, part(start, i, 0), part(end - 1, i, 1), confidence)
            for i, (label, start, end, confidence) in enumerate(spans)
        ]


def ctm_lines(utterances: Iterable[tuple[Place, Sequence[Timed]]]) -> Iterator[str]:
    """`recording channel start duration label confidence`, in the order that sclite needs."""
    entries = sorted(
        (as_field(place.recording), place.channel + 1, each.start, each.end, each.label, each)
        for place, timed in utterances
        for each in timed
    )
    for recording, channel, start, end, label, each in entries:
        times = f"{start:.3f} {round(end, 3) - round(start, 3):.3f}"
        yield f"{recording} {channel} {times} {as_field(label)} {each.confidence:.3f}"


def textgrid_lines(
    duration: float, utterances: Iterable[dict[str, Sequence[Timed]]]
) -> Iterator[str]:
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


def _extent(tiers: dict[str, Sequence[Timed]] | dict[str, list[Timed]]) -> tuple[float, float]:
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
