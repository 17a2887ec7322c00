"""The folder of a run, and the text files in it."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from asrloss.training._config import Config
from asrloss.training._config_file import dump_config

DEFAULT_ROOT = Path("exp")
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
RESULTS = "results.json"
CHECKPOINT = "checkpoint.pt"
METRICS_VERSION = 1
RESULTS_VERSION = 1


def fresh_folder(path: Path) -> Path:
    """Create `path`, or the first of `path-2`, `path-3`, ... that does not exist."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder, numbers = path, itertools.count(2)
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            folder = path.with_name(f"{path.name}-{next(numbers)}")
        else:
            return folder


def check_free(out: Path | None) -> None:
    """Refuse a folder in which a run would overwrite something."""
    if out is None:
        return
    if out.exists() and not out.is_dir():
        raise ValueError(f"out={out} is a file, not a folder")
    for name in (CONFIG, METRICS, RESULTS, CHECKPOINT):
        if (out / name).exists():
            raise ValueError(f"{out} already holds {name}; choose another out=, or remove that run")


class RunFolder:
    """Claims `config.out`, or by default a new folder under exp/, and saves the config there."""

    def __init__(self, config: Config) -> None:
        default = DEFAULT_ROOT / f"{config.name}-{config.criterion}"
        self.path = config.out or fresh_folder(default).resolve()
        self.config = config.model_copy(update={"out": self.path})
        check_free(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        # Exclusive creation: of two runs that start at once, only one gets the folder.
        with open(self.path / CONFIG, "x", encoding="utf-8") as file:
            file.write(dump_config(self.config))

    def log(self, metrics: dict[str, Any]) -> None:
        with open(self.path / METRICS, "a", encoding="utf-8") as file:
            file.write(json.dumps({"version": METRICS_VERSION, **metrics}) + "\n")

    def finish(self, results: dict[str, Any]) -> None:
        with atomic_write(self.path / RESULTS) as file:
            file.write(json.dumps({"version": RESULTS_VERSION, **results}, indent=2).encode())
            file.write(b"\n")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that appears at `path` whole or not at all."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
