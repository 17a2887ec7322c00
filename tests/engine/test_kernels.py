"""Each special kernel against the general ones, at sizes that cross vectors and checkpoints."""

import itertools
import math
import platform
import random
import sys
from pathlib import Path

import pytest
import torch
from harness import assert_identical, assert_within, randn, run, using_threads

import asrloss
from asrloss.engine._runtime import use_instruction_set, use_method

pytestmark = [pytest.mark.sanitized, pytest.mark.backends("cpu")]


def transcripts(sizes, first, last):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(first, last + 1, (n,), generator=generator).tolist() for n in sizes]


@pytest.fixture(scope="module")
def references():
    return {}


@pytest.fixture
def in_logs(request, references):
    """`run` on the float64 kernel. The first instruction set's results serve a test on all."""
    settings = {**request.node.callspec.params, "backend": None}
    calls = itertools.count()

    def run_once(*arguments):
        key = request.function, *settings.values(), next(calls)
        if key not in references:
            with use_method("logs"):
                references[key] = run(*arguments)
        return references[key]

    return run_once


def assert_kernels_agree(in_logs, *arguments, fallbacks=(0,)):
    """Fallbacks are counted, or a broken kernel could hide behind the next one."""
    logs, vectorised = in_logs(*arguments), []
    for method in ("fastest", "extended"):
        with use_method(method):
            vectorised.append(run(*arguments))
    assert vectorised[0].stats.fallbacks in fallbacks
    assert vectorised[1].stats.fallbacks == logs.stats.fallbacks == 0
    assert logs.loss.isfinite().all()
    terms = [logs.loss, logs.stats.numerator, logs.stats.denominator]
    size = torch.stack([term for term in terms if term is not None]).abs().amax(0)
    for outcome in vectorised:
        same = torch.equal(outcome.grad, logs.grad) and outcome.stats.totals == logs.stats.totals
        assert not same, "the same kernel ran twice"
        assert_within(outcome.loss, logs.loss, 1e-6, size, "loss")
        assert_within(outcome.grad, logs.grad, 1e-5, what="gradient")
        if logs.parameter_grad is not None:
            assert_within(outcome.parameter_grad, logs.parameter_grad, 1e-4, what="parameters")


SIZES = [1, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 64, 250]  # across each vector and group


# The columns cross each way of looking up an emission. A spread of 30 is past the stencil's range.
@pytest.mark.parametrize("columns", [2, 9, 33, 49, 100, 400])
@pytest.mark.parametrize("spread", [1, 3, 30])
def test_the_ctc_stencil(backend, in_logs, columns, spread):
    targets = transcripts([0, *SIZES], 1, columns - 1)
    fewest = [len(t) + sum(a == b for a, b in itertools.pairwise(t)) for t in targets]
    scores = spread * randn(800, len(targets), columns)
    criterion, allowed = asrloss.CTCLoss(reduction="none"), range(len(targets) if spread > 3 else 1)
    for spare in (0, 1, 300):
        lengths = [frames + spare for frames in fewest]
        assert_kernels_agree(in_logs, criterion, scores, targets, lengths, fallbacks=allowed)


@pytest.mark.parametrize("spare", [0, 1, 21, 300])
def test_the_stencil_of_self_loops(backend, in_logs, spare):
    criterion = asrloss.ASGLoss(40, reduction="none")
    criterion.transitions.data = randn(*criterion.transitions.shape, seed=2)
    scores = 3 * randn(250 + spare, len(SIZES), criterion.num_outputs)
    lengths = [size + spare for size in SIZES]
    assert_kernels_agree(in_logs, criterion, scores, transcripts(SIZES, 0, 39), lengths)


def test_a_stencil_is_right_on_both_sides_of_the_end_of_its_range(backend, in_logs):
    """A model that says only blanks, by so many nats. The true path lies thousands behind."""
    margins = torch.cat([torch.tensor([10, 20, 30]), torch.linspace(35, 43, 30)])
    scores, targets = randn(200, 1, 20).repeat(1, 33, 1), transcripts([90], 1, 19) * 33
    scores[:, :, 0] += margins
    criterion = asrloss.CTCLoss(reduction="none")
    assert_kernels_agree(in_logs, criterion, scores[:, :3], targets[:3])
    assert_kernels_agree(in_logs, criterion, scores, targets, fallbacks=range(5, 26))


@pytest.mark.filterwarnings("ignore:.*workspace budget")
def test_checkpoints_change_no_bit_at_the_end_of_a_stencils_range(backend):
    """Paths hurry through one group of unlikely tokens, whose floor then all but counts."""
    scores, targets = (
        randn(200, 1, 5).repeat(1, 40, 1),
        [[1, 2] * 24 + [3, 4] * 8 + [1, 2] * 16] * 40,
    )
    scores[:, :, 3:] -= torch.linspace(32, 36, 40)[:, None]
    scores[116:, :, 1:] = -math.inf
    criterion = asrloss.CTCLoss(reduction="none")
    free = run(criterion, scores, targets)
    assert 0 < free.stats.fallbacks < 20
    asrloss.set_workspace_budget(1)
    try:
        assert_identical(run(criterion, scores, targets), free)
        assert torch.equal(criterion(scores, targets), free.loss)
    finally:
        asrloss.set_workspace_budget(None)


@pytest.mark.parametrize(
    ("arc", "weight"),
    [
        *itertools.product(["3 3 0", "3 4 1", "40 41 -1"], [0.5, -800, -1e9, -math.inf, 9e5, 1e9]),
        *itertools.product(["0 0 2", "3 3 1", "3 5 2", "4 3 0", "39 41 -1"], [0.5]),
    ],
)
def test_a_users_chain_of_loops_with_one_arc_changed_or_added(backend, arc, weight):
    rng = random.Random(0)
    arcs = [f"{i - back} {i} {i % 3}" for i in range(1, 41) for back in (0, 1)] + ["40 41 -1"]
    weights = {each: rng.gauss(0, 1) for each in arcs} | {arc: weight}
    lines = sorted((f"{k} {v}" for k, v in weights.items()), key=lambda line: int(line.split()[0]))
    graphs = [asrloss.Fsa.from_str("\n".join([*lines, "41"])).requires_grad_() for _ in range(3)]

    def score(dtype):
        scores = randn(3, 3, 90).to(dtype).requires_grad_()  # with classes far apart in memory
        totals = asrloss.graph_score(graphs, scores.permute(2, 1, 0), [90, 40, 39])
        leaves = [scores, *(graph.scores for graph in graphs)]
        return totals, *torch.autograd.grad(totals, leaves, torch.ones_like(totals))

    found = score(torch.float32)
    for ours, wanted in zip(found, score(torch.float64), strict=True):
        assert_within(ours, wanted.detach(), 1e-5)
    if weight == 0.5:
        with use_method("extended"):
            took_the_stencil = not torch.equal(score(torch.float32)[1], found[1])
        assert took_the_stencil == (arc in arcs)


def test_what_a_stencil_finds_by_subtraction_is_zero_where_no_path_goes(backend):
    scores = randn(300, 1, 9)
    scores[100:200, :, 0] = -math.inf
    outcome = run(asrloss.CTCLoss(reduction="none"), scores, transcripts([60], 1, 8))
    assert outcome.stats.fallbacks == 0
    assert not outcome.grad[100:200, :, 0].any()
    assert outcome.grad[:100, :, 0].all()

    criterion = asrloss.ASGLoss(9, num_replabels=0, reduction="none")
    criterion.transitions.data[1 + 2, 2] = -math.inf
    outcome = run(criterion, randn(300, 1, 9), [[1, 2, 3] * 20])
    assert outcome.stats.fallbacks == 0
    assert outcome.parameter_grad.view(10, 9)[1 + 2, 2] == 0


def test_self_loops_are_counted_over_a_long_utterance(backend, in_logs):
    criterion = asrloss.ASGLoss(9, num_replabels=0, reduction="none")
    criterion.transitions.data = randn(10, 9, seed=2)
    assert_kernels_agree(in_logs, criterion, randn(6000, 1, 9), [[1, 2, 3, 4] * 40 + [5]])


@pytest.mark.parametrize("tokens", [2, 7, 8, 30])
@pytest.mark.parametrize("batch", [1, 9, 35])
@pytest.mark.parametrize("name", ["asg", "standard", "modified", "chain"])
def test_dense_transition_blocks(backend, in_logs, name, tokens, batch):
    if name == "asg":
        criterion = asrloss.ASGLoss(tokens + 1, num_replabels=0, reduction="none")
    else:
        criterion = asrloss.LFMMILoss(num_tokens=tokens, topology=name, reduction="none")
    (parameter,) = criterion.parameters()
    parameter.data = randn(*parameter.shape, seed=2)
    lengths = [70 - n for n in range(batch)]
    targets = transcripts([1 + n % 15 for n in range(batch)], 1, tokens)
    assert_kernels_agree(
        in_logs, criterion, 2 * randn(70, batch, criterion.num_outputs), targets, lengths
    )


@pytest.mark.parametrize("backoff", ["exact", "epsilon"])
def test_sparse_and_dense_columns_in_one_graph(backend, in_logs, backoff):
    targets = transcripts([12] * 20, 1, 11)
    lm = asrloss.NGram.estimate(targets, 3).to_fsa(backoff)
    criterion = asrloss.LFMMILoss(lm, reduction="none")
    assert_kernels_agree(in_logs, criterion, 2 * randn(50, 20, 12), targets, list(range(31, 51)))


@pytest.mark.parametrize("block", [3, 13, 40])
def test_dense_blocks_that_the_numbering_hides(backend, block):
    """Blocks with holes and parallel arcs, on shuffled states, beside some arcs in no block."""
    rng, states = random.Random(block), 120
    sources, targets = (rng.sample(range(states), states) for _ in range(2))
    pairs = [(rng.randrange(states), rng.randrange(states)) for _ in range(60)]
    for first in range(0, states, block):
        square = itertools.product(sources[first : first + block], targets[first : first + block])
        pairs += [pair for pair in square for _ in range(rng.choice([0, 1, 1, 1, 2]))]
    arcs = [(a, b, b % 7) for a, b in pairs] + [(a, states, -1) for a in range(states)]
    lines = [f"{a} {b} {label} {-3 * rng.random()}" for a, b, label in sorted(arcs)]
    graph = asrloss.Fsa.from_str("\n".join([*lines, str(states)])).requires_grad_()
    found = []
    for dtype in (torch.float32, torch.float64):
        scores = randn(40, 3, 7).to(dtype).requires_grad_()
        totals = asrloss.graph_score(graph, scores, [40, 9, 33])
        found.append([totals, *torch.autograd.grad(totals.sum(), [scores, graph.scores])])
    assert found[1][0].isfinite().all()
    for ours, wanted in zip(*found, strict=True):
        assert_within(ours, wanted.detach(), 1e-5)


def in_vectors_and_in_pairs(scores):
    """A frame of zeros, and the same frame under a mask, which only the scalar kernel takes."""
    for offset in (0, -1e9):
        scores[5] = offset
        yield scores.clone()


FLOAT64_GRAPHS = {
    "ctc": lambda: asrloss.CTCLoss(num_tokens=70, reduction="none"),
    "asg": lambda: asrloss.ASGLoss(9, num_replabels=0, reduction="none"),
    "bigram": lambda: asrloss.LFMMILoss(num_tokens=11, reduction="none"),
    "partial sums": lambda: asrloss.LFMMILoss(
        asrloss.NGram.estimate(transcripts([9] * 40, 1, 70), 2, vocabulary=range(1, 71)),
        reduction="none",
    ),
}


@pytest.mark.parametrize("spread", [1, 300])
@pytest.mark.parametrize("name", FLOAT64_GRAPHS)
def test_float64_in_vectors_is_as_exact_as_in_pairs_of_doubles(backend, name, spread):
    criterion = FLOAT64_GRAPHS[name]().double()
    for parameter in criterion.parameters():
        parameter.data = randn(*parameter.shape, seed=2).double()
    scores = spread * randn(45, 3, criterion.num_outputs).double()
    scores[7::3, :, 2] = -torch.inf
    call = transcripts([17, 1, 8], 1, 8), [45, 6, 30]
    ours, wanted = (run(criterion, each, *call) for each in in_vectors_and_in_pairs(scores))
    assert wanted.loss.isfinite().all()
    assert not torch.equal(ours.grad, wanted.grad), "the same kernel ran twice"
    assert_within(ours.grad, wanted.grad, 1e-13 * spread)
    if wanted.parameter_grad is not None:
        assert_within(ours.parameter_grad, wanted.parameter_grad, 1e-13 * spread)
        assert_within(ours.loss, wanted.loss, 1e-13)


@pytest.mark.parametrize("name", ["ctc", "asg", "standard", "chain"])
def test_decode_in_vectors_breaks_ties_as_in_pairs_of_doubles(backend, name):
    if name in FLOAT64_GRAPHS:
        criterion = FLOAT64_GRAPHS[name]()
    else:  # with whole weights, which round no tie apart
        arcs = [f"{a} {b} {b} {-(a * b % 2)}" for a in range(6) for b in range(1, 6)]
        lines = sorted([*arcs, *(f"{a} 6 -1 0" for a in range(6))])
        criterion = asrloss.LFMMILoss(asrloss.Fsa.from_str("\n".join([*lines, "6"])), topology=name)
    scores = randn(45, 8, criterion.num_outputs).sign()
    ours, wanted = map(criterion.decode, in_vectors_and_in_pairs(scores))
    assert ours == wanted
    assert all(ours)


@pytest.mark.parametrize("semiring", ["log", "tropical"])
def test_float64_spends_no_vector_on_each_arc_of_a_large_irregular_graph(backend, semiring):
    states, count = 20_000, 600_000
    generator = torch.Generator().manual_seed(0)
    sources = torch.arange(count) // (count // states)
    ends = torch.randint(states, (count,), generator=generator)
    arcs = torch.stack([sources, ends, ends % 5, 0 * ends], 1)
    is_final = torch.arange(count) % (count // states) == 0
    arcs[is_final, 1:3] = torch.tensor([states, -1])
    graph = asrloss.Fsa(arcs.int())
    graph.scores = weights = randn(count, seed=1).double().requires_grad_()
    scores = randn(4, 5).double().requires_grad_()
    assert asrloss.workspace_size(graph, scores) < 150 * count
    total = asrloss.graph_score(graph, scores, semiring=semiring)

    # An arc's probability, or its log, goes to the sum or the maximum at its end.
    is_log = semiring == "log"
    times, nothing, how = (torch.mul, 0.0, "sum") if is_log else (torch.add, -1e9, "amax")
    factors, frames = (each.exp() if is_log else each for each in (weights, scores))
    empty = torch.full((states + 1,), nothing, dtype=torch.float64)
    row = empty.index_fill(0, sources[:1], float(is_log))
    for frame in frames:
        paths = times(times(row[sources], factors), frame[ends % 5])
        row = empty.scatter_reduce(0, arcs[:, 1], paths, how)
    paths = times(row[sources], factors)[is_final]
    wanted = paths.sum().log() if is_log else paths.max()
    assert_within(total, wanted.detach(), 1e-13)
    gradients = (torch.autograd.grad(each, [scores, weights]) for each in (total, wanted))
    for ours, theirs in zip(*gradients, strict=True):
        assert_within(ours, theirs, 1e-13)


def twin_graph(families, epsilons=False):
    """Shuffled states in ones to threes, with the same arcs that sum to 1, but other ends."""
    rng = random.Random(families)
    sizes = [1 + k % 3 for k in range(families)]
    states = sum(sizes)
    numbers = iter(rng.sample(range(states), states))
    arcs = []
    for size in sizes:
        odds = [rng.random() for _ in range(12)]
        shared = [(rng.randrange(states), math.log(p / sum(odds))) for p in odds]
        for a in itertools.islice(numbers, size):
            arcs += [(a, b, 1 + b % 7, weight) for b, weight in shared]
            arcs.append((a, states, -1, -rng.random()))
            if epsilons and a % 9 == 0 and a + 1 < states:
                arcs.append((a, a + 1, 0, -1.0))
    lines = [" ".join(map(str, arc)) for arc in sorted(arcs)]
    return asrloss.Fsa.from_str("\n".join([*lines, str(states)])).requires_grad_()


def totals_and_gradients(graph, scores):
    scores = scores.clone().requires_grad_()
    totals = asrloss.graph_score(graph, scores, [40, 0, 9, 33, 40, 1], label_offset=1)
    return totals, *torch.autograd.grad(totals.sum(), [scores, graph.scores])


@pytest.mark.parametrize(("families", "epsilons"), [(20, False), (20, True), (560, False)])
def test_states_with_the_same_arcs_follow_their_weights(backend, families, epsilons):
    graph, scores = twin_graph(families, epsilons), randn(40, 6, 7)
    tied = graph.scores.detach().clone()
    nearly, untied = tied.clone(), tied + 0.1 * randn(len(tied))
    nearly[::50] -= 1
    found, sizes = [], []
    for weights in (tied, untied, nearly, tied):
        graph.scores.data.copy_(weights)
        with torch.no_grad():
            sizes.append(asrloss.workspace_size(graph, scores, label_offset=1))
            alone = asrloss.graph_score(graph, scores[:, :1], label_offset=1)
        found.append(totals_and_gradients(graph, scores))
        assert torch.equal(alone, found[-1][0][:1])
        for ours, wanted in zip(
            found[-1], totals_and_gradients(graph, scores.double()), strict=True
        ):
            assert_within(ours, wanted.detach(), 1e-5)
    assert sizes[0] == sizes[3] != sizes[1], "twins were not summed"
    assert all(map(torch.equal, found[0], found[3]))
    with use_method("extended"):
        assert not torch.equal(totals_and_gradients(graph, scores)[1], found[0][1]), "it fell back"


def test_states_with_the_same_arcs_do_not_drift_in_the_least_memory(backend):
    graph, scores = twin_graph(20), 1e-3 * randn(3000, 9, 7)
    graph.scores.requires_grad_(False)
    wanted = asrloss.graph_score(graph, scores.double(), label_offset=1)
    assert wanted.abs().max() < 2
    totals = asrloss.graph_score(graph, scores, label_offset=1)
    assert_within(totals, wanted, 2e-7)
    asrloss.set_workspace_budget(asrloss.workspace_size(graph, scores, label_offset=1) // 16)
    try:
        assert torch.equal(asrloss.graph_score(graph, scores, label_offset=1), totals)
    finally:
        asrloss.set_workspace_budget(None)


def test_a_failed_certificate_is_counted_and_spoils_no_other_lane(backend):
    # After the first frame, token 1 lies 200 nats behind; the second frame leaves no other path.
    lm = asrloss.Fsa.from_str("0 1 1 0\n0 2 2 0\n1 3 3 0\n2 3 4 0\n3 4 -1 0\n4")
    criterion = asrloss.LFMMILoss(lm, reduction="none")
    scores = randn(2, 3, 5)
    plain = run(criterion, scores, [[2, 4]] * 3)
    scores[:, 1] = torch.tensor([[-500, -200, 0, -500, -500], [-500, -500, -500, 0, -300]])
    outcome = run(criterion, scores, [[2, 4]] * 3)
    assert (plain.stats.fallbacks, outcome.stats.fallbacks) == (0, 1)
    assert outcome.loss[1] == pytest.approx(100)
    assert torch.equal(outcome.grad[:, ::2], plain.grad[:, ::2])


def test_a_lane_does_not_overflow_after_its_end(backend):
    # One frame leads into epsilons that gain 128 nats. With no frames, they are out of reach.
    gains = [f"{k} {k + 1} 0 18.3" for k in range(1, 8)]
    arcs = ["0 1 1 0", "0 8 0 0", "0 9 0 0", *gains, "8 9 0 -7", "9 10 -1 0", "10"]
    graph = asrloss.Fsa.from_str("\n".join(arcs))
    criterion = asrloss.LFMMILoss(denominator=graph, label_offset=1, reduction="none")
    numerators = [asrloss.Fsa.from_str("0 0 1 0\n0 1 -1 0\n1")] * 2
    outcome = run(criterion, torch.zeros(1, 2, 1), numerators, [0, 1])
    assert outcome.stats.fallbacks == 1
    assert_within(outcome.loss, [math.log1p(math.exp(-7)), 7 * 18.3 - 7], 1e-6)


def test_a_gap_too_small_for_the_certificate_does_not_add_up_in_arc_counts(backend):
    # The arc at -1000 is raised to about -87, and its branch then wins back a range of amounts.
    graph = asrloss.Fsa.from_str("0 1 0 0.0\n0 2 0 -1000\n1 1 0 0\n1 3 -1 0\n2 2 1 0\n2 3 -1 0\n3")
    graph.requires_grad_()
    for gain in range(68, 80):
        scores = torch.zeros(1001, 2)
        scores[:, 1] = gain / 1000
        (counts,) = torch.autograd.grad(asrloss.graph_score(graph, scores), graph.scores)
        assert_within(counts, [1, 0, 1000, 1, 0, 0], 1e-4, what="count")


def test_a_mask_sends_an_utterance_to_float64_only_if_it_matters(backend):
    scores = randn(20, 2, 4)
    scores[5:9, 0, 1] = scores[:, 1, 1] = -1e9
    criterion = asrloss.CTCLoss(reduction="none")
    assert run(criterion, scores[:, :1], [[1, 2]]).stats.fallbacks == 0
    assert run(criterion, scores, [[1, 2]] * 2).stats.fallbacks == 1


def test_exponents_that_could_overflow_go_to_float64(backend):
    scores = torch.zeros(20_000, 1, 3)
    scores[:, :, :2] = -20_000
    scores[:, :, 2] = 1
    outcome = run(asrloss.CTCLoss(reduction="none"), scores, [[2, 1] * 50])
    assert outcome.stats.fallbacks == 1
    assert outcome.grad.sum() == pytest.approx(-20_000)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="reads /proc")
def test_every_instruction_set_of_the_processor_is_found():
    """Or the other tests would pass on the baseline alone."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"baseline": set(), "avx2": {"avx2", "fma"}, "avx512": {"avx512f", "avx512dq"}}
    wanted = [name for name in needs if needs[name] <= flags]
    assert list(asrloss.build_info()["instruction_sets"]) == wanted


@pytest.mark.skipif(
    "avx512" not in asrloss.build_info()["instruction_sets"], reason="needs two lane widths"
)
def test_the_lane_width_that_the_thread_count_picks_changes_no_bit():
    criterion = asrloss.LFMMILoss(num_tokens=20, reduction="none")
    arguments = randn(90, 13, 21), transcripts([9] * 13, 1, 20), list(range(90, 25, -5))
    outcomes = []
    for count in (1, 2, 8):
        with using_threads(count), use_instruction_set("avx512"):
            outcomes.append(run(criterion, *arguments))
    assert_identical(outcomes[0], outcomes.pop())
    assert_identical(*outcomes)


def test_the_kernels_leave_subnormal_numbers_switched_on(backend):
    run(asrloss.ASGLoss(3, num_replabels=0), randn(5, 1, 3), [[0, 1]])
    assert torch.tensor(1e-38) / 16 > 0


def test_a_long_transcript_with_many_spellings_compiles_to_a_small_lattice():
    lexicon = asrloss.Lexicon({"A": [["x"], ["x", "y"], ["z"]]}, silence="SIL")
    criterion = asrloss.CTCLoss(lexicon=lexicon)
    assert len(criterion.prepare(["A " * 5000])._labels) < 5000 * 20


def confident(frames, columns, labels, peak):
    scores = randn(frames, 1, columns)
    scores[range(frames), 0, labels] += peak
    return scores.log_softmax(-1)


# Each frame has terms that float32 rounds away, and no large total hides their sum.
@pytest.mark.parametrize("peak", [15, 17, 19])
@pytest.mark.parametrize(
    "criterion",
    [
        asrloss.CTCLoss(num_tokens=5, reduction="none"),
        asrloss.CTCLoss(num_tokens=5, topology="modified", reduction="none"),
        asrloss.ASGLoss(100, num_replabels=0, reduction="none"),
    ],
    ids=["stencil", "diagonals", "scaled"],
)
def test_a_loss_near_zero_does_not_drift(backend, in_logs, criterion, peak):
    target = [1 + i % 5 for i in range(1000)]
    labels = [label for token in target for label in (token, token)]
    scores = confident(2000, criterion.num_outputs, labels, peak)
    outcome = run(criterion, scores, [target])
    exact = in_logs(criterion, scores, [target])
    assert outcome.stats.fallbacks == 0
    assert_within(outcome.loss, exact.loss, 1e-6, what="loss")
    with torch.no_grad():
        assert torch.equal(criterion(scores, [target]), outcome.loss)
