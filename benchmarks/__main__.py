"""The command line of the benchmark."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

import asrloss
from benchmarks import _alignment, _dense, _growth, _hlg, _memory, _search, _small, _speed
from benchmarks._options import (
    DATA,
    KINDS,
    THREADS,
    WORD_PIECES,
    WSJ_GRAPH,
    Options,
    Skipped,
    WrongResult,
)
from benchmarks._workloads import workloads

Report = Callable[[Options], Iterable[str]]

OTHERS: dict[str, Report] = {
    "ctc-small": _small.report,
    "growth": _growth.report,
    "hlg": _hlg.report,
    "dense": _dense.report,
    "search": _search.report,
    "align-hour": _alignment.report,
}
QUICK = (*workloads(), "ctc-small")
ALL = (*workloads(), *_memory.WORKLOADS, *OTHERS)


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice([*ALL, "all"]), metavar="[NAME]...")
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
@click.option(
    "--word-pieces",
    type=click.Path(dir_okay=False, path_type=Path),
    default=WORD_PIECES,
    show_default="../shared/data/formats/symbols/gtn_word_pieces_tokens_1000.txt",
    help="The 1,000 pieces of word-piece, one a line: those of gtn_applications.",
)
@click.option(
    "--text-folder",
    type=click.Path(file_okay=False, path_type=Path),
    default=DATA / "text",
    show_default="../shared/data/text",
    help="For hlg and search: holds cmudict-0.7b.gz, and train-clean-100.txt.gz with lines of "
    "`id TEXT`.",
)
@click.option(
    "--speech-folder",
    type=click.Path(file_okay=False, path_type=Path),
    default=DATA / "LibriSpeech/test-other",
    show_default="../shared/data/LibriSpeech/test-other",
    help="For search: audio and transcripts in the layout of LibriSpeech.",
)
@click.option(
    "--model-outputs",
    type=click.Path(dir_okay=False, path_type=Path),
    help="For search: a file that keeps the model's scores, which is read if it exists.",
)
def main(names: tuple[str, ...], **flags: Any) -> None:
    """Measure what is named, or else the workloads and ctc-small.

    The exit status is 1 if a result is wrong; a missed bar is only reported.
    """
    options = Options(**flags)
    torch.set_num_threads(THREADS)
    build = asrloss.build_info()
    click.echo(
        f"asrloss {build['version']}, {build['instruction_set']}, {build['threads']} threads, "
        f"torch {torch.__version__}, medians of {options.repeats}"
    )
    wrong = []
    for title, report in _reports(ALL if "all" in names else names or QUICK, options):
        click.echo(f"\n## {title}\n")
        try:
            for line in report(options):
                click.echo(line)
        except Skipped as reason:
            click.echo(f"Skipped {title}: {reason}.")
        except WrongResult as error:
            wrong.append(f"{title} is not reported in full: {error}")
    if wrong:
        raise click.ClickException("\n".join(wrong))


def _reports(names: Sequence[str], options: Options) -> Iterator[tuple[str, Report]]:
    table = workloads(options.wsj_graph, options.word_pieces)
    chosen = []
    for workload in (table[name] for name in names if name in table):
        graph = workload.shape.graph
        if graph is None or graph.is_file():
            chosen.append(workload)
        else:
            click.echo(f"Skipped {workload.name}: there is no file at {graph} (see --help).")
    if chosen:
        yield "speed", partial(_speed.report, chosen, table["ctc-bpe"], results=[])
    if large := [name for name in names if name in _memory.WORKLOADS]:
        yield "memory", partial(_memory.report, large)
    yield from ((name, report) for name, report in OTHERS.items() if name in names)


if __name__ == "__main__":
    main()
