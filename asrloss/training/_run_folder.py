"""The folder of a run, and the text files in it."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from asrloss.training._config import Config, flatten
from asrloss.training._config_file import dump_config, load_config
from asrloss.training._files import atomic_write, locked

DEFAULT_ROOT = Path("exp")
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
RESULTS = "results.json"
CHECKPOINT = "checkpoint.pt"
LAST = "last.pt"
LOCK = ".lock"
TEST = "test"  # The folder of the decoded test set.
# In that, and in a folder of `asrloss decode`.
UTTERANCES = "utterances.jsonl"
SUMMARY = "summary.json"
# Of metrics, results and a decoded set. In version 1, `tokens` is the length of the pronunciations
# closest to the hypotheses, and intervals are the bootstrap's.
FIGURES_VERSION = 2
# What may differ when a run is resumed: keys, and whole sections.
FREE_ON_RESUME = {
    *("name", "out", "cache", "resume", "device", "checkpoint", "log", "decode"),
    *("data.workers", "data.store_features", "data.allow_commands"),
    *("data.download", "data.download_url", "optimizer.accumulate"),
}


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


def epoch_checkpoint(folder: Path, epoch: int) -> Path:
    return folder / f"epoch-{epoch}.pt"


def checkpoints_of(folder: Path) -> list[Path]:
    """The checkpoints that `checkpoint.keep` asked for, oldest first."""
    numbers = [path.stem.removeprefix("epoch-") for path in folder.glob("epoch-*.pt")]
    return [epoch_checkpoint(folder, n) for n in sorted(map(int, filter(str.isdecimal, numbers)))]


def latest_checkpoint(folder: Path) -> Path | None:
    """The final weights of a run, or else the last that it saved."""
    return next((folder / name for name in (CHECKPOINT, LAST) if (folder / name).exists()), None)


def check_out(config: Config) -> dict[str, Any] | None:
    """Refuse a folder in which the run would overwrite another. Gives a finished run's results."""
    out = config.out
    if out is None:
        return None
    if out.exists() and not out.is_dir():
        raise ValueError(f"out={out} is a file, not a folder")
    if config.resume and (out / CONFIG).exists():
        _check_same(load_config(out / CONFIG), config)
        return json.loads((out / RESULTS).read_bytes()) if (out / RESULTS).exists() else None
    names = [CONFIG, METRICS, RESULTS, CHECKPOINT, LAST, *(p.name for p in checkpoints_of(out))]
    for name in names:
        if (out / name).exists():
            unfinished = name == CONFIG and not (out / RESULTS).exists()
            advice = "add resume=true to go on with it" if unfinished else "remove that run"
            raise ValueError(f"{out} already holds {name}; choose another out=, or {advice}")
    return None


def _check_same(saved: Config, config: Config) -> None:
    before, now = (flatten(each.model_dump(mode="json")) for each in (saved, config))
    for key in {**before, **now}:
        if before.get(key) != now.get(key) and not {key, key.split(".")[0]} & FREE_ON_RESUME:
            raise ValueError(
                f"{config.out} holds a run with {key}={before.get(key)}, "
                f"which cannot be resumed with {key}={now.get(key)}"
            )


@contextmanager
def claim_folder(config: Config) -> Iterator[Config]:
    """Take `config.out`, or by default a new folder under exp/, and save the config there.

    Gives the config as saved. Of two runs that want one folder, only one gets it.
    """
    out = config.out or fresh_folder(DEFAULT_ROOT / f"{config.name}-{config.criterion}").resolve()
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(out / LOCK, wait=False))
        except BlockingIOError:
            raise ValueError(f"another process is training in {out}") from None
        check_out(config)
        saved = config.model_copy(update={"out": out, "resume": False})
        with atomic_write(out / CONFIG) as file:
            file.write(dump_config(saved).encode())
        yield saved
        (out / LOCK).unlink()  # Only now: `RESULTS` keeps every other process out.


def append_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    with open(folder / METRICS, "a", encoding="utf-8") as file:
        file.write(json.dumps({"version": FIGURES_VERSION, **metrics}) + "\n")
        file.flush()
        os.fsync(file.fileno())  # A checkpoint that comes after this line relies on it.


def rewind_metrics(folder: Path, epochs: int) -> dict[str, Any]:
    """Drop the lines that a resumed run will write again. Gives the last that stays, if any."""
    path = folder / METRICS
    lines = path.read_bytes().splitlines(keepends=True)[:epochs] if path.exists() else []
    if len(lines) < epochs:
        raise ValueError(f"{path} has {len(lines)} lines, but the checkpoint is of epoch {epochs}")
    if path.exists():
        with atomic_write(path) as file:
            file.writelines(lines)
    last = json.loads(lines[-1]) if lines else {}
    return {key: value for key, value in last.items() if key != "version"}


def write_results(folder: Path, results: dict[str, Any]) -> None:
    """Mark the run as finished, and remove what only served to resume it."""
    with atomic_write(folder / RESULTS) as file:
        file.write(json.dumps({"version": FIGURES_VERSION, **results}, indent=2).encode() + b"\n")
    for path in (folder / LAST, *folder.glob("*.pt.partial")):
        path.unlink(missing_ok=True)
