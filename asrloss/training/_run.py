"""One run, from a config to its results."""

import time
from collections.abc import Callable
from typing import Any

import torch
from lhotse.utils import fix_random_seed

import asrloss
from asrloss.training._config import Config
from asrloss.training._criteria import estimate_lm
from asrloss.training._data import batches, prepare_data, read_splits
from asrloss.training._evaluation import evaluate
from asrloss.training._recogniser import Recogniser
from asrloss.training._run_folder import CHECKPOINT, RESULTS, RunFolder, check_free
from asrloss.training._trainer import Trainer
from asrloss.training._units import build_lexicon, resolve_units

Report = Callable[[str], None]


def train(config: Config, report: Report) -> dict[str, Any]:
    """Prepare, train and test; `report` gets each line of progress. Returns the results."""
    start, cpu_start = time.perf_counter(), time.process_time()
    # What is quick to check comes first, and the folder last, so a mistake leaves no empty run.
    check_free(config.out)
    splits = read_splits(config)
    config = resolve_units(config)
    lexicon = build_lexicon(config, splits.values())
    data = prepare_data(config, splits)
    texts = (utterance.text for name in config.data.train for utterance in splits[name].utterances)
    lm = estimate_lm(config, lexicon, texts)
    folder = RunFolder(config)

    fix_random_seed(config.seed)
    recogniser = Recogniser(folder.config, lexicon, lm)
    parameters = sum(parameter.numel() for parameter in recogniser.parameters())
    report(
        f"Training {config.criterion} on {config.units.type} ({lexicon.num_tokens} tokens): "
        f"{len(data.train)} utterances an epoch, {parameters:,} parameters, in {folder.path}"
    )
    if data.skipped:
        report(f"Skipped {len(data.skipped)} utterances ({RESULTS} lists all): {data.skipped[0]}")

    trainer = Trainer(recogniser, data.train)
    for _ in range(config.epochs):
        metrics = trainer.run_epoch()
        dev = evaluate(recogniser, batches(data.dev, config)) if len(data.dev) else None
        folder.log({**metrics, "dev": dev})
        report(_progress_line(metrics, dev, config.epochs))
    recogniser.save(folder.path / CHECKPOINT, trainer.epoch, trainer.step)

    test = evaluate(recogniser, batches(data.test, config))
    results = {
        "ter": test["ter"],
        "criterion": config.criterion,
        "out": str(folder.path),
        "parameters": parameters,
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "train": metrics,
        "dev": dev,
        "test": test,
        "skipped": data.skipped,
        "build": {**asrloss.build_info(), "torch": torch.__version__},
    }
    folder.finish(results)
    report(
        f"Test token error rate {test['ter']:.2f}% ({test['token_errors']} in {test['tokens']}), "
        f"after {results['seconds']:.0f} s"
    )
    return results


def _progress_line(metrics: dict[str, Any], dev: dict[str, Any] | None, epochs: int) -> str:
    line = f"epoch {metrics['epoch']:>{len(str(epochs))}}/{epochs}"
    line += f"  objective {metrics['objective']:.4f}  dropped {metrics['dropped']}"
    if metrics["oov"]:
        line += f"  oov {metrics['oov']}"
    if dev is not None:
        line += f"  dev objective {dev['objective']:.4f}  dev ter {dev['ter']:5.2f}%"
    return f"{line}  {metrics['seconds']:.1f} s"
