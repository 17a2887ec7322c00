"""A comparison as one HTML page, which loads nothing and runs no script."""

import json
from typing import Any

import jinja2

import asrloss
from asrloss.evaluation.comparing._curves import curves, style
from asrloss.evaluation.comparing._ranking import MEASURES, Comparison
from asrloss.evaluation.comparing._tables import (
    NOTHING,
    Table,
    error_table,
    training_table,
    verdict,
    visible,
)

MAX_DISAGREEMENTS = 20


def report_html(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    runs = comparison.runs
    return environment.get_template("report.html").render(
        version=asrloss.__version__,
        runs=runs,
        styles=[style(place) for place in range(len(runs))],
        notes=list(comparison.notes()),
        measure=MEASURES[comparison.measure],
        errors=error_table(comparison),
        training=training_table(comparison),
        curves=curves(runs),
        pairs=_pairs(comparison),
        settings=_settings(comparison),
        disagreements=comparison.disagreements(),
        shown=MAX_DISAGREEMENTS,
    )


def _pairs(comparison: Comparison) -> Table:
    """Each finished run against each better one."""
    runs = comparison.finished
    return [["run", *(run.name for run in runs[:-1])]] + [
        [run.name]
        + [verdict(comparison.difference(run, o), comparison.p_value(run, o)) for o in runs[:place]]
        + [""] * (len(runs) - 1 - place)
        for place, run in enumerate(runs[1:], 1)
    ]


def _settings(comparison: Comparison) -> Table:
    return [["setting", *(run.name for run in comparison.runs)]] + [
        [key, *map(_setting, values)] for key, values in comparison.differing_settings().items()
    ]


def _setting(value: Any) -> str:
    if value is None:
        return NOTHING
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
