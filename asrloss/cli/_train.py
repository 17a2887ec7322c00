"""`asrloss train`."""

import click

from asrloss.cli._errors import recipes_extra


@click.command()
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
        from asrloss.evaluation._several import train_each
        from asrloss.training._config_file import load_config
    train_each(load_config(config, overrides), click.echo)
