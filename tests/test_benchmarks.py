"""The benchmark still builds, checks and reports its workloads. Nothing here judges a time."""

import dataclasses
import functools
import gzip
import importlib
import json
import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from click.testing import CliRunner
from locations import ROOT

import asrloss

# Appended, so that the checkout cannot shadow an installed asrloss.
sys.path.append(str(ROOT))
command = importlib.import_module("benchmarks.__main__")
benchmarks = sys.modules["benchmarks"]
problems, workloads = benchmarks._problems, benchmarks._workloads
TEXT_FILES = (benchmarks._text.DICTIONARY, benchmarks._text.TRANSCRIPTS)
KINDS = ("random", "peaky")

GRAPH = "0 1 1 1 0.5\n0 2 2 2 1.0\n1 1 3 3 0.3\n1 2 2 2 1.2\n2 2 4 4 0.1\n2 1 1 1 2.0\n2 0.7\n"


@pytest.fixture
def small(tmp_path):
    graph = tmp_path / "graph.txt.gz"
    graph.write_bytes(gzip.compress(GRAPH.encode()))
    pieces = tmp_path / "pieces.txt"
    pieces.write_text("a\nb\nc\nab\nba\nbc\nabc\n")
    return {
        name: dataclasses.replace(each, shape=problems.Shape(2, 40, 7, (2, 2), each.shape.graph))
        for name, each in workloads.workloads(graph, pieces).items()
    }


@pytest.fixture
def run(monkeypatch, small, tmp_path):
    tiny = problems.Shape(3, 50, 7, (2, 2), states=60, arcs=120, ragged=False)
    for name in benchmarks._dense.SHAPES:
        monkeypatch.setitem(benchmarks._dense.SHAPES, name, tiny)
    for table in (benchmarks._memory.WORKLOADS, benchmarks._growth.BASES):
        for name, (builder, _, *rest) in table.items():
            monkeypatch.setitem(table, name, (builder, tiny, *rest))
    monkeypatch.setattr(
        benchmarks._transducers, "SIZE", benchmarks._transducers.Size(2, 20, 8, 64, 9)
    )
    monkeypatch.setattr(benchmarks._head, "SHAPE", problems.Shape(2, 20, 2000, (2, 2)))
    monkeypatch.setattr(benchmarks._small, "CALLS_IN_A_REPEAT", 1)
    monkeypatch.setattr(benchmarks._host, "CALLS_IN_A_REPEAT", 1)
    monkeypatch.setattr(benchmarks._host, "gpu_workloads", lambda graph: small)
    monkeypatch.setattr(benchmarks._float64, "workloads", lambda: small)
    monkeypatch.setattr(benchmarks._alignment, "FRAMES", 180)
    monkeypatch.setattr(benchmarks._alignment, "TOKENS", 50)
    monkeypatch.setattr(benchmarks._floors, "MATRIX_SIZE", 8)
    monkeypatch.setitem(command.OTHERS, "files", lambda options: [])
    monkeypatch.setattr(command, "workloads", lambda *files: small)
    threads = torch.get_num_threads()
    options = ["--repeats=1", "--no-memory", f"--text-folder={tmp_path}", f"--an4-runs={tmp_path}"]
    yield lambda *names: CliRunner().invoke(command.main, [*options, *names])
    torch.set_num_threads(threads)
    asrloss.set_workspace_budget(None)


def rows(result, title):
    """The cells of one table of the output, without its header."""
    section = result.output.split(f"## {title}\n")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines[2:]]


@pytest.mark.filterwarnings("ignore:.*budget")  # Calls this small cannot shrink.
def test_every_measurement_gets_its_rows(run, small):
    result = run("all")
    assert result.exit_code == 0, result.output
    for title, names in [
        ("speed", small),
        ("transducers", ["rnnt-logits", "rnnt-joint", "rnnt-pruned"]),
        ("growth", ["CTC", "Delayed CTC", "Denominator"]),
        ("float64", benchmarks._float64.NAMES),
    ]:
        assert [row[:2] for row in rows(result, title)] == [[n, k] for n in names for k in KINDS]
    assert [row[0] for row in rows(result, "memory")] == 3 * ["den-large"] + 3 * ["mmi-pieces"]
    assert [row[0] for row in rows(result, "floors")] == list(small)
    assert [row[0] for row in rows(result, "ctc-head")][3::4] == 2 * ["Projected"]
    assert "Stated baselines, not run here" in result.output
    assert [row[0] for row in rows(result, "ctc-small")] == 2 * ["CTCLoss"] + 2 * ["ctc_loss"]
    host = {row[0]: row[2:4] for row in rows(result, "host")}  # launches and uploads
    assert (host["ctc-bpe"], host["asg"], host["mmi-bigram"]) == (
        ["7", "1"],
        ["10", "1"],
        ["7", "1"],
    )
    assert [row[0] for row in rows(result, "dense")] == ["ctc_graph", "ctc_topo"]
    assert [row[0] for row in rows(result, "align-hour")] == list(KINDS)
    assert "Skipped hlg: there is no cmudict-0.7b.gz" in result.output
    for name in ("search", "search-peers", "search-flat", "search-hour"):
        assert f"Skipped {name}: " in result.output


def test_the_workspace_is_told_for_the_budget(run, monkeypatch):
    shape = problems.Shape(2, 400, 7, states=400, arcs=1200, ragged=False)
    monkeypatch.setitem(benchmarks._memory.WORKLOADS, "den-large", (problems.denominator, shape, 9))
    free, _ = rows(run("den-large", "--scores=random"), "memory")
    [held] = rows(run("den-large", "--scores=random", "--budget=3"), "memory")
    assert (free[2], held[2]) == ("-", "3")
    assert int(held[3]) <= 3 < int(free[3])


def test_the_page_and_the_help_name_every_measurement(run):
    page = benchmarks._page.PAGE.read_text("utf-8")
    assert set(re.findall(r"<!-- ([\w-]+) -->", page)) == {
        *("setting", "speed", "floors", "transducers", "memory"),
        *command.OTHERS,
    }
    assert set(command.GROUPS["all"]) <= set(re.split("[ ,\n]", run("--help").output))


def test_only_complete_tables_go_into_the_page(run, small, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    page = Path(shutil.copy(benchmarks._page.PAGE, tmp_path))
    monkeypatch.setattr(benchmarks._page, "PAGE", page)
    monkeypatch.setattr(benchmarks._speed, "first_call_megabytes", lambda build: 1.0)
    before = page.read_text("utf-8")
    assert "needs both kinds of scores" in run("speed", "--update-page").output
    assert run("asg", "hlg", "--memory", "--update-page").exit_code == 0
    assert page.read_text("utf-8") == before

    output = run("speed", "--memory", "--update-page").output
    after = page.read_text("utf-8")
    assert output.split("## speed\n\n")[1].split("\n## ")[0] in after
    tables = re.compile(r"<!-- (setting|speed|floors) -->.*?<!-- /\1 -->", re.DOTALL)
    assert tables.sub("", after) == tables.sub("", before)
    assert set(small) <= set(ElementTree.parse(page.with_suffix(".svg")).getroot().itertext())


def test_a_generated_denominator_has_its_size_and_is_a_distribution():
    text = benchmarks._denominators.generate(40, 200, 9)
    graph = asrloss.Fsa.from_openfst(text, acceptor=False)
    arcs = [tuple(line.split()[:3]) for line in text.splitlines() if len(line.split()) > 2]
    assert len({arc[:2] for arc in arcs}) == len(arcs) == 200
    assert len({arc[1:] for arc in arcs}) == len({arc[1] for arc in arcs}) == 40
    assert {arc[2] for arc in arcs} == set("12345678")
    leaving = torch.bincount(graph.arcs_as_tensor()[:, 0], graph.scores.exp())
    torch.testing.assert_close(leaving, torch.ones(40), atol=1e-5, rtol=0)


def test_work_counts_only_the_frames_that_a_path_can_use():
    work = benchmarks._work
    # Seven states and three columns; the shortest path has a blank between the equal tokens.
    assert work.ctc([[1, 1, 2]], [4]) == work.Work(4 * 7, 3)
    assert work.ctc([[1, 1, 2]], [3]) == work.Work(0, 0)
    both = work.ctc([[1, 1, 2]], [5]) + work.denominator(9, 4, [5], learned=True)
    assert both == work.Work(4 * 7 * 2 + 3 * 9 * 5, 4 * 5)


def test_a_check_of_the_ends_reads_the_whole_batchs_gradient():
    accuracy = benchmarks._accuracy
    problem = problems.ctc(problems.Shape(5, 20, 7, (2, 2)), False)
    found = accuracy.evaluate(problem)
    assert accuracy.gradient_error(problem, found, ends_only=True) < 1e-5
    found.gradients["input"][0, -1, 0] += 0.01
    with pytest.raises(benchmarks._options.WrongResult, match="the gradient of input"):
        accuracy.gradient_error(problem, found, ends_only=True)


@pytest.mark.parametrize(("scale", "verdict"), [(1, "met: 1%"), (1e4, "MISSED: 1%")])
def test_fallbacks_are_counted_on_a_models_outputs(run, tmp_path, scale, verdict):
    (tmp_path / TEXT_FILES[1]).write_bytes(gzip.compress(b"1 A TAT\n2 AT\n"))
    scores = scale * torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
    outputs = {"<pad>": 0, "|": 1, "A": 2, "T": 3}, [("A TAT", 0.6, scores.log_softmax(1), "")]
    torch.save(outputs, tmp_path / "outputs.pt")
    result = run("fallbacks", f"--model-outputs={tmp_path}/outputs.pt")
    assert {row[1]: row[4] for row in rows(result, "fallbacks")}["CTC"] == verdict
    assert "for AN4, there is no finished run an4-ctc" in result.output


def test_an_epoch_of_a_run_is_taken_again(run, monkeypatch, tmp_path):
    pytest.importorskip("lhotse")
    from asrloss.data._synthesis import synthesise_corpus
    from asrloss_cli._main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(benchmarks._an4, "CRITERIA", {"lfmmi": "LF-MMI"})
    synthesise_corpus(tmp_path / "corpus", {"train": (2, 3), "dev": (1, 1), "test": (1, 1)})
    settings = """corpus=corpus out=an4-lfmmi cache=cache criterion=lfmmi epochs=1 model.layers=1
        log.tensorboard=false decode.lm_weights=1 decode.word_penalties=0 decode.max_active=50"""
    assert CliRunner().invoke(main, ["train", "demo", *settings.split()]).exit_code == 0
    logged = json.loads((tmp_path / "an4-lfmmi/metrics.jsonl").read_text())

    result = run("fallbacks", "step-share")
    assert [row[2] for row in rows(result, "fallbacks")] == 2 * [str(logged["utterances"])]
    assert [row[1] for row in rows(result, "step-share")] == ["new", "trained"]
    assert all(0 < float(row[5].rstrip("%")) < 100 for row in rows(result, "step-share"))


def test_the_search_is_checked_against_the_models_own_decoder(run, tmp_path):
    pytest.importorskip("kaldialign")
    for name, text in zip(TEXT_FILES, [b"AT  AE1 T\n", b"1 A TAT\n2 A\n"], strict=True):
        (tmp_path / name).write_bytes(gzip.compress(text))
    tokens = {"<pad>": 0, "|": 1, "A": 2, "T": 3}
    scores = 9 * torch.eye(4)[[2, 1, 3, 0, 3, 1]]
    scores[3, 2] = 8  # the A that greedy decoding misses

    def search(own_text, name="search"):
        torch.save(
            (tokens, [("A TAT", 0.13, scores.log_softmax(1), own_text)]), tmp_path / "outputs.pt"
        )
        return run(
            name,
            f"--speech-folder={tmp_path}",
            f"--model-outputs={tmp_path}/outputs.pt",
        )

    greedy, trigram, *_ = rows(search("A TT"), "search")
    assert (greedy[1], trigram[1]) == ("50.00% (1 of 2)", "0.00% (0 of 2)")
    ours = [row for row in rows(search("A TT", "search-peers"), "search-peers") if row[0]]
    assert [row[1:3] for row in ours] == 2 * [["asrloss", "0"]]
    assert "search is not reported in full: the best path reads" in search("A T").output


def test_the_decoding_graph_is_built_and_checked(run, tmp_path):
    dictionary = b";;; note\r\nA  AH0\r\nA(1)  EY1\r\nD\xc9J\xc0  D EY1\r\nTAT  T AH0 T\r\n"
    for name, text in zip(TEXT_FILES, [dictionary, b"1 A TAT TAT B\n2 A\n"], strict=True):
        (tmp_path / name).write_bytes(gzip.compress(text))
    result = run("hlg")
    assert result.exit_code == 0, result.output
    lexicon, *_, whole = rows(result, "hlg")
    assert lexicon[:3] == ["L, the lexicon", "10", "14"] and whole[0] == "HLG"


def test_a_missing_graph_is_skipped_with_a_reason(run, small):
    small["den-wsj"].shape.graph.unlink()
    result = run("den-wsj")
    assert result.exit_code == 0
    assert "Skipped den-wsj: there is no file" in result.output


def test_a_wrong_gradient_is_not_timed(run, small):
    def build(shape, peaky):
        problem = problems.ctc(shape, peaky)
        problem.scores.register_hook(lambda gradient: 1.01 * gradient)
        return problem

    small["ctc-char"] = dataclasses.replace(small["ctc-char"], builder=build)
    result = run("ctc-char")
    assert result.exit_code == 1
    assert "was not timed: the gradient of input" in result.output


@pytest.mark.parametrize("name", ["ctc-char", "asg", "mmi-bigram", "mmi-bpe", "word-piece"])
def test_peaks_lie_on_a_valid_alignment(small, name):
    problem = small[name].build("peaky")
    # Only a path along every peak escapes this cost; lexicon weights are a few nats.
    on_peak = problem.scores == problem.scores.amax(2, keepdim=True)
    assert problem.loss(torch.where(on_peak, 0.0, -1000.0)) < 50


def test_peaks_lie_on_a_path_of_the_denominator(small):
    problem = small["den-wsj"].build("peaky")
    on_peak = problem.scores == problem.scores.amax(2, keepdim=True)
    assert problem.loss(torch.where(on_peak, 0.0, -torch.inf)).isfinite()


def test_a_bar_needs_both_time_and_memory():
    bar = workloads.Bar("Y", 0.5, 60)
    assert bar.met({"asrloss": 1, "Y": 3}, 50) is True
    assert bar.met({"asrloss": 2, "Y": 3}, 50) is False
    assert bar.met({"asrloss": 1, "Y": 3}, 70) is False
    assert bar.met({"asrloss": 1, "Y": 3}, None) is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
def test_memory_counts_the_gradient(small):
    workload = dataclasses.replace(small["ctc-large"], shape=problems.Shape(4, 250, 5000, (2, 2)))
    gradient_megabytes = 4 * 250 * 5000 * 4 / 1e6
    build = functools.partial(workload.build, "peaky")
    assert benchmarks._measure.first_call_megabytes(build) > 0.5 * gradient_megabytes


@pytest.mark.backends("emulated", "cuda")
@pytest.mark.parametrize("name", ["ctc-char", "asg", "mmi-bigram", "den-wsj"])
def test_the_rows_for_a_gpu(backend, small, name):
    gpu = importlib.import_module("benchmarks.gpu")
    unit = small["ctc-bpe"].build("random")
    row = gpu.measure(small[name], "peaky", unit, torch.device(backend.device), 1).split()
    assert row[:2] == [name, "peaky"]
    assert 0 < float(row[5]) < 1e-4


@pytest.mark.backends("emulated", "cuda")
def test_the_transducers_row_for_a_gpu(backend, monkeypatch):
    transducers = benchmarks._transducers
    monkeypatch.setattr(transducers, "GPU_SIZE", transducers.Size(3, 20, 8, 64, 9))
    _, error, goal = transducers.on_gpu("peaky", torch.device(backend.device), 1)
    assert error > 1e-5 and goal.startswith("5000/s in 2000 MB: ")
