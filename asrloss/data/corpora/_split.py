"""A part of a corpus, whatever its layout. It waits on disk, so its size costs no memory."""

import itertools
import json
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple


class Utterance(NamedTuple):
    """`place` is where its transcript stands. By default it spans a whole one-channel recording."""

    id: str
    text: str
    place: str
    start: float = 0.0
    end: float | None = None
    channel: int | None = None


@dataclass(frozen=True)
class Source:
    """Some audio, not yet opened, and what is said in it.

    Attributes:
        kind: whether `audio` is a path, a shell command, or the manifest of a lhotse recording or
            cut. The utterances of a cut are its supervisions.
        id: the recording's or the cut's.
        place: what a message about the audio calls it.
        files: those that the audio comes from, as far as is known.
        external: whether reading it runs a command or reaches the network.
    """

    kind: Literal["file", "command", "recording", "cut"]
    id: str
    place: str
    audio: Any
    files: list[str]
    external: bool = False
    utterances: list[Utterance] = field(default_factory=list)

    @classmethod
    def of_file(cls, key: str, path: Path, *utterances: Utterance) -> "Source":
        return cls("file", key, str(path), str(path), [str(path)], utterances=list(utterances))


# What a reader yields: a source, or a message about something that it had to leave out.
Found = Source | str


class Table:
    """JSON values in order, also found by key, in a temporary file that goes when this does."""

    def __init__(self) -> None:
        # The garbage collector may close it from any thread.
        self._file = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._file.close)
        self._file.executescript("CREATE TABLE t (key TEXT, value TEXT); CREATE INDEX i ON t (key)")

    def add(self, key: str, value: Any) -> None:
        try:
            self._file.execute("INSERT INTO t VALUES (?, ?)", (ascii(key), json.dumps(value)))
        except sqlite3.OperationalError as error:
            raise OSError(
                f"a split's transcripts cannot be written to a temporary file ({error}); "
                "make room in /var/tmp, or name another folder with TMPDIR"
            ) from None

    def get(self, key: str) -> list[Any]:
        query = "SELECT value FROM t WHERE key = ? ORDER BY rowid"
        return [json.loads(value) for (value,) in self._file.execute(query, (ascii(key),))]

    def __iter__(self) -> Iterator[Any]:
        for (value,) in self._file.execute("SELECT value FROM t ORDER BY rowid"):
            yield json.loads(value)


class Split:
    """The usable sources that a reader found, and in `problems` a message for all the rest."""

    def __init__(self, path: Path, found: Iterable[Found]) -> None:
        self.path = path
        self.problems: list[str] = []
        self.size = 0
        self._sources, self._places = Table(), Table()
        for item in found:
            if isinstance(item, str):
                self.problems.append(item)
            else:
                self._add(item)

    def _add(self, source: Source) -> None:
        kept = []
        for utterance in source.utterances:
            if earlier := self._places.get(utterance.id):
                self.problems.append(
                    given_twice("utterance", utterance.id, utterance.place, *earlier)
                )
            else:
                self._places.add(utterance.id, utterance.place)
                kept.append(utterance)
        if kept:
            self._sources.add(source.id, vars(replace(source, utterances=kept)))
            self.size += len(kept)

    def __contains__(self, utterance_id: str) -> bool:
        return bool(self._places.get(utterance_id))

    def sources(self) -> Iterator[Source]:
        for fields in self._sources:
            utterances = list(itertools.starmap(Utterance, fields.pop("utterances")))
            yield Source(**fields, utterances=utterances)

    def utterances(self) -> Iterator[Utterance]:
        for source in self.sources():
            yield from source.utterances


def given_twice(what: str, key: str, place: str, earlier: str) -> str:
    return f"{place}: {what} {key} was already given at {earlier}"


def pair(
    recordings: Iterable[Found], utterances: Iterable[tuple[str, Utterance] | str]
) -> Iterator[Found]:
    """Give each recording the utterances that name it. Both may come in any order."""
    said, places = Table(), Table()
    for item in utterances:
        if isinstance(item, str):
            yield item
        else:
            said.add(item[0], item)
    for source in recordings:
        if isinstance(source, str):
            yield source
        elif earlier := places.get(source.id):
            yield given_twice("recording", source.id, source.place, *earlier)
        else:
            places.add(source.id, source.place)
            if rows := said.get(source.id):
                yield replace(source, utterances=[Utterance(*row) for _, row in rows])
            else:
                yield f"{source.place}: no transcript uses recording {source.id}"
    for key, row in said:
        if not places.get(key):
            utterance = Utterance(*row)
            yield f"{utterance.place}: utterance {utterance.id} has no recording {key}"
