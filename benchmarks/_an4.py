"""Epochs of the AN4 recipe, taken with the trainer's batches and updates."""

import functools
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks._options import Skipped

CRITERIA = {"ctc": "CTC", "asg": "ASG", "lfmmi": "LF-MMI"}
WARM_UP_STEPS = 3


@dataclass
class Epoch:
    """Sums over its steps. The warm-up counts in `utterances` and `fallbacks` alone."""

    utterances: int = 0
    fallbacks: int = 0
    timed_steps: int = 0
    prepare_seconds: float = 0.0
    loss_seconds: float = 0.0
    seconds: float = 0.0


@functools.cache
def _epoch(run: Path, trained: bool) -> Epoch:
    from lhotse.utils import fix_random_seed

    from asrloss.data._batches import Batches, Job, plan_batches
    from asrloss.data._splits import prepare_data, read_splits
    from asrloss.training._recogniser import Recogniser
    from asrloss.training._update import Updater

    recogniser = Recogniser.load(run / "checkpoint.pt", ["device=cpu"])
    config = recogniser.config.model_copy(update={"cache": run.parent / "cache"})
    fix_random_seed(config.seed)
    if not trained:
        recogniser = Recogniser(config, recogniser.lexicon, recogniser.lm)
    cuts = prepare_data(config, read_splits(config)).train
    number = config.epochs if trained else 1
    plan, batches = plan_batches(cuts, config, number), Batches(cuts, config)
    updater, prepare = Updater(recogniser.train()), recogniser.objective.preparer()

    epoch = Epoch()
    for step, members in enumerate(plan):
        batch = batches[Job(members, seed=step)]
        progress = (number - 1 + (step + 0.5) / len(plan)) / config.epochs
        start = time.perf_counter()
        batch["targets"] = prepare(batch["supervisions"]["text"])
        prepared = time.perf_counter()
        stats = updater.add(batch, progress, last=True)
        updater.apply(progress)
        end, loss_seconds = time.perf_counter(), updater.loss_time.take()
        epoch.utterances += stats.totals.utterances
        epoch.fallbacks += stats.fallbacks
        if step >= min(WARM_UP_STEPS, len(plan) - 1):
            epoch.timed_steps += 1
            epoch.prepare_seconds += prepared - start
            epoch.loss_seconds += loss_seconds
            epoch.seconds += end - start
    return epoch


def epochs(runs: Path) -> Iterator[tuple[str, str, Epoch]]:
    """For each criterion, its run's first epoch from new weights, and its last from final ones."""
    for name in CRITERIA:
        if not (runs / f"an4-{name}/checkpoint.pt").is_file():
            raise Skipped(f"there is no finished run an4-{name} in {runs} (see --an4-runs)")
    for (name, title), trained in itertools.product(CRITERIA.items(), (False, True)):
        try:
            epoch = _epoch(runs / f"an4-{name}", trained)
        except ImportError as error:
            raise Skipped(f"it needs the recipes extra: {error}") from None
        yield title, "trained" if trained else "new", epoch
