"""The `asrloss` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

import asrloss
from asrloss.cli._check import check


@click.group()
@click.version_option(asrloss.__version__, prog_name="asrloss")
def main() -> None:
    """Sequence losses for speech recognition: CTC, ASG and LF-MMI."""


main.add_command(check)


@main.command()
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def train(config: str, overrides: tuple[str, ...]) -> None:
    """Train and test a model on a corpus in LibriSpeech's layout.

    CONFIG is a YAML file or the name of a shipped one, such as an4. Each KEY=VALUE overrides it.
    The main keys are corpus, out, criterion (ctc, asg or lfmmi) and epochs.

    \b
    asrloss train an4 corpus=data/an4 criterion=lfmmi optimizer.lr=1e-3
    """
    with _recipes_extra():
        from asrloss.training._config_file import load_config
        from asrloss.training._run import train as run
    with _user_errors():
        run(load_config(config, overrides), click.echo)


@main.command()
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where the corpus and the runs go. By default, a new folder under exp/.",
)
def demo(out: Path | None) -> None:
    """Compare the criteria on a small synthetic corpus; downloads nothing."""
    with _recipes_extra():
        from asrloss.training._demo import run_demo
    with _user_errors():
        runs = run_demo(out, click.echo)
    _print_comparison(runs)


def _print_comparison(runs: list[dict[str, Any]]) -> None:
    row = "{:<9}  {:>12}  {:>15}  {:>7}  {:>7}  {:>12}".format
    click.echo("Synthetic speech, tested on held-out voices:\n")
    click.echo(
        row("criterion", "token errors", "train objective", "dropped", "seconds", "time in loss")
    )
    for run in runs:
        last = run["train"]
        cells = f"{run['ter']:.2f}%", f"{last['objective']:.4f}", last["dropped"]
        times = f"{run['seconds']:.1f}", f"{last['loss_time_share']:.0%}"
        click.echo(row(run["criterion"], *cells, *times))
    click.echo("\nObjectives of different criteria are not on one scale: compare the token errors.")


@contextmanager
def _recipes_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"this command needs the `recipes` extra ({error}).\n"
            "Install asrloss with it: pip install 'asrloss[recipes]', "
            "or in a checkout pip install '.[recipes]'"
        ) from None


@contextmanager
def _user_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # As after `| head`; click ends quietly.
        raise
    except (ValueError, OSError, FloatingPointError) as error:
        raise click.ClickException(str(error)) from None
