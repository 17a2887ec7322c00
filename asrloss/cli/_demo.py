"""`asrloss demo`."""

from pathlib import Path

import click

from asrloss.cli._errors import recipes_extra


@click.command()
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where the corpus and the runs go. By default, a new folder under exp/.",
)
def demo(out: Path | None) -> None:
    """Compare the criteria on a small synthetic corpus; downloads nothing."""
    with recipes_extra():
        from asrloss.evaluation._demo import run_demo
    run_demo(out, click.echo)
