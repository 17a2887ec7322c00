"""`asrloss align`."""

from pathlib import Path

import click

from asrloss.cli._decode import inputs_and_out
from asrloss.cli._errors import recipes_extra


@click.command()
@inputs_and_out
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
        from asrloss.evaluation._align import align as run
        from asrloss.evaluation._inputs import Inputs
    run(Inputs.sort(arguments), text, plot, out, click.echo)
