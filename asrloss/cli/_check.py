"""`asrloss check`: prints the build, and checks every criterion on this machine."""

import click
import torch

from asrloss import build_info
from asrloss.checking._suite import CPU, run_checks
from asrloss.engine._devices import find_gpu


@click.command()
@click.argument("criteria", nargs=-1)
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"]),
    help="Check only this one. By default, the CPU and then the current GPU, if there is one.",
)
def check(criteria: tuple[str, ...], device: str | None) -> None:
    """Check every built-in criterion on this machine, or only CRITERIA.

    Those are names, such as lfmmi, or your own classes, as module:Class. Gradients are compared
    with finite differences in float64, then in float32 with float64, on scores of extreme range
    too. Then come the other guarantees, such as that padding is never read. The exit status is 1
    if any check fails.
    """
    build = build_info()
    click.echo(f"asrloss {build['version']}, torch {torch.__version__}")
    available = ", ".join(build["instruction_sets"])
    click.echo(f"instruction set: {build['instruction_set']} (this machine runs {available})")
    click.echo(f"threads: {build['threads']} ({'OpenMP' if build['openmp'] else 'no OpenMP'})")
    cuda = f"built with {build['cuda_toolkit']} for {' '.join(build['cuda_architectures'])}"
    click.echo(f"CUDA: {cuda if build['cuda'] else 'not built'}")

    failed = [] if device == "cuda" else _check_on(CPU, "", criteria)
    if device != "cpu":
        gpu, name = current_gpu()
        if gpu is not None:
            failed += [f"{subject} on {gpu}" for subject in _check_on(gpu, name, criteria)]
        elif device == "cuda":
            raise click.ClickException(f"no GPU was checked: {name}")
        else:
            click.echo(f"\nNo GPU was checked: {name}.")
    if failed:
        raise click.ClickException(f"checks failed for: {'; '.join(failed)}")
    click.echo("\nAll checks passed.")


def current_gpu() -> tuple[torch.device | None, str]:
    """The device and its name, or else why there is none."""
    if not torch.cuda.is_available():
        return None, "torch sees none"
    device = torch.device("cuda", torch.cuda.current_device())
    if find_gpu(device) is None:
        return None, "the kernels cannot run there, for the reason in the warning"
    return device, torch.cuda.get_device_name(device)


def _check_on(device: torch.device, heading: str, criteria: tuple[str, ...]) -> list[str]:
    """Prints a table, and returns the subjects that failed."""
    click.echo(f"\n{heading:31} {'result':8}float32 gradient error")
    failed = []
    for outcome in run_checks(device, criteria):
        if outcome.failures:
            failed.append(outcome.title)
            click.echo(f"{outcome.title:31} {click.style('FAILED', fg='red')}")
            for error, checks in outcome.failures.items():
                click.echo(f"  {'; '.join(checks)}: {error}")
        else:
            click.echo(f"{outcome.title:31} {'ok':8}{outcome.gradient_error:.1e}")
    return failed
