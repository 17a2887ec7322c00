"""A comparison's figures as cells, for the terminal and the report, and as CSV."""

import csv
import dataclasses
import io
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from asrloss.evaluation.comparing._ranking import Comparison, Row
from asrloss.evaluation.comparing._significance import LEVEL

CSV_VERSION = 1
NOTHING = "-"
_UTTERANCE_COLUMNS = "id reference hypothesis words word_errors tokens token_errors".split()  # noqa: SIM905

Table = list[list[str]]  # The first row is the heading, and the first column the run.


def error_table(comparison: Comparison) -> Table:
    return [["run", "token errors (95%)", "word errors (95%)", "against the best"]] + [
        [
            row.run,
            _with_interval(row.ter, row.ter_low, row.ter_high),
            _with_interval(row.wer, row.wer_low, row.wer_high),
            "best" if row.finished and not place else verdict(row.behind_best, row.p_value),
        ]
        for place, row in enumerate(comparison.rows)
    ]


def training_table(comparison: Comparison) -> Table:
    heading = ["run", "criterion", "epoch", "train objective", "dev objective", "dev errors"]
    return [[*heading, "dropped", "ms/step", "in loss"]] + [
        [
            row.run,
            row.criterion,
            f"{row.epoch}/{row.epochs}",
            _cell(row.train_objective, "{:.4f}"),
            _cell(row.dev_objective, "{:.4f}"),
            _cell(row.dev_ter, "{:.2f}%"),
            _cell(row.train_dropped, "{}"),
            _cell(row.seconds_per_step and 1000 * row.seconds_per_step, "{:.1f}"),
            _cell(row.loss_time_share, "{:.1%}"),
        ]
        for row in comparison.rows
    ]


def verdict(difference: float | None, p_value: float | None) -> str:
    text = _cell(difference, "{:+.2f}")
    if p_value is None:
        return text
    chance = "p<0.001" if p_value < 0.001 else f"p={p_value:.3f}"
    return f"{text}, {'significant' if p_value < LEVEL else 'not significant'} ({chance})"


def _cell(value: float | None, form: str) -> str:
    return NOTHING if value is None else form.format(value)


def _with_interval(rate: float | None, low: float | None, high: float | None) -> str:
    return _cell(rate, "{:.2f}%") + ("" if low is None else f" ({low:.2f}-{high:.2f})")


def visible(text: str) -> str:
    """With control characters, and bytes of a file name that are no text, written as escapes."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)


def as_text(table: Table) -> str:
    rows = [[visible(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    )


def runs_csv(comparison: Comparison) -> str:
    heading = [field.name for field in dataclasses.fields(Row)]
    return _csv(heading, map(dataclasses.astuple, comparison.rows))


def utterances_csv(comparison: Comparison) -> str:
    rows = (
        [run.name, *(getattr(utterance, column) for column in _UTTERANCE_COLUMNS)]
        for run in comparison.runs
        for utterance in run.utterances
    )
    return _csv(["run", *_UTTERANCE_COLUMNS], rows)


def _csv(heading: list[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*heading, "version"])
    writer.writerows([*map(_inert, row), CSV_VERSION] for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula; an apostrophe keeps it text."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
