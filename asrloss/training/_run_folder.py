"""The folder of a run, and the text files in it."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from asrloss._arguments import check_format
from asrloss._files import PARTIAL, atomic_write, check_free, locked, writing
from asrloss.training._config import Config, flatten
from asrloss.training._config_file import dump_config, dump_settings, load_config
from asrloss.training._stored import read_checkpoint

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
RESULTS = "results.json"
CHECKPOINT = "checkpoint.pt"
LAST = "last.pt"
SEARCH = "search.pt"
EVENTS = "tensorboard"
LOCK = ".asrloss-lock"
TEST = "test"  # The folder of the decoded test set.
# In that, and in a folder of `asrloss decode`.
UTTERANCES = "utterances.jsonl"
SUMMARY = "summary.json"
HYPOTHESES = "hypotheses.txt"
TIMES = "hypotheses.ctm"
ERRORS = "errors.txt"
# Of metrics, results and a decoded set. In version 1, `tokens` is the length of the pronunciations
# closest to the hypotheses, and intervals are the bootstrap's.
FIGURES_VERSION = 2
# Each file of a run, and one that the run writes before it. Without that, it is somebody else's.
_WRITTEN_AFTER = {
    METRICS: CONFIG,
    LAST: CONFIG,
    CHECKPOINT: METRICS,
    SEARCH: CHECKPOINT,
    **{f"{TEST}/{name}": SEARCH for name in (HYPOTHESES, TIMES, UTTERANCES, ERRORS, SUMMARY)},
}
_METRICS_START = b'{"version": '
# What may differ when a run is resumed: keys, and whole sections.
FREE_ON_RESUME = {
    *("name", "out", "cache", "resume", "device", "encoding", "checkpoint", "log", "decode"),
    *("data.workers", "data.store_features", "data.allow_commands"),
    *("data.download", "data.download_url", "optimizer.accumulate"),
}


def fresh_folder(path: Path) -> Path:
    """Create `path`, or the first of `path-2`, `path-3`, ... that does not exist."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder, numbers = path, itertools.count(2)
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        folder = path.with_name(f"{path.name}-{next(numbers)}")


def output_folder(out: Path | None, name: str) -> Path:
    """Create `out` if need be, or without one a new folder under exp/."""
    folder = out or fresh_folder(Path("exp", name))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def epoch_checkpoint(folder: Path, epoch: int) -> Path:
    return folder / f"epoch-{epoch}.pt"


def checkpoints_of(folder: Path) -> list[Path]:
    """The checkpoints that `checkpoint.keep` asked for, oldest first."""
    names = (re.fullmatch(r"epoch-([1-9][0-9]*)\.pt", path.name) for path in folder.glob("*.pt"))
    return [epoch_checkpoint(folder, n) for n in sorted(int(name[1]) for name in names if name)]


def latest_checkpoint(folder: Path) -> Path | None:
    """The final weights of a run, or else the last that it saved."""
    return next((folder / name for name in (CHECKPOINT, LAST) if (folder / name).exists()), None)


def check_out(config: Config) -> dict[str, Any] | None:
    """Refuse a folder where a run would replace others' files. Gives a finished run's results."""
    out = config.out
    if out is None:
        return None
    if out.exists() and not out.is_dir():
        raise ValueError(f"out={out} is a file, not a folder")
    if (out / CONFIG).exists():
        if not config.resume:
            advice = "add resume=true to go on with it"
            raise ValueError(
                f"{out} already holds {CONFIG}; choose another out=, "
                f"or {'remove that run' if (out / RESULTS).exists() else advice}"
            )
        check_same(load_config(out / CONFIG), config)
        if (out / RESULTS).exists():
            return read_record((out / RESULTS).read_bytes(), str(out / RESULTS), "test")
    paths = [out / name for name, earlier in _WRITTEN_AFTER.items() if not (out / earlier).exists()]
    kept = range(1, config.epochs + 1)[::-1][: config.checkpoint.keep]
    paths += [epoch_checkpoint(out, epoch) for epoch in kept if not _has_saved(out, epoch)]
    paths += [out / name for name in (CONFIG, RESULTS) if not (out / CONFIG).exists()]
    if config.log.tensorboard and not (out / EVENTS).is_dir():
        paths.append(out / EVENTS)
    check_free(paths, "out=")
    return None


def _has_saved(folder: Path, epoch: int) -> bool:
    """Whether the file of that epoch is one that the folder's run saved, and no copy of another."""
    with suppress(OSError, ValueError):
        saved = read_checkpoint(epoch_checkpoint(folder, epoch))
        return saved["epoch"] == epoch and not saved["training"] and (folder / METRICS).exists()
    return False


def read_record(text: bytes, source: str, *keys: str) -> dict[str, Any]:
    """The JSON object that a run wrote, known by some of its keys."""
    refusal = f"{source} is damaged, or no run wrote it"
    try:
        record = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{refusal}: it is not JSON ({error})") from None
    if not (isinstance(record, dict) and {"version", *keys} <= record.keys()):
        raise ValueError(refusal)
    check_format(f"record ({source})", record, FIGURES_VERSION)
    return record


def check_same(saved: Config, config: Config) -> None:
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
    out = config.out or output_folder(None, f"{config.name}-{config.criterion}").resolve()
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(out / LOCK, wait=False))
        except BlockingIOError:
            raise ValueError(f"another process is training in {out}") from None
        check_out(config)
        saved = config.model_copy(update={"out": out, "resume": False})
        if not (out / CONFIG).exists() or _is_as_dumped((out / CONFIG).read_bytes()):
            with atomic_write(out / CONFIG) as file:
                file.write(dump_config(saved).encode())
        yield saved
        (out / LOCK).unlink()  # Only now: `RESULTS` keeps every other process out.


def _is_as_dumped(text: bytes) -> bool:
    """False for a config that the user wrote, or gave comments or another layout."""
    with suppress(ValueError, yaml.YAMLError):
        settings = yaml.safe_load(text)
        return "resume" in settings and dump_settings(settings).encode() == text
    return False


def append_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    with writing(folder / METRICS), open(folder / METRICS, "a", encoding="utf-8") as file:
        file.write(json.dumps({"version": FIGURES_VERSION, **metrics}) + "\n")
        file.flush()
        os.fsync(file.fileno())  # A checkpoint that comes after this line relies on it.


def rewind_metrics(folder: Path, epochs: int) -> dict[str, Any]:
    """Drop the lines that a resumed run will write again. Gives the last that stays, if any."""
    path = folder / METRICS
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    # A kill or a crash may have left the last line unfinished, or as zeros.
    if lines[epochs:] and _METRICS_START.startswith(lines[-1].strip(b"\0")[: len(_METRICS_START)]):
        lines.pop()
    records = [read_record(s, f"{path}, line {n}", "epoch") for n, s in enumerate(lines, 1)]
    if len(lines) < epochs:
        raise ValueError(f"{path} has {len(lines)} lines, but the checkpoint is of epoch {epochs}")
    if path.exists():
        with atomic_write(path) as file:
            file.writelines(lines[:epochs])
    last = records[epochs - 1] if epochs else {}
    return {key: value for key, value in last.items() if key != "version"}


def write_results(folder: Path, results: dict[str, Any]) -> None:
    """Mark the run as finished, and remove what only served to resume it."""
    with atomic_write(folder / RESULTS) as file:
        file.write(json.dumps({"version": FIGURES_VERSION, **results}, indent=2).encode() + b"\n")
    for path in (folder / LAST, *folder.glob(f"*{PARTIAL}")):
        path.unlink(missing_ok=True)
