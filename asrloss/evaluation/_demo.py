"""Every criterion on one synthetic corpus, through the ordinary trainer."""

from pathlib import Path

from asrloss._distributed import world_size
from asrloss._files import writing
from asrloss._section import absolute
from asrloss.data._synthesis import NOTICE, synthesise_corpus
from asrloss.evaluation.comparing._compare import compare
from asrloss.training._config_file import load_config, shipped_configs
from asrloss.training._run import Report, train
from asrloss.training._run_folder import DEFAULT_ROOT, fresh_folder

CRITERIA = ("ctc", "asg", "lfmmi")


def run_demo(out: Path | None, report: Report) -> None:
    """Ends with the comparison. An earlier demo's folders in `out` are left alone."""
    if world_size() > 1:
        raise ValueError("the demo runs in one process; start it without torchrun")
    out = absolute(out or fresh_folder(DEFAULT_ROOT / "demo"))
    corpus = fresh_folder(out / "corpus")
    report(f"Writing a speech-like corpus to {corpus}\n{NOTICE}")
    with writing(corpus):
        synthesise_corpus(corpus)
    runs = []
    for criterion in CRITERIA:
        run = fresh_folder(out / criterion)
        overrides = [f"corpus={corpus}", f"cache={out / 'cache'}", f"out={run}"]
        config = load_config(shipped_configs()["demo"], [*overrides, f"criterion={criterion}"])
        train(config, report)
        runs.append(run)
        report("")
    report("Synthetic speech, tested on held-out voices:\n")
    report(compare(runs, fresh_folder(out / "comparison")))
