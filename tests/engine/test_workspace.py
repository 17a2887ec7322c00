"""The workspace budget changes memory and no result, and `workspace_size` tells the truth."""

import copy
import subprocess
import sys
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from criteria import AsgByMatrix
from harness import assert_identical, cases, run, using_threads

import asrloss
from asrloss.engine import _devices

pytestmark = pytest.mark.sanitized

over_budget = pytest.mark.filterwarnings("ignore:.*workspace budget")


@contextmanager
def budget(size):
    before = asrloss.get_workspace_budget()
    asrloss.set_workspace_budget(size)
    try:
        yield
    finally:
        asrloss.set_workspace_budget(before)


def problem(name, frames, batch, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(frames)
    criterion = {
        "ctc": lambda: asrloss.CTCLoss(reduction="none"),
        "asg": lambda: asrloss.ASGLoss(12, num_replabels=0, reduction="none"),
        "asg-matrix": lambda: AsgByMatrix(12, num_replabels=0, reduction="none"),
        "lfmmi": lambda: asrloss.LFMMILoss(num_tokens=11, reduction="none"),
    }[name]()
    for parameter in criterion.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator)
    lengths = [frames - n * frames // (2 * batch) for n in range(batch)]
    targets = [torch.randint(1, 12, (n // 3,), generator=generator).tolist() for n in lengths]
    scores = 3 * torch.randn(frames, batch, 12, generator=generator)
    return criterion.to(device, dtype), scores.to(device, dtype).requires_grad_(), targets, lengths


def budgets_down_to_the_least(call, steps=5):
    with budget(1):
        least = asrloss.workspace_size(*call)
    most = asrloss.workspace_size(*call)
    assert least < most
    return [round(least * (most / least) ** (k / steps)) for k in range(steps)]


@pytest.mark.filterwarnings("error:.*workspace budget")
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("name", ["ctc", "asg", "asg-matrix", "lfmmi"])
def test_every_budget_that_can_be_met_is_met_with_the_same_bits(backend, name, dtype, threads):
    has_stencil = name != "lfmmi" and dtype == torch.float32  # which has a row for 16 frames
    frames = 600 if has_stencil else 150
    call = problem(name, frames, 19 if dtype == torch.float32 else 3, dtype)
    with using_threads(threads):
        free, sizes = run(*call), set()
        for size in budgets_down_to_the_least(call):
            with budget(size):
                sizes.add(asrloss.workspace_size(*call))
                assert max(sizes) <= size
                assert_identical(run(*call), free)
    assert len(sizes) > 1


@over_budget
@pytest.mark.parametrize("name", ["ctc", "asg", "asg-matrix", "lfmmi"])
def test_lengths_on_each_side_of_a_checkpoint(backend, name):
    lengths = [*range(1, 36), 63, 64, 65, 255, 256, 257, 1025]
    if backend.name != "cpu":  # Its windows are 8, 64 and 512 frames.
        lengths = [1, 7, 8, 9, 15, 16, 17, 24, 25, 63, 64, 65, 129, *[513] * (name == "ctc")]
    for frames in lengths:
        call = problem(name, frames, 2, device=backend.device)
        free = run(*call)
        with budget(1):
            assert_identical(run(*call), free)


@over_budget
@cases()
def test_each_criterion_in_the_least_memory(subject):
    batch = subject.random_batch([23, 40, 31], [3, 5, 4], torch.float32)
    free = run(subject.criterion(torch.float32), *batch)
    with budget(1):
        assert_identical(run(subject.criterion(torch.float32), *batch), free)


@over_budget
def test_fallbacks_drift_and_best_paths_in_the_least_memory(backend):
    criterion, scores, targets, lengths = problem("asg", 300, 3, device=backend.device)
    criterion.transitions.data.zero_()  # Totals near zero, whose drift is measured.
    scores = scores.detach().log_softmax(2)
    scores[:, 1, targets[1][0]] = -1e9
    free, best = run(criterion, scores, targets, lengths), criterion.decode(scores, lengths)
    assert free.stats.fallbacks == 1
    with budget(1):
        assert_identical(run(criterion, scores, targets, lengths), free)
        assert criterion.decode(scores, lengths) == best
        with torch.no_grad():
            assert torch.equal(criterion(scores, targets, lengths), free.loss)


@pytest.mark.filterwarnings("error:.*workspace budget")
@pytest.mark.backends("emulated", "cuda")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
def test_a_gpu_meets_every_budget_that_it_can_with_the_same_bits(backend, dtype):
    gpu = _devices.find_gpu(torch.empty(0, device=backend.device).device)
    call = problem("asg", 40, 5, dtype, backend.device)
    with mock.patch.dict(vars(gpu), scaled_arcs=gpu.scaled_arcs or 1, row_bytes=2**30):
        free, sizes = run(*call), set()
        for size in budgets_down_to_the_least(call):
            with budget(size), mock.patch.object(gpu, "empty", wraps=gpu.empty) as spy:
                assert_identical(run(*call), free)
                results, table, *_, scratch = (each.args[0] for each in spy.call_args_list)
                sizes.add(told := asrloss.workspace_size(*call))
                assert results + scratch < told <= size
                assert told < results + scratch + table  # which has the transcripts' graphs too
    assert len(sizes) > 2


@pytest.mark.backends("emulated", "cuda")
@pytest.mark.parametrize("name", ["ctc", "denominator"])
def test_a_long_utterance_needs_no_more_memory_on_a_gpu_than_on_the_cpu(backend, name):
    gpu = _devices.find_gpu(torch.empty(0, device=backend.device).device)
    call = asrloss.CTCLoss(), (100_000, 1, 30), [list(range(1, 30)) * 700]
    if name == "denominator":
        call = asrloss.fsa.ctc_topo(200), (20_000, 4, 201)
    with mock.patch.dict(_devices.gpus, {torch.device("cpu"): None}):
        on_cpu = asrloss.workspace_size(*call)
    with mock.patch.dict(vars(gpu), scaled_arcs=16_384, row_bytes=type(gpu).row_bytes):
        assert asrloss.workspace_size(*call, device=backend.device) < 2**32
        with budget(on_cpu):
            assert asrloss.workspace_size(*call, device=backend.device) <= on_cpu


def test_a_call_that_cannot_fit_warns():
    criterion, *call = problem("ctc", 20, 1)
    with budget(100), pytest.warns(UserWarning, match="workspace budget of 100 bytes"):
        criterion(*call)


@pytest.mark.parametrize("size", [0, -1, 1.5, "1 GB", True])
def test_a_bad_budget_leaves_the_old_one(size):
    with budget(10**9):
        with pytest.raises((TypeError, ValueError), match="size must be"):
            asrloss.set_workspace_budget(size)
        assert asrloss.get_workspace_budget() == 10**9
    assert asrloss.get_workspace_budget() is None


@cases()
def test_sizing_changes_nothing_and_needs_only_a_shape(subject):
    scores, *arguments = subject.batch(torch.float32)
    criterion = subject.criterion(torch.float32)
    untouched = copy.deepcopy(criterion)
    size = asrloss.workspace_size(criterion.forward, scores.requires_grad_(), *arguments)
    by_shape = asrloss.workspace_size(criterion, scores.shape, *arguments, device=scores.device)
    assert size > 0
    # Only minimum risk has graphs that depend on the scores.
    assert by_shape == size or isinstance(criterion, asrloss.MinimumRiskLoss)
    assert_identical(run(criterion, scores, *arguments), run(untouched, scores, *arguments))


def test_sizing_graphs_and_functions():
    graph, shape = asrloss.fsa.ctc_topo(9), (1000, 4, 10)
    trained = asrloss.workspace_size(graph, shape, [1000, 900, 800, 700])
    with torch.no_grad():
        assert trained - asrloss.workspace_size(graph, shape, [1000, 900, 800, 700]) >= 3400 * 40
    assert asrloss.workspace_size([graph] * 4, shape, semiring="tropical") > 0
    single, double = (
        asrloss.workspace_size(asrloss.ctc_loss, (9, 1, 3), [[1, 2]], dtype=dtype)
        for dtype in (None, torch.float64)
    )
    assert 0 < single != double > 0


def test_sizing_refuses_what_the_call_would():
    criterion = asrloss.CTCLoss()
    with pytest.raises(ValueError, match="label 7 is out of range"):
        asrloss.workspace_size(criterion, (9, 1, 3), [[7]])
    with pytest.raises(ValueError, match="dimension 1 has -1"):
        asrloss.workspace_size(criterion, (9, -1, 3), [[1]])
    with pytest.raises(ValueError, match="go with a shape"):
        asrloss.workspace_size(criterion, torch.zeros(9, 1, 3), [[1]], dtype=torch.float64)
    with pytest.raises(TypeError, match="a criterion or graphs"):
        asrloss.workspace_size("ctc", (9, 1, 3), [[1]])
    assert criterion(torch.zeros(9, 1, 3), [[1]]) != 0  # The failures left no dry run behind.


def test_sizing_does_not_reach_other_threads():
    losses = []

    def in_another_thread(scores):
        thread = threading.Thread(target=lambda: losses.append(asrloss.ctc_loss(scores, [[1]])))
        thread.start()
        thread.join()

    assert asrloss.workspace_size(in_another_thread, torch.zeros(2, 1, 2)) == 0
    assert losses[0] == pytest.approx(-torch.tensor(3.0).log())


def test_a_denominator_of_30_000_states_needs_no_budget():
    states = 30_000
    sources = torch.arange(200_000) * states // 200_000
    ends = torch.randint(states, sources.shape, generator=torch.Generator().manual_seed(0))
    lines = [f"{a} {b} {b % 2000} 0" for a, b in zip(sources.tolist(), ends.tolist(), strict=True)]
    graph = asrloss.Fsa.from_str("\n".join([*lines, f"{states - 1} {states} -1 0", str(states)]))
    for threads in (1, 2, 64):
        with using_threads(threads):
            assert asrloss.workspace_size(graph, (500, 32, 2000)) < 384e6


MEASURE = """
import re, torch, asrloss
def status(key):
    return 1024 * int(re.findall(key + r":\\s+(\\d+)", open("/proc/self/status").read())[0])
torch.set_num_threads(2)
states = 3000
lines = [f"{a} {b % states} {b % 8} -1" for a in range(states) for b in (a, a + 1, 7 * a)]
graph = asrloss.Fsa.from_str("\\n".join([*lines, f"{states - 1} {states} -1 0", str(states)]))
scores = torch.zeros(500, 16, 8, requires_grad=True)
asrloss.graph_score(graph, scores[:40]).sum().backward()
for size in (30_000_000, None):
    asrloss.set_workspace_budget(size)
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    asrloss.graph_score(graph, scores).sum().backward()
    print(asrloss.workspace_size(graph, scores), status("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_size_is_what_the_process_grows_by():
    output = subprocess.run([sys.executable, "-c", MEASURE], capture_output=True, check=True)
    bounded, its_rise, free, rise = map(int, output.stdout.split())
    assert its_rise < bounded + 5e6 and bounded <= 30e6 < free / 3
    assert free / 2 < rise < free + 5e6
