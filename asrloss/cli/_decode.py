"""`asrloss decode`."""

from collections.abc import Callable
from pathlib import Path

import click

from asrloss.cli._errors import recipes_extra

COUNT = click.IntRange(min=1)


def inputs_and_out(command: Callable[..., None]) -> Callable[..., None]:
    """What `decode` and `align` both take."""
    metavar = "RUN... [AUDIO]... [KEY=VALUE]..."
    arguments = click.argument("arguments", nargs=-1, required=True, metavar=metavar)
    out = click.option(
        "--out",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="DIR",
        help="An empty or new folder for the results. By default, a new one under exp/.",
    )
    return arguments(out(command))


@click.command()
@inputs_and_out
@click.option("--nbest", type=COUNT, metavar="N", help="List the N best hypotheses.")
@click.option("--rank", type=COUNT, default=1, metavar="K", help="Take the K-th best hypothesis.")
@click.option("--frames", is_flag=True, help="List each frame's best label, blanks included.")
@click.option("--posteriors", is_flag=True, help="Save the log-posteriors.")
@click.option("--last", type=COUNT, metavar="N", help="Take each run's last N epochs.")
@click.option("--average", is_flag=True, help="Average the checkpoints' weights into one model.")
def decode(
    arguments: tuple[str, ...],
    out: Path | None,
    nbest: int | None,
    rank: int,
    frames: bool,
    posteriors: bool,
    last: int | None,
    average: bool,
) -> None:
    """Turn speech into words with a trained model, and count its errors.

    RUN is a run's folder or a .pt checkpoint; several form an ensemble. With no AUDIO files, the
    run's test set is decoded. Each KEY=VALUE overrides the run's config.

    \b
    asrloss decode exp/an4-ctc hello.wav
    asrloss decode exp/an4-ctc decode.lm=words.arpa data.test=dev --nbest 5
    """
    with recipes_extra():
        from asrloss.evaluation._decode import decode as run
        from asrloss.evaluation._inputs import Inputs
        from asrloss.evaluation._transcribe import Request
    inputs = Inputs.sort(arguments)
    request = Request(scored=not inputs.audio, rank=rank, nbest=nbest, frames=frames)
    run(inputs, request, out, click.echo, last=last, average=average, posteriors=posteriors)
