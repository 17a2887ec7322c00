"""`asrloss compare`."""

from pathlib import Path

import click

from asrloss.cli._errors import recipes_extra


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where the report and the CSV files go. By default, a new folder under exp/.",
)
def compare(runs: tuple[Path, ...], out: Path | None) -> None:
    """Rank runs by their error rates, in a table, CSV and an HTML report.

    Each RUN is a folder that `asrloss train` wrote or is still writing, or a folder of such runs.

    \b
    asrloss compare exp/an4-ctc exp/an4-lfmmi --out exp/an4-report
    """
    with recipes_extra():
        from asrloss.evaluation.comparing._compare import compare as run
    click.echo(run(runs, out))
