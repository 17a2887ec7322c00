"""`asrloss check`: prints the build, and checks every criterion on this machine."""

import click
import torch

from asrloss import build_info
from asrloss.checking._suite import run_checks


@click.command()
def check() -> None:
    """Check every criterion's gradients on this machine.

    Each is compared with finite differences in float64, then in float32 with float64, on scores
    of extreme range too. The exit status is 1 if any check fails.
    """
    build = build_info()
    click.echo(f"asrloss {build['version']}, torch {torch.__version__}")
    available = ", ".join(build["instruction_sets"])
    click.echo(f"instruction set: {build['instruction_set']} (this machine runs {available})")
    click.echo(f"threads: {build['threads']} ({'OpenMP' if build['openmp'] else 'no OpenMP'})")
    click.echo(f"CUDA: {'built' if build['cuda'] else 'not built'}")

    click.echo(f"\n{'':28}{'result':8}float32 gradient error")
    failed = []
    for outcome in run_checks():
        if outcome.failures:
            failed.append(outcome.subject)
            click.echo(f"{outcome.subject:28}{click.style('FAILED', fg='red')}")
            for failure in outcome.failures:
                click.echo(f"  {failure}")
        else:
            click.echo(f"{outcome.subject:28}{'ok':8}{outcome.gradient_error:.1e}")
    if failed:
        raise click.ClickException(f"checks failed for: {'; '.join(failed)}")
    click.echo("\nAll checks passed.")
