"""The command line of the benchmark."""

import platform
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

import asrloss
from benchmarks import (
    _alignment,
    _chart,
    _dense,
    _fallbacks,
    _float64,
    _floors,
    _growth,
    _head,
    _hlg,
    _host,
    _memory,
    _page,
    _search,
    _search_limits,
    _small,
    _speed,
    _step_share,
    _transducers,
    files,
)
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

OTHERS: dict[str, Callable[[Options], Iterable[str]]] = {
    "ctc-small": _small.report,
    "host": _host.report,
    "ctc-head": _head.report,
    "growth": _growth.report,
    "float64": _float64.report,
    "fallbacks": _fallbacks.report,
    "step-share": _step_share.report,
    "hlg": _hlg.report,
    "dense": _dense.report,
    "search": _search.report,
    "search-peers": _search.report_peers,
    "search-flat": _search_limits.report_flat,
    "search-hour": _search_limits.report_hour,
    "align-hour": _alignment.report,
    "files": files.report,
}
GROUPS = {"speed": [*workloads()], "memory": [*_memory.WORKLOADS]}
GROUPS["transducers"] = [*_transducers.TARGETS]
GROUPS["all"] = [*GROUPS["speed"], *GROUPS["transducers"], *GROUPS["memory"], *OTHERS]


@click.command(context_settings={"show_default": True})
@click.argument(
    "names", nargs=-1, type=click.Choice([*GROUPS["all"], *GROUPS]), metavar="[NAME]..."
)
@click.option("--scores", "kinds", multiple=True, type=click.Choice(KINDS), default=KINDS)
@click.option("--repeats", type=click.IntRange(1), default=7, help="Timed calls per contender.")
@click.option(
    "--memory/--no-memory",
    default=sys.platform == "linux",
    help="Measure peak memory in a fresh process (Linux only).",
)
@click.option(
    "--budget",
    type=click.IntRange(1),
    metavar="MB",
    help="Run under this workspace budget; see asrloss.set_workspace_budget.",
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
    help="For hlg, search and fallbacks: holds cmudict-0.7b.gz, and train-clean-100.txt.gz with "
    "lines of `id TEXT`.",
)
@click.option(
    "--speech-folder",
    type=click.Path(file_okay=False, path_type=Path),
    default=DATA / "LibriSpeech/test-other",
    show_default="../shared/data/LibriSpeech/test-other",
    help="For search and fallbacks: audio and transcripts in the layout of LibriSpeech.",
)
@click.option(
    "--model-outputs",
    type=click.Path(dir_okay=False, path_type=Path),
    help="For search and fallbacks: a file that keeps wav2vec2's scores, read if it exists.",
)
@click.option(
    "--an4-runs",
    type=click.Path(file_okay=False, path_type=Path),
    default="exp",
    help="For fallbacks and step-share: holds the runs an4-ctc, an4-asg and an4-lfmmi of "
    "recipes/an4. Features are kept in its folder cache.",
)
@click.option(
    "--update-page",
    is_flag=True,
    help="Put each complete table into docs/benchmarks.md, and with speed draw its chart.",
)
def main(names: tuple[str, ...], budget: int | None, update_page: bool, **flags: Any) -> None:
    """Measure what is named, or else speed and ctc-small. docs/benchmarks.md tells how.

    \b
    speed       ctc-char ctc-bpe ctc-large ctc-long asg mmi-bigram den-wsj
                mmi-bpe word-piece conv, and their floors
    ctc-small   one utterance of 50 frames, against torch
    host        the host's time and launches in a call on a GPU; needs none
    transducers rnnt-logits rnnt-joint rnnt-pruned
    memory      den-large mmi-pieces
    ctc-head    the output layer with CTC: plain, from_logits and Projected
    growth      ten times the frames, the batch and the arcs
    float64     float64 scores and decode, beside float32
    fallbacks   their rate on the outputs of real models
    step-share  the loss's share of a training step on AN4
    hlg         building a decoding graph
    dense       intersect_dense against graph_score
    search      decoding a pretrained model's scores
    search-peers  the same against pyctcdecode and flashlight-text
    search-flat   decoding a new model's scores over 5,000 pieces
    search-hour   the memory of a stream over an hour
    align-hour  aligning an hour of frames
    files       reading large and runaway files
    all         all of these

    The exit status is 1 if a result is wrong; a missed bar is only reported.
    """
    options = Options(**flags)
    is_whole = options.kinds == KINDS and options.memory and options.float64
    if update_page and (budget or not is_whole):
        raise click.UsageError(
            "--update-page needs both kinds of scores, --memory and --float64, and no --budget"
        )
    names = names or ("speed", "ctc-small")
    chosen = {each for name in names for each in GROUPS.get(name, [name])}
    torch.set_num_threads(THREADS)
    asrloss.set_workspace_budget(budget and budget * 10**6)
    setting = _setting(options)
    click.echo(setting)

    wrong = []
    results: list[_speed.Result] = []
    tables = {}
    for title, report, complete in _reports(chosen, options, results):
        click.echo(f"\n## {title}\n")
        lines = []
        try:
            for line in report():
                click.echo(line)
                lines.append(line)
        except Skipped as reason:
            click.echo(f"Skipped {title}: {reason}.")
        except WrongResult as error:
            wrong.append(f"{title} is not reported in full: {error}")
        else:
            if complete:
                tables[title] = "\n".join(lines)
    if update_page:
        _update_page(tables, setting, results)
    if wrong:
        raise click.ClickException("\n".join(wrong))


def _setting(options: Options) -> str:
    build, cpus = asrloss.build_info(), Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.+)", cpus.read_text()) if cpus.is_file() else []
    return (
        f"asrloss {build['version']} and torch {torch.__version__}, on {build['threads']} threads "
        f"of {models[0] if models else platform.machine()} with {build['instruction_set']}; "
        f"medians of {options.repeats}."
    )


def _reports(
    names: set[str], options: Options, results: list[_speed.Result]
) -> Iterator[tuple[str, Callable[[], Iterable[str]], bool]]:
    """Each table's title, its lines, and whether it has all its rows. `results` gets filled."""
    table = workloads(options.wsj_graph, options.word_pieces)
    chosen = []
    for workload in (each for name, each in table.items() if name in names):
        graph = workload.shape.graph
        if graph is None or graph.is_file():
            chosen.append(workload)
        else:
            click.echo(f"Skipped {workload.name}: there is no file at {graph} (see --help).")
    if chosen:
        speed = partial(_speed.report, chosen, table["ctc-bpe"], options, results)
        yield "speed", speed, len(chosen) == len(table)
        yield "floors", partial(_floors.report, results), len(results) == len(KINDS) * len(table)
    for title, rows in (("transducers", _transducers.report), ("memory", _memory.report)):
        if named := [name for name in GROUPS[title] if name in names]:
            yield title, partial(rows, named, options), named == GROUPS[title]
    for name, report in OTHERS.items():
        if name in names:
            yield name, partial(report, options), True


def _update_page(tables: dict[str, str], setting: str, results: list[_speed.Result]) -> None:
    if "speed" in tables:
        tables = {"setting": setting, **tables}
        try:
            _chart.draw(results, _page.PAGE.with_suffix(".svg"))
        except Skipped as reason:
            click.echo(f"\nSkipped the chart: {reason}.")
    for title, text in tables.items():
        _page.replace_section(_page.PAGE, title, text)
    click.echo(f"\nUpdated in {_page.PAGE}: {', '.join(tables) or 'nothing'}.")


if __name__ == "__main__":
    main()
