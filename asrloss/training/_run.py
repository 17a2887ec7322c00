"""One run, from a config to its results. Under `torchrun` every rank goes through all of it."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lhotse.utils import fix_random_seed

import asrloss
from asrloss._distributed import choose_device, is_main, shared, world_size
from asrloss.data._batches import Batches, Job, batches, progress
from asrloss.data._cache import Cuts
from asrloss.data._splits import Data, prepare_data, read_splits, texts_of
from asrloss.data._units import build_lexicon, resolve_units
from asrloss.evaluation._final import FinalTest, final_lines
from asrloss.training._config import Config
from asrloss.training._criteria import estimate_lm
from asrloss.training._evaluation import evaluate
from asrloss.training._recogniser import Recogniser, read_checkpoint
from asrloss.training._resuming import check_resumable
from asrloss.training._run_folder import (
    CHECKPOINT,
    LAST,
    RESULTS,
    append_metrics,
    check_out,
    claim_folder,
    epoch_checkpoint,
    latest_checkpoint,
    rewind_metrics,
    write_results,
)
from asrloss.training._tensorboard import Board
from asrloss.training._trainer import Trainer

Report = Callable[[str], None]


def train(config: Config, report: Report) -> dict[str, Any]:
    """Prepare, train and test; `report` gets each line of progress. Returns the results."""
    clock = _Clock()
    report = report if is_main() else lambda line: None
    # What is quick to check comes first, and the folder last, so a mistake leaves no empty run.
    device = choose_device(config.device)
    config = resolve_units(config)
    if finished := shared(lambda: check_out(config)):
        report(f"The run in {config.out} is finished already")
        return finished
    splits = read_splits(config)
    training_splits = [splits[name] for name in config.data.train]
    lexicon = build_lexicon(config, splits)
    lm = estimate_lm(config, lexicon, texts_of(training_splits))
    fix_random_seed(config.seed)
    recogniser = Recogniser(config, lexicon, lm).to(device)
    if checkpoint := shared(lambda: _initial_weights(config)):
        recogniser.start_from(checkpoint)
    final_test = FinalTest(recogniser, texts_of(training_splits))
    data = prepare_data(config, splits)

    with ExitStack() as stack:
        recogniser.config = config = shared(lambda: stack.enter_context(claim_folder(config)))
        folder = Path(str(config.out))
        parameters = sum(parameter.numel() for parameter in recogniser.parameters())
        processes = f", {world_size()} processes" if world_size() > 1 else ""
        report(
            f"Training {config.criterion} on {config.units.type} ({lexicon.num_tokens} tokens): "
            f"{data.train.num_utterances} utterances an epoch, {parameters:,} parameters"
            f"{processes}, in {folder}"
        )
        if data.skipped:
            report(
                f"Skipped {len(data.skipped)} utterances ({RESULTS} lists all): {data.skipped[0]}"
            )
        metrics = _fit(recogniser, data, folder, clock, report)

        test = final_test(
            progress(data.dev, config, "choosing weights") if data.dev else None,
            progress(data.test, config, "decoding"),
            folder if is_main() else None,
        )
        results = {
            **test,
            "criterion": config.criterion,
            "out": str(folder),
            "parameters": parameters,
            **clock.read(),
            "train": {key: value for key, value in metrics.items() if key != "dev"},
            "dev": metrics["dev"],
            "skipped": data.skipped,
            "device": device.type,
            "processes": world_size(),
            "build": {**asrloss.build_info(), "torch": torch.__version__},
        }
        shared(lambda: write_results(folder, results))
    report(f"Tested after {results['seconds']:.0f} s. {final_lines(results)}")
    return results


def _initial_weights(config: Config) -> dict[str, Any] | None:
    if config.init is None or (config.out and latest_checkpoint(config.out)):
        return None
    path = latest_checkpoint(config.init) if config.init.is_dir() else config.init
    if path is None:
        raise ValueError(f"init={config.init} holds no checkpoint")
    return read_checkpoint(path)


class _Clock:
    """A run's time in this process, and `earlier` that up to the checkpoint it resumed from."""

    def __init__(self) -> None:
        self._start = self._now()
        self.earlier = dict.fromkeys(self._start, 0.0)

    @staticmethod
    def _now() -> dict[str, float]:
        return {"seconds": time.perf_counter(), "cpu_seconds": time.process_time()}

    def read(self) -> dict[str, float]:
        return {key: self.earlier[key] + now - self._start[key] for key, now in self._now().items()}


def _fit(
    recogniser: Recogniser, data: Data, folder: Path, clock: _Clock, report: Report
) -> dict[str, Any]:
    """Train from the folder's checkpoint, if any, to the last epoch. Gives that one's metrics."""
    config = recogniser.config
    state = _resume(recogniser, data.train, folder, report)
    metrics = shared(lambda: rewind_metrics(folder, recogniser.epoch))
    is_shown = is_main() and config.log.tensorboard
    with closing(Board(folder if is_shown else None, recogniser.step)) as board:
        trainer = Trainer(recogniser, data.train, board)
        if state is not None:
            clock.earlier = state["time"]
            if "optimizer" in state:
                trainer.load_state_dict(state)

        def so_far() -> dict[str, Any]:
            return {"time": clock.read(), "digests": data.train.digests}

        def save_last() -> None:
            trainer.check_weights()
            state = {**trainer.state_dict(), **so_far()}
            shared(lambda: recogniser.save(folder / LAST, state))

        sample = Batches(data.dev or data.train, config)[Job(np.array([0]))]
        while recogniser.epoch < config.epochs:
            metrics = trainer.run_epoch(save_last)
            metrics["dev"] = evaluate(recogniser, batches(data.dev, config)) if data.dev else None
            board.add_epoch(recogniser, metrics, sample)
            report(_progress_line(metrics, config.epochs))
            # Each file before the next, so that no checkpoint is ahead of what it relies on.
            if is_main():
                append_metrics(folder, metrics)
                if recogniser.epoch > config.epochs - config.checkpoint.keep:
                    recogniser.save(epoch_checkpoint(folder, recogniser.epoch))
            if recogniser.epoch == config.epochs:
                shared(lambda: recogniser.save(folder / CHECKPOINT, so_far()))
            elif config.checkpoint.every is None:
                save_last()
    return metrics


def _resume(
    recogniser: Recogniser, cuts: Cuts, folder: Path, report: Report
) -> dict[str, Any] | None:
    """Load the latest weights, and give the rest of their checkpoint. Only one rank reads it."""
    path = shared(lambda: latest_checkpoint(folder))
    if path is None:
        return None
    checkpoint = shared(lambda: read_checkpoint(path))
    check_resumable(checkpoint, recogniser, cuts)
    recogniser.load_weights(checkpoint)
    report(f"Resuming after step {recogniser.step}")
    return checkpoint.get("training")


def _progress_line(metrics: dict[str, Any], epochs: int) -> str:
    line = f"epoch {metrics['epoch']:>{len(str(epochs))}}/{epochs}"
    line += f"  objective {metrics['objective']:.4f}  dropped {metrics['dropped']}"
    if metrics["oov"]:
        line += f"  oov {metrics['oov']}"
    if dev := metrics["dev"]:
        line += f"  dev objective {dev['objective']:.4f}  dev ter {dev['ter']:5.2f}%"
    return f"{line}  {metrics['seconds']:.1f} s"
