"""The command line of the benchmark."""

import sys
from itertools import product
from pathlib import Path

import click
import torch

import asrloss
from benchmarks import _report
from benchmarks._measure import WrongResult, measure
from benchmarks._workloads import KINDS, THREADS, WSJ_GRAPH, workloads


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(workloads())))
@click.option("--scores", "kinds", multiple=True, type=click.Choice(KINDS), default=KINDS)
@click.option("--repeats", type=click.IntRange(1), default=7, help="Timed calls per contender.")
@click.option(
    "--memory/--no-memory",
    default=sys.platform == "linux",
    help="Measure peak memory in a fresh process (Linux only).",
)
@click.option("--float64/--no-float64", default=True, help="Check against float64 before timing.")
@click.option(
    "--wsj-graph",
    type=click.Path(dir_okay=False, path_type=Path),
    default=WSJ_GRAPH,
    show_default="../shared/data/formats/fst/wsj_lfmmi_den.txt.gz",
    help="The graph of den-wsj: the WSJ denominator of MarkovModels.jl as gzipped OpenFst text.",
)
def main(
    names: tuple[str, ...],
    kinds: tuple[str, ...],
    repeats: int,
    memory: bool,
    float64: bool,
    wsj_graph: Path,
) -> None:
    """Time forward plus backward in float32 on the named workloads, or on all.

    The exit status is 1 if a result is wrong; a missed bar is only reported.
    """
    torch.set_num_threads(THREADS)
    table = workloads(wsj_graph)
    chosen = []
    for name in names or table:
        graph = table[name].shape.graph
        if graph is None or graph.is_file():
            chosen.append(table[name])
        else:
            click.echo(f"Skipped {name}: there is no graph at {graph} (see --wsj-graph).")

    build = asrloss.build_info()
    click.echo(
        f"asrloss {build['version']}, {build['instruction_set']}, {build['threads']} threads, "
        f"torch {torch.__version__}, medians of {repeats}\n"
    )
    click.echo(_report.header())
    yardstick = table["ctc-bpe"].build("random")
    wrong = []
    for workload, kind in product(chosen, kinds):
        try:
            result = measure(
                workload, kind, yardstick, repeats=repeats, memory=memory, float64=float64
            )
        except WrongResult as error:
            wrong.append(f"{workload.name} on {kind} scores was not timed: {error}")
        else:
            click.echo(_report.row(workload, kind, result))
    click.echo("\n" + _report.notes(chosen))
    if wrong:
        raise click.ClickException("\n".join(wrong))


if __name__ == "__main__":
    main()
