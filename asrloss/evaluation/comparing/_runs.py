"""Reading what runs have written so far."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import yaml
from pydantic import BaseModel, NonNegativeInt, ValidationError

from asrloss.training._config import Config, flatten
from asrloss.training._run_folder import CONFIG, METRICS, RESULTS, SUMMARY, TEST, UTTERANCES


class Evaluation(BaseModel):
    objective: float
    utterances: int
    dropped: int
    ter: float
    tokens: int | None = None


class Epoch(BaseModel):
    version: Literal[1, 2]
    epoch: int
    step: int
    objective: float
    dropped: int
    seconds: float
    loss_time_share: float
    dev: Evaluation | None = None


class Progress(BaseModel):
    epoch: int = 0


class Results(BaseModel):
    version: Literal[1, 2]
    train: Progress = Progress()
    test: Evaluation
    wer: float | None = None


class Summary(BaseModel):
    utterances: NonNegativeInt


class Utterance(BaseModel):
    version: Literal[1, 2]
    id: str
    reference: str
    hypothesis: str
    words: NonNegativeInt
    word_errors: NonNegativeInt
    tokens: NonNegativeInt
    token_errors: NonNegativeInt


Record = TypeVar("Record", bound=BaseModel)


@dataclass(frozen=True, eq=False)
class Run:
    """A run's folder at one moment.

    Attributes:
        settings: by dotted key.
        results: None until the run has finished.
        utterances: the test set, sorted by id; empty if the run did not keep it.
    """

    name: str
    folder: Path
    settings: dict[str, Any]
    epochs: list[Epoch]
    results: Results | None
    utterances: list[Utterance]


def find_runs(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The runs that are, or lie directly in, `paths`; and the paths that hold none."""
    runs: dict[Path, Path] = {}
    others = []
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        found = [path] if _is_run(path) else sorted(filter(_is_run, path.glob("*")))
        for folder in found:
            runs.setdefault(folder.resolve(), Path(os.path.abspath(folder)))
        if not found:
            others.append(path)
    if not runs:
        raise ValueError(f"no run in {', '.join(map(str, paths))}: a run is a folder with {CONFIG}")
    return list(runs.values()), others


def _is_run(path: Path) -> bool:
    return (path / CONFIG).is_file()


def read_runs(folders: Sequence[Path]) -> list[Run]:
    return [_read_run(_name(folder, folders), folder) for folder in folders]


def _name(folder: Path, folders: Sequence[Path]) -> str:
    """The shortest end of its path that no other run has."""
    for size in range(1, len(folder.parts)):
        end = folder.parts[-size:]
        if sum(other.parts[-size:] == end for other in folders) == 1:
            return "/".join(end)
    return str(folder)


def _read_run(name: str, folder: Path) -> Run:
    # The results first: if they are there, all that the run writes before them is complete.
    path = folder / RESULTS
    results = _record(Results, path.read_bytes(), str(path)) if path.exists() else None
    epochs = {line.epoch: line for line in _records(Epoch, folder / METRICS, results is None)}
    utterances = list(_records(Utterance, folder / TEST / UTTERANCES, False)) if results else []
    settings = _read_settings(folder / CONFIG)
    # A file that lost whole lines is still JSON.
    if results and (folder / METRICS).exists() and len(epochs) < results.train.epoch:
        raise ValueError(f"{folder / METRICS} has {len(epochs)} of {results.train.epoch} epochs")
    if results and (folder / TEST / UTTERANCES).exists() and (folder / TEST / SUMMARY).exists():
        path = folder / TEST / SUMMARY
        size = _record(Summary, path.read_bytes(), str(path)).utterances
        if len(utterances) != size:
            raise ValueError(f"{folder / TEST / UTTERANCES} has {len(utterances)} of {size} lines")
    return Run(
        name,
        folder,
        settings,
        [epochs[number] for number in sorted(epochs)],
        results,
        sorted(utterances, key=lambda utterance: utterance.id),
    )


def _records(kind: type[Record], path: Path, growing: bool) -> Iterator[Record]:
    """The lines of a file, if there is one. A `growing` file may end in the middle of a line."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    for number, line in enumerate(lines, 1):
        if line.strip() and not (growing and number == len(lines) and _is_cut_short(line)):
            yield _record(kind, line, f"{path}, line {number}")


def _is_cut_short(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return True
    return False


def _record(kind: type[Record], text: bytes, source: str) -> Record:
    try:
        return kind.model_validate(json.loads(text))
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("version",) and first["type"] != "missing":
            problem = f"format version {first['input']!r}; this asrloss reads versions 1 and 2"
        else:
            problem = f"{'.'.join(map(str, first['loc'])) or 'the whole'}: {first['msg']}"
        raise ValueError(f"{source}: {problem}") from None
    except ValueError as error:
        raise ValueError(f"{source} is not JSON: {error}") from None


def _read_settings(path: Path) -> dict[str, Any]:
    """Not validated, since a run may use a criterion or a model that is not installed here.

    A key that is newer than the run has its default, which is how the run behaved.
    """
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path}: a config is a mapping of keys to values")
    defaults = Config.model_construct().model_dump(mode="json", warnings=False)
    return flatten(defaults) | flatten(settings)
