"""The `asrloss` command. Each subcommand imports its work late, since that takes seconds."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import asrloss
from asrloss._distributed import is_main
from asrloss.cli._check import check
from asrloss.cli._errors import Commands, recipes_extra

_COUNT = click.IntRange(min=1)
_inputs = click.argument(
    "arguments", nargs=-1, required=True, metavar="RUN... [AUDIO]... [KEY=VALUE]..."
)


def _out(meaning: str) -> Callable[..., Any]:
    folder = click.Path(file_okay=False, path_type=Path)
    return click.option("--out", type=folder, metavar="DIR", help=meaning)


_results = _out("An empty or new folder for the results. By default, a new one under exp/.")


def _say(line: str) -> None:
    """Print once, however many ranks there are."""
    if is_main():
        click.echo(line)


@click.group(cls=Commands, commands=[check])
@click.version_option(asrloss.__version__, prog_name="asrloss")
def main() -> None:
    """Sequence losses for speech recognition: CTC, ASG and LF-MMI."""


@main.command()
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def train(config: str, overrides: tuple[str, ...]) -> None:
    """Train and test a model on a corpus.

    CONFIG is a YAML file or the name of a shipped one, such as an4. Each KEY=VALUE overrides it.
    The main keys are corpus, out, epochs and criterion: ctc, asg, lfmmi, torch-ctc, mix and more.
    Several criteria are trained in turn, with one seed and one data order, and then compared.

    \b
    asrloss train an4 corpus=data/an4 criterion=lfmmi optimizer.lr=1e-3
    asrloss train an4 corpus=data/an4 criterion=ctc,asg,lfmmi out=exp/three
    """
    with recipes_extra():
        from asrloss.evaluation._experiment import run_experiment
        from asrloss.training._config_file import load_config
    run_experiment(load_config(config, overrides), _say)


@main.command()
@_out("Where the corpus and the runs go. By default, a new folder under exp/.")
def demo(out: Path | None) -> None:
    """Compare the criteria on a small synthetic corpus; downloads nothing."""
    with recipes_extra():
        from asrloss.evaluation._experiment import run_demo
    run_demo(out, _say)


@main.command()
@_inputs
@_results
@click.option("--nbest", type=_COUNT, metavar="N", help="List the N best hypotheses.")
@click.option("--rank", type=_COUNT, default=1, metavar="K", help="Take the K-th best hypothesis.")
@click.option("--frames", is_flag=True, help="List each frame's best label, blanks included.")
@click.option("--posteriors", is_flag=True, help="Save the log-posteriors.")
@click.option("--last", type=_COUNT, metavar="N", help="Take each run's last N epochs.")
@click.option("--average", is_flag=True, help="Average the checkpoints' weights into one model.")
def decode(arguments: tuple[str, ...], out: Path | None, **options: Any) -> None:
    """Turn speech into words with a trained model, and count its errors.

    RUN is a run's folder or a .pt checkpoint; several form an ensemble. With no AUDIO files, the
    run's test set is decoded. Each KEY=VALUE overrides the run's config.

    \b
    asrloss decode exp/an4-ctc hello.wav
    asrloss decode exp/an4-ctc decode.lm=words.arpa data.test=dev --nbest 5
    """
    with recipes_extra():
        from asrloss.evaluation._decode import Inputs, Options, run_decoding
    run_decoding(Inputs(arguments), Options(**options), out, _say)


@main.command()
@_inputs
@_results
@click.option("--text", metavar="WORDS", help="The transcript of a single audio file.")
@click.option(
    "--plot",
    is_flag=True,
    help="Draw each utterance's posteriors, and its word boundaries over the spectrogram.",
)
def align(arguments: tuple[str, ...], out: Path | None, text: str | None, plot: bool) -> None:
    """Find the times of a transcript's words and tokens, as CTM and Praat TextGrid.

    RUN is a run's folder or a .pt checkpoint. With no AUDIO files, the run's test set is aligned.
    The transcript of NAME.wav is in NAME.txt or NAME.lab. Each KEY=VALUE overrides the run's
    config.

    \b
    asrloss align exp/an4-ctc data.test=train
    asrloss align exp/an4-ctc yes.wav --text YES --plot
    """
    with recipes_extra():
        from asrloss.evaluation._align import Inputs, run_alignment
    run_alignment(Inputs(arguments), text, plot, out, _say)


@main.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", type=click.Path(path_type=Path))
@_out("Where the report and the CSV files go. By default, a new folder under exp/.")
def compare(runs: tuple[Path, ...], out: Path | None) -> None:
    """Rank runs by their error rates, in a table, CSV and an HTML report.

    Each RUN is a folder that `asrloss train` wrote or is still writing, or a folder of such runs.

    \b
    asrloss compare exp/an4-ctc exp/an4-lfmmi --out exp/an4-report
    """
    with recipes_extra():
        from asrloss.evaluation.comparing._report import compare_runs
    click.echo(compare_runs(runs, out))
