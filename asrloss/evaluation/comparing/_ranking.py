"""The figures of each run, their order, and what a reader must know about them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from asrloss._text import normalize
from asrloss.decoding._error_rate import interval
from asrloss.evaluation.comparing._runs import Measure, Run, Utterance

MEASURES: dict[Measure, str] = {"ter": "token errors", "wer": "word errors"}
LEVEL = 0.05  # Of significance.


def paired_p_value(first: Sequence[int], second: Sequence[int]) -> float:
    """The exact two-sided permutation test on each utterance's errors.

    If the runs are equally good, each utterance's difference is as likely to have either sign. This
    is the chance that the totals then lie at least as far apart as they do.
    """
    differences = np.subtract(first, second)
    sizes = np.abs(differences[differences != 0])
    # chance[k]: that the differences which get a plus sign add up to k.
    chance = np.ones(1)
    for size in sizes:
        chance = (np.pad(chance, (0, size)) + np.pad(chance, (size, 0))) / 2
    gaps = np.abs(2 * np.arange(len(chance)) - sizes.sum())
    return min(1.0, float(chance[gaps >= abs(differences.sum())].sum()))


class Comparison:
    """Runs from best to worst: by word errors if every finished one has them, else by token errors.

    Unfinished runs follow, by their latest token errors on the dev set.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        finished = [run for run in runs if run.rate("ter") is not None]
        has_words = finished and all(run.rate("wer") is not None for run in finished)
        self.measure: Measure = "wer" if has_words else "ter"
        self.runs = sorted(runs, key=self._order)
        self.finished = self.runs[: len(finished)]
        self.rows = [self._row(run) for run in self.runs]

    def _order(self, run: Run) -> tuple[bool, float]:
        rate = run.rate(self.measure) if run.results else run.dev.ter if run.dev else None
        return run.results is None, math.inf if rate is None else rate

    def _row(self, run: Run) -> dict[str, Any]:
        """A run's line of the CSV file. A figure is None where there is none yet."""
        last, dev, results = run.last, run.dev, run.results
        seconds = sum(epoch.seconds for epoch in run.epochs)
        in_loss = sum(epoch.seconds * epoch.loss_time_share for epoch in run.epochs)
        rates: dict[str, float | None] = {}
        for measure in MEASURES:
            low, high = interval(*run.counts(measure)) if run.utterances else (None, None)
            rates |= {measure: run.rate(measure), f"{measure}_low": low, f"{measure}_high": high}
        best, place = self.runs[0], self._order(run)
        p_value = None if run is best else self.p_value(run, best)
        rank = 1 + sum(self._order(other) < place for other in self.finished)
        return {
            "run": run.name,
            "criterion": str(run.settings["criterion"]),
            "rank": rank if run in self.finished else None,
            "finished": results is not None,
            "epoch": last.epoch if last else 0,
            "epochs": run.settings["epochs"],
            "train_objective": last and last.objective,
            "dev_objective": dev and dev.objective,
            "train_dropped": last and last.dropped,
            "dev_dropped": dev and dev.dropped,
            "test_dropped": results and results.test.dropped,
            "dev_ter": dev and dev.ter,
            **rates,
            "ranked_by": self.measure,
            "behind_best": self.difference(run, best) if run in self.finished else None,
            "p_value": p_value,
            "significant": None if p_value is None else p_value < LEVEL,
            "seconds_per_step": seconds / last.step if last and last.step else None,
            "loss_time_share": in_loss / seconds if seconds else None,
            "folder": str(run.folder),
        }

    def difference(self, first: Run, second: Run) -> float:
        """In percentage points, for two finished runs."""
        return self._order(first)[1] - self._order(second)[1]

    def p_value(self, first: Run, second: Run) -> float | None:
        """None unless both runs kept their errors, in the same units, on the same utterances."""
        if not first.utterances or first.transcripts() != second.transcripts():
            return None
        if self.measure == "ter" and first.settings["units.type"] != second.settings["units.type"]:
            return None
        return paired_p_value(first.counts(self.measure)[0], second.counts(self.measure)[0])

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
        if names := [run.name for run in self.runs if run.results and run not in self.finished]:
            yield f"With a criterion that cannot decode, and so not ranked: {', '.join(names)}."
        if names := [run.name for run in self.finished if not run.utterances]:
            yield f"No errors by utterance, and so no interval or p-value: {', '.join(names)}."
        if not _same_test_set(self.finished):
            yield "The test sets differ: these error rates cannot be compared."
        if len({run.settings["units.type"] for run in self.runs}) > 1:
            yield "The units differ: these token errors cannot be compared."
        elif _same_test_set(self.finished):
            for split in ("test", "dev"):
                counts = {run.name: count for run in self.runs if (count := run.tokens(split))}
                if len(set(counts.values())) > 1:
                    listed = ", ".join(f"{name} {count}" for name, count in counts.items())
                    yield (
                        f"{split.capitalize()} token errors are counted over different numbers of "
                        f"tokens ({listed}): these rates cannot be compared."
                    )


def _same_test_set(runs: Sequence[Run]) -> bool:
    """By the transcripts where all runs kept them, and else by the splits' names and size."""
    if all(run.utterances for run in runs):
        return all(run.transcripts() == runs[0].transcripts() for run in runs)
    sets = {(str(r.settings["data.test"]), r.results.test.utterances) for r in runs if r.results}
    return len(sets) == 1
