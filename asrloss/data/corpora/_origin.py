"""Where each utterance of a cut lies in its recording, noted before features replace the audio."""

from collections.abc import Iterator
from typing import NamedTuple

from lhotse import SupervisionSegment
from lhotse.cut import Cut, MixedCut, PaddingCut


class Origin(NamedTuple):
    """An utterance spans `start` to `end` of a recording, in which its cut begins at `offset`.

    All are in seconds. Padding can make `offset` negative.
    """

    recording: str
    channel: int
    recording_duration: float
    offset: float
    start: float
    end: float

    @classmethod
    def of(cls, supervision: SupervisionSegment) -> "Origin":
        return cls(*supervision.custom["origin"])

    def as_custom(self) -> dict[str, list]:
        return {"origin": list(self)}


def tracks_of(cut: Cut, at: float = 0.0) -> Iterator[tuple[Cut, float]]:
    """Each part of a recording that is heard in a cut, and the time in the cut when it begins."""
    if isinstance(cut, MixedCut):
        for track in cut.tracks:
            if not track.mute:
                yield from tracks_of(track.cut, at + track.offset)
    elif not isinstance(cut, PaddingCut):
        yield cut, at
