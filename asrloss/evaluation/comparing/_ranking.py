"""The figures of each run, their order, and what a reader must know about them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from asrloss._text import normalize
from asrloss.decoding._error_rate import interval
from asrloss.evaluation.comparing._runs import Run, Utterance
from asrloss.evaluation.comparing._significance import LEVEL, paired_p_value

Measure = Literal["ter", "wer"]
MEASURES: dict[Measure, str] = {"ter": "token errors", "wer": "word errors"}


@dataclass(frozen=True)
class Row:
    """One run's figures, which are the columns of the CSV file. None where there is none yet."""

    run: str
    criterion: str
    rank: int | None
    finished: bool
    epoch: int
    epochs: int
    train_objective: float | None
    dev_objective: float | None
    train_dropped: int | None
    dev_dropped: int | None
    test_dropped: int | None
    dev_ter: float | None
    ter: float | None
    ter_low: float | None
    ter_high: float | None
    wer: float | None
    wer_low: float | None
    wer_high: float | None
    ranked_by: Measure
    behind_best: float | None
    p_value: float | None
    significant: bool | None
    seconds_per_step: float | None
    loss_time_share: float | None
    folder: str


class Comparison:
    """Runs from best to worst: by word errors if every finished one has them, else by token errors.

    Unfinished runs follow, by their latest token errors on the dev set.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        finished = [run for run in runs if run.results]
        has_words = finished and all(_rate(run, "wer") is not None for run in finished)
        self.measure: Measure = "wer" if has_words else "ter"
        self.runs = sorted(runs, key=self._order)
        self.finished = self.runs[: len(finished)]

    def _order(self, run: Run) -> tuple[bool, float]:
        dev = run.epochs[-1].dev if run.epochs else None
        rate = _rate(run, self.measure) if run.results else dev.ter if dev else None
        return run.results is None, math.inf if rate is None else rate

    @cached_property
    def rows(self) -> list[Row]:
        return [self._row(run) for run in self.runs]

    def _row(self, run: Run) -> Row:
        last = run.epochs[-1] if run.epochs else None
        dev = last.dev if last else None
        seconds = sum(epoch.seconds for epoch in run.epochs)
        in_loss = sum(epoch.seconds * epoch.loss_time_share for epoch in run.epochs)
        rates: dict[str, Any] = {}
        for measure in MEASURES:
            bounds = interval(*_counts(run, measure)) if run.utterances else (None, None)
            rates[measure] = _rate(run, measure)
            rates[f"{measure}_low"], rates[f"{measure}_high"] = bounds
        best, place = self.runs[0], self._order(run)
        p_value = None if run is best else self.p_value(run, best)
        return Row(
            run=run.name,
            criterion=str(run.settings["criterion"]),
            rank=1 + sum(self._order(o) < place for o in self.finished) if run.results else None,
            finished=run.results is not None,
            epoch=last.epoch if last else 0,
            epochs=run.settings["epochs"],
            train_objective=last.objective if last else None,
            dev_objective=dev.objective if dev else None,
            train_dropped=last.dropped if last else None,
            dev_dropped=dev.dropped if dev else None,
            test_dropped=run.results.test.dropped if run.results else None,
            dev_ter=dev.ter if dev else None,
            **rates,
            ranked_by=self.measure,
            behind_best=self.difference(run, best) if run.results else None,
            p_value=p_value,
            significant=None if p_value is None else p_value < LEVEL,
            seconds_per_step=seconds / last.step if last and last.step else None,
            loss_time_share=in_loss / seconds if seconds else None,
            folder=str(run.folder),
        )

    def difference(self, first: Run, second: Run) -> float:
        """In percentage points, for two finished runs."""
        return self._order(first)[1] - self._order(second)[1]

    def p_value(self, first: Run, second: Run) -> float | None:
        """None unless both runs kept their errors, in the same units, on the same utterances."""
        if not first.utterances or _transcripts(first) != _transcripts(second):
            return None
        if self.measure == "ter" and first.settings["units.type"] != second.settings["units.type"]:
            return None
        return paired_p_value(_counts(first, self.measure)[0], _counts(second, self.measure)[0])

    def differing_settings(self) -> dict[str, list[Any]]:
        """Each run's value of every key on which they disagree."""
        keys = dict.fromkeys(key for run in self.runs for key in run.settings if key != "out")
        values = {key: [run.settings.get(key) for run in self.runs] for key in keys}
        return {key: each for key, each in values.items() if each.count(each[0]) < len(each)}

    def disagreements(self) -> list[list[tuple[Run, Utterance]]]:
        """The test utterances that runs decode differently, the widest gap in word errors first."""
        heard: dict[tuple[str, str], list[tuple[Run, Utterance]]] = {}
        for run in self.finished:
            for utterance in run.utterances:
                key = utterance.id, normalize(utterance.reference)
                heard.setdefault(key, []).append((run, utterance))

        def gap(group: list[tuple[Run, Utterance]]) -> int:
            errors = [utterance.word_errors for _, utterance in group]
            return max(errors) - min(errors)

        groups = [g for g in heard.values() if len({normalize(u.hypothesis) for _, u in g}) > 1]
        return sorted(groups, key=gap, reverse=True)

    def notes(self) -> Iterator[str]:
        yield (
            "Objectives of different criteria are not on one scale, so runs are ranked by "
            f"{MEASURES[self.measure]} on the test set."
        )
        if any(run.utterances for run in self.runs):
            yield (
                "Intervals (95%) and p-values allow for the choice of test utterances, "
                "not of the seed."
            )
        if names := [run.name for run in self.runs if not run.results]:
            yield f"Still running or stopped, and so not ranked: {', '.join(names)}."
        if names := [run.name for run in self.finished if not run.utterances]:
            yield f"No errors by utterance, and so no interval or p-value: {', '.join(names)}."
        if not _same_test_set(self.finished):
            yield "The test sets differ: these error rates cannot be compared."
        if len({run.settings["units.type"] for run in self.runs}) > 1:
            yield "The units differ: these token errors cannot be compared."
        elif _same_test_set(self.finished):
            for split, totals in (("Test", _test_tokens), ("Dev", _dev_tokens)):
                counts = [(run.name, count) for run in self.runs for count in totals(run)]
                if len({count for _, count in counts}) > 1:
                    listed = ", ".join(f"{name} {count}" for name, count in counts)
                    yield (
                        f"{split} token errors are counted over different numbers of tokens "
                        f"({listed}): these rates cannot be compared."
                    )


def _test_tokens(run: Run) -> list[int]:
    if run.utterances:
        return [sum(utterance.tokens for utterance in run.utterances)]
    return [run.results.test.tokens] if run.results and run.results.test.tokens else []


def _dev_tokens(run: Run) -> list[int]:
    return [epoch.dev.tokens for epoch in run.epochs[-1:] if epoch.dev and epoch.dev.tokens]


def _counts(run: Run, measure: Measure) -> tuple[list[int], list[int]]:
    """The errors and the length of each test utterance."""
    if measure == "wer":
        return [u.word_errors for u in run.utterances], [u.words for u in run.utterances]
    return [u.token_errors for u in run.utterances], [u.tokens for u in run.utterances]


def _rate(run: Run, measure: Measure) -> float | None:
    if run.utterances:
        errors, lengths = _counts(run, measure)
        return 100 * sum(errors) / max(1, sum(lengths))
    if run.results is None:
        return None
    return run.results.wer if measure == "wer" else run.results.test.ter


def _transcripts(run: Run) -> list[tuple[str, str]]:
    return [(utterance.id, normalize(utterance.reference)) for utterance in run.utterances]


def _same_test_set(runs: Sequence[Run]) -> bool:
    """By the transcripts where all runs kept them, and else by the splits' names and size."""
    if all(run.utterances for run in runs):
        return all(_transcripts(run) == _transcripts(runs[0]) for run in runs)
    sets = {(str(r.settings["data.test"]), r.results.test.utterances) for r in runs if r.results}
    return len(sets) == 1
