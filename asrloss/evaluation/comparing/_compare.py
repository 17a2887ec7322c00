"""From folders of runs to a table and the files of a comparison."""

import re
from collections.abc import Sequence
from pathlib import Path

from asrloss._files import atomic_write, check_free
from asrloss.evaluation.comparing._ranking import Comparison
from asrloss.evaluation.comparing._report import report_html
from asrloss.evaluation.comparing._runs import find_runs, read_runs
from asrloss.evaluation.comparing._tables import (
    as_text,
    error_table,
    runs_csv,
    training_table,
    utterances_csv,
    visible,
)
from asrloss.training._run_folder import DEFAULT_ROOT, fresh_folder

REPORT = "report.html"
_WRITERS = {REPORT: report_html, "comparison.csv": runs_csv, "utterances.csv": utterances_csv}
# What each of them has near its start.
_SIGNS = {
    REPORT: rb'<!doctype html>.*<meta name="generator" content="asrloss ',
    "comparison.csv": rb"run,criterion,rank,finished,epoch,epochs,",
    "utterances.csv": rb"run,id,reference,hypothesis,words,word_errors,",
}


def check_comparison(out: Path, option: str) -> None:
    """Only the files of an earlier comparison may be replaced."""

    def is_ours(path: Path) -> bool:
        if not path.is_file():
            return False
        with open(path, "rb") as file:
            return bool(re.match(rb"\s*" + _SIGNS[path.name], file.read(1024), re.DOTALL))

    check_free((out / name for name in _WRITERS if not is_ours(out / name)), option)


def compare(paths: Sequence[Path], out: Path | None) -> str:
    """Write the files in `out`, by default a new folder, and return the text to print."""
    if out is not None:
        check_comparison(out, "--out")
    folders, others = find_runs(paths)
    comparison = Comparison(read_runs(folders))
    files = {name: write(comparison) for name, write in _WRITERS.items()}
    out = out or fresh_folder(DEFAULT_ROOT / "comparison")
    out.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        with atomic_write(out / name) as file:
            file.write(text.encode(errors="backslashreplace"))

    lines = list(comparison.notes())
    if others:
        lines.append(f"Left out, holding no run: {', '.join(map(str, others))}.")
    lines.append(f"Report: {out / REPORT}, with {' and '.join(list(files)[1:])} beside it")
    tables = [as_text(table(comparison)) for table in (error_table, training_table)]
    return "\n\n".join([*tables, "\n".join(map(visible, lines))])
