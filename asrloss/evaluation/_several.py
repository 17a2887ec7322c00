"""A config that names several criteria: a run for each, and their comparison."""

from asrloss._distributed import is_main, shared
from asrloss.data._units import resolve_units
from asrloss.evaluation.comparing._compare import check_comparison, compare
from asrloss.training._config import Config
from asrloss.training._run import Report, train
from asrloss.training._run_folder import CONFIG, DEFAULT_ROOT, check_out, fresh_folder


def train_each(config: Config, report: Report) -> None:
    """The runs differ in `criterion` and `out` alone, so they share the seed and the data order."""
    config.check_plugins()
    if len(config.criteria) == 1:
        train(config, report)
        return
    config = resolve_units(config)
    out = config.out or shared(lambda: fresh_folder(DEFAULT_ROOT / config.name).resolve())
    if out.is_file() or (out / CONFIG).exists():
        raise ValueError(f"out={out} must be a folder for several runs, not a file or a run")
    runs = [
        config.model_copy(update={"criterion": name, "out": out / name}) for name in config.criteria
    ]
    try:
        shared(lambda: [check_out(run) for run in runs])  # Now, and not after hours of training.
        shared(lambda: check_comparison(out, "out="))
        for run in runs:
            train(run, report)
            if is_main():
                report("")
    finally:
        if config.out is None and is_main() and not any(out.iterdir()):
            out.rmdir()
    if is_main():
        report(compare([out / name for name in config.criteria], out))
