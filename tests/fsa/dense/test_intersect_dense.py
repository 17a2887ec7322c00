"""Dense intersection: against k2's values, and against a list of all paths."""

import copy
import json
import math
import pickle
import random

import pytest
import torch
from locations import SAMPLES

import asrloss
import asrloss.fsa as k2
from asrloss.engine._runtime import native

pytestmark = pytest.mark.sanitized

REFERENCE = json.loads((SAMPLES / "fsa.json").read_text())
both_semirings = pytest.mark.parametrize("log", [True, False], ids=["log", "tropical"])
ROWS = [(1, 1, 3), (0, 0, 5), (1, 0, 4), (0, 2, 0)]
LOOP = "0 0 0 0 0.5\n0 0 1 7 -0.25\n0 1 2 8 0.75\n1 0 1 0 0.125\n1 1 0 0 0\n1 2 -1 -1 1.5\n2"


def wide(graphs, dense, **options):
    return k2.intersect_dense_pruned(graphs, dense, math.inf, 1e9, 0, 10**12, **options)


def exact(graphs, dense, **options):
    return k2.intersect_dense(graphs, dense, 0.01, **options)


def draw(seed, dtype=torch.float64):
    return torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(seed)).to(dtype)


def problem(dtype=torch.float64):
    graph = k2.Fsa.from_str(LOOP, acceptor=False)
    graph.scores = graph.scores.to(dtype).requires_grad_()
    log_probs = draw(0, dtype).requires_grad_()
    return graph, log_probs, k2.DenseFsaVec(log_probs, torch.tensor(ROWS))


def gradients(totals, *leaves):
    upstream = torch.linspace(-1, 2, len(totals), dtype=totals.dtype)
    return torch.autograd.grad(totals, leaves, upstream, retain_graph=True, materialize_grads=True)


@pytest.mark.parametrize("entry", [each for each in REFERENCE if "dense" in each["op"]])
@pytest.mark.parametrize("look_first", [False, True])
def test_reference(entry, look_first):
    graphs = [k2.Fsa.from_str(text).requires_grad_() for text in entry["graphs"]]
    log_probs = torch.tensor(entry["log_probs"], requires_grad=True)
    dense = k2.DenseFsaVec(log_probs, torch.tensor(entry["segments"], dtype=torch.int32))
    lattice = (exact if entry["op"] == "intersect_dense" else wide)(
        k2.create_fsa_vec(graphs), dense
    )
    assert not look_first or lattice.num_arcs
    totals = lattice.get_tot_scores(False, entry["semiring"] == "log")
    totals.sum().backward()
    expected = entry["expected"]
    for found, wanted in [
        (totals, expected["total"]),
        (lattice.scores, expected["lattice_scores"]),
        (log_probs.grad, expected["log_probs_grad"]),
        *zip([graph.grad for graph in graphs], expected["grads"], strict=True),
    ]:
        torch.testing.assert_close(found, torch.tensor(wanted), rtol=0, atol=1e-4)


def random_problem(seed):
    """Graphs with cycles, one or one each, and for each segment its graph's arcs and first arc."""
    rng = random.Random(seed)
    tables = []
    for _ in range(rng.choice([1, len(ROWS)])):
        arcs = [(rng.randrange(3), rng.randrange(3), rng.randrange(3)) for _ in range(7)]
        arcs += [(rng.randrange(3), 3, -1) for _ in range(2)]
        tables.append(sorted(arcs, key=lambda arc: arc[0]))
    texts = ["".join(f"{a} {b} {c}\n" for a, b, c in arcs) + "3" for arcs in tables]
    graphs = k2.create_fsa_vec([k2.Fsa.from_str(text) for text in texts])
    values = [rng.gauss(0, 1) if rng.random() > 0.05 else -math.inf for _ in graphs.labels]
    graphs.scores = torch.tensor(values, dtype=torch.float64, requires_grad=True)
    graphs.place = torch.arange(graphs.num_arcs)
    log_probs = draw(seed).masked_fill(draw(seed + 99) > 1.5, -math.inf).requires_grad_()
    owners = [n % len(tables) for n in range(len(ROWS))]
    return graphs, log_probs, [(tables[n], 9 * n) for n in owners]


def listed(arcs, first, weights, frames, keep=lambda best: best):
    """{path: score}. After each frame, `keep` chooses among {state: its best score}."""
    found = {((), 0): 0.0}
    for t, frame in enumerate([*frames, None]):
        best = {}
        for (_, state), value in found.items():
            best[state] = max(best.get(state, -math.inf), value)
        if t == len(frames):
            ends = {
                a for i, (a, _, c) in enumerate(arcs) if c < 0 and weights[first + i] > -math.inf
            }
            best = {state: value for state, value in best.items() if state in ends}
        kept = keep(best)
        found = {
            ((*path, first + i), b): value + weights[first + i] + (frame[c] if c >= 0 else 0)
            for (path, state), value in found.items()
            for i, (a, b, c) in enumerate(arcs)
            if a == state and a in kept and (c < 0) == (frame is None)
        }
        found = {key: value for key, value in found.items() if value > -math.inf}
    return {path: value for (path, _), value in found.items()}


def assert_has_the_arcs_of(lattice, paths):
    wanted = sorted({(t, arc) for path in paths for t, arc in enumerate(path)})
    assert list(zip(lattice.frame.tolist(), lattice.place.tolist(), strict=True)) == wanted
    assert (lattice.shape[0] == 0) == (not paths)


@both_semirings
@pytest.mark.parametrize("seed", range(12))
def test_lattices_totals_and_gradients_equal_enumeration(seed, log):
    graphs, log_probs, owners = random_problem(seed)
    dense = k2.DenseFsaVec(log_probs, torch.tensor(ROWS))
    paths, wanted = [], []
    for (sequence, start, length), owner in zip(ROWS, owners, strict=True):
        frames = log_probs[sequence, start : start + length]
        paths.append(listed(*owner, graphs.scores.tolist(), frames.tolist()))
        arcs = torch.tensor(list(paths[-1]), dtype=torch.int64).reshape(-1, length + 1)
        emitted = frames[torch.arange(length), graphs.labels[arcs[:, :-1]].long()]
        values = graphs.scores[arcs].sum(1) + emitted.sum(1)
        wanted.append(values.max() if len(values) and not log else values.logsumexp(0))
    wanted = torch.stack(wanted)

    lazy, pruned = (make(graphs, dense, frame_idx_name="frame") for make in (exact, wide))
    for lattice in (lazy, pruned, lazy):  # by the kernel, by the arcs, and after a look
        found = lattice.get_tot_scores(True, log)
        torch.testing.assert_close(found, wanted)
        ours, theirs = (gradients(x, log_probs, graphs.scores) for x in (found, wanted))
        if log:  # Paths that use the same arcs in another order can tie.
            torch.testing.assert_close(ours, theirs)
        else:
            torch.testing.assert_close([x.sum() for x in ours], [x.sum() for x in theirs])
        for n, each in enumerate(paths):
            assert_has_the_arcs_of(lattice[n], each)
    assert torch.equal(lazy.arcs.values(), pruned.arcs.values())


@pytest.mark.parametrize("seed", range(40))
def test_pruning_keeps_what_its_limits_say(seed):
    graphs, log_probs, owners = random_problem(seed)
    rng = random.Random(seed)
    search, output = rng.choice([0.3, 1.5, 50]), rng.choice([1e-9, 1.0, 3.0, 50])
    least, most = sorted([rng.randint(0, 2), rng.randint(1, 3)])

    def keep(best):
        ranked = sorted(best, key=best.get, reverse=True)
        close = sum(best[state] >= best[ranked[0]] - search for state in ranked)
        return ranked[: min(max(close, least), most)]

    dense = k2.DenseFsaVec(log_probs, torch.tensor(ROWS))
    lattice = k2.intersect_dense_pruned(graphs, dense, search, output, least, most, None, "frame")
    for n, (sequence, start, length) in enumerate(ROWS):
        frames = log_probs[sequence, start : start + length].tolist()
        paths = listed(*owners[n], graphs.scores.tolist(), frames, keep)
        best = max(paths.values(), default=0)
        assert_has_the_arcs_of(lattice[n], [p for p, v in paths.items() if v >= best - output])


@both_semirings
@pytest.mark.parametrize("make", [exact, wide, lambda *a: exact(*a).clone()])
def test_gradcheck(make, log):
    graph, log_probs, _ = problem()

    def totals(log_probs, scores):
        graph.scores = scores
        dense = k2.DenseFsaVec(log_probs, torch.tensor(ROWS[:3]))
        return make(graph, dense).get_tot_scores(True, log)

    assert torch.autograd.gradcheck(totals, (log_probs, graph.scores))


@both_semirings
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_total_is_graph_scores_with_no_lattice_and_after_a_look(dtype, log, monkeypatch):
    graph, log_probs, dense = problem(dtype)
    segments, semiring = asrloss.Segments(*torch.tensor(ROWS).T), "log" if log else "tropical"
    wanted = asrloss.graph_score(graph, log_probs, segments, semiring=semiring, batch_first=True)
    with monkeypatch.context() as patch:
        patch.delattr(native, "intersect_dense")
        lattice = exact(graph, dense)
        assert (lattice.shape[0], lattice.requires_grad, lattice.is_cpu()) == (4, True, True)
        before = k2.get_tot_scores(lattice, log, dtype == torch.float32)
    with torch.inference_mode():
        assert lattice.num_arcs == len(lattice.scores) > 0
    for found in (before, lattice.get_tot_scores(dtype == torch.float64, log)):
        assert torch.equal(found, wanted)
        grads = (gradients(x, log_probs, graph.scores) for x in (found, wanted))
        torch.testing.assert_close(*grads, rtol=0, atol=0)
    assert lattice.scores.requires_grad


@pytest.mark.parametrize("leaf", [False, True])
def test_the_lattices_own_scores_get_a_gradient(leaf):
    graph, _, dense = problem()
    with torch.set_grad_enabled(not leaf):
        lattice = exact(graph, dense)
    assert lattice.get_tot_scores(True, True).requires_grad == (not leaf)
    lattice.requires_grad_().scores.retain_grad()
    lattice.get_tot_scores(True, True).sum().backward()
    torch.testing.assert_close(lattice.grad, lattice.get_arc_post(True, True).exp())


@pytest.mark.parametrize("how", ["assign", "in place", "data"])
def test_the_total_follows_edited_scores(how):
    graph, log_probs, dense = problem()
    lattice, plain = exact(graph, dense), wide(graph, dense)
    before = lattice.get_tot_scores(True, True)
    for each in (lattice, plain):
        if how == "assign":
            each.scores = each.scores * 0.5
        else:
            (each.scores.data if how == "data" else each.scores).mul_(0.5)
    found, wanted = (each.get_tot_scores(True, True) for each in (lattice, plain))
    assert not torch.allclose(found, before)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(gradients(x, log_probs, graph.scores) for x in (found, wanted)))


def test_later_changes_to_the_graph_do_not_reach_the_lattice():
    graph, _, dense = problem()
    graph.lm_scores, graph.name = graph.scores * 2, "first"
    graph.words = k2.RaggedTensor([[1], [], [2, 3], [], [4], []])
    lattice, wanted = exact(graph, dense), wide(graph, dense)
    with torch.no_grad():
        graph.scores += 1
    graph.labels[0], graph.aux_labels[1], graph.words.values[0] = 2, 9, 9
    graph.lm_scores, graph.name, graph.extra = torch.zeros(6), "second", torch.zeros(6)
    torch.testing.assert_close(
        lattice.get_tot_scores(True, True), wanted.get_tot_scores(True, True)
    )
    for name in ("scores", "labels", "aux_labels", "lm_scores"):
        assert torch.equal(getattr(lattice, name), getattr(wanted, name))
    assert lattice.words.tolist() == wanted.words.tolist()
    assert (lattice.name, hasattr(lattice, "extra")) == ("first", False)
    assert lattice.lm_scores.requires_grad
    assert str(exact(graph, dense)) == str(wide(graph, dense)) != str(wanted)


def test_a_later_change_to_log_probs_is_never_silent():
    graph, log_probs, dense = problem()
    lattice = exact(graph, dense)
    wanted = lattice.get_tot_scores(True, True)
    with torch.inference_mode():
        frames = log_probs * 1
        inferred = exact(graph, k2.DenseFsaVec(frames, torch.tensor(ROWS)))
        watched = exact(graph, k2.DenseFsaVec(log_probs, torch.tensor(ROWS)))
        frames += 1
        assert inferred.num_arcs
        assert torch.equal(inferred.get_tot_scores(True, True), wanted)
        unread = exact(graph, dense)
    assert torch.equal(unread.get_tot_scores(True, True), wanted)
    assert not unread.scores.requires_grad
    log_probs.detach().add_(1)
    for call in (lambda: watched.get_tot_scores(True, True), lambda: lattice.scores):
        with pytest.raises(ValueError, match="changed in place"):
            call()


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_are_plain_graphs(clone):
    graph, _, dense = problem()
    found = clone(exact(graph, dense))
    assert type(found) is k2.Fsa
    assert str(found) == str(wide(graph, clone(dense)))


def test_masks_that_add_up_to_minus_infinity_give_no_nan_after_a_look():
    lowest = torch.finfo(torch.float32).min
    graph = k2.Fsa.from_str("0 1 0\n0 1 1\n1 2 -1\n2")
    graph.scores = torch.tensor([lowest, 0, 0])
    log_probs = torch.tensor([[[lowest, 0]]], requires_grad=True)
    lattice = exact(graph, k2.DenseFsaVec(log_probs, torch.tensor([[0, 0, 1]])))
    assert lattice.scores.tolist() == [-math.inf, 0, 0]
    lattice.get_tot_scores(True, True).backward()
    assert log_probs.grad.tolist() == [[[0, 1]]]


def test_a_to_b_map_and_the_frame_attributes():
    graph, log_probs, dense = problem()
    graphs, chosen = k2.create_fsa_vec([graph] * 3), torch.tensor([2, 0, 2], dtype=torch.int32)
    lattice = exact(graphs, dense, a_to_b_map=chosen, seqframe_idx_name="row", frame_idx_name="t")
    found, wanted = (
        lattice.get_tot_scores(True, True),
        exact(graph, dense).get_tot_scores(True, True),
    )
    torch.testing.assert_close(found, wanted[chosen])
    torch.testing.assert_close(*(gradients(x, log_probs) for x in (found, wanted[chosen])))
    assert [(lattice[n].row - lattice[n].t).unique().item() for n in range(3)] == [10, 0, 10]
    graphs.scores = torch.zeros(graphs.num_arcs)
    plain = exact(graphs, dense, a_to_b_map=chosen)
    assert torch.equal(dense.scores[lattice.row, lattice.labels + 1], plain.scores)
    assert (dense.scores.isinf().sum(1) == torch.where(dense.scores[:, 0] == 0, 3, 1)).all()


@pytest.mark.parametrize("make", [exact, wide, lambda *a: exact(*a).clone()])
@pytest.mark.parametrize("text", ["", "0 1 1\n1 2 -1\n2"])
def test_an_empty_result(make, text):
    _, log_probs, dense = problem()
    lattice = make(k2.Fsa.from_str(text), dense)
    found = lattice.get_tot_scores(True, True)
    assert found.tolist() == [-math.inf] * 4
    assert not gradients(found, log_probs)[0].any()
    assert (lattice.num_arcs, k2.shortest_path(lattice, True).shape[0]) == (0, 4)


def test_nan_is_seen_and_padding_is_not():
    graph, log_probs, _ = problem()
    log_probs = log_probs.detach()
    log_probs[0, 1, 0] = log_probs[1, 4] = math.nan
    dense = k2.DenseFsaVec(log_probs, torch.tensor(ROWS))
    lattice = exact(graph, dense)
    for each in (lattice.clone(), lattice):
        assert each.get_tot_scores(True, True).isnan().tolist() == [False, True, False, False]
    with pytest.raises(ValueError, match=r"utterance 1 has NaN or \+inf at frame 1"):
        wide(graph, dense)


def test_a_pruned_search_refuses_a_path_whose_score_overflows():
    log_probs = torch.full((1, 3, 3), 1e308, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"utterance 0 has NaN or \+inf at frame 1"):
        wide(k2.ctc_topo(2), k2.DenseFsaVec(log_probs, torch.tensor([[0, 0, 3]])))


@pytest.mark.parametrize("make", [exact, wide])
def test_a_loss_under_torch_compile(make):
    def loss(log_probs, weights):
        tokens = k2.linear_fsa([1, 2])
        tokens.scores = weights * 2
        graph = k2.compose(k2.ctc_topo(2), tokens)
        dense = k2.DenseFsaVec(log_probs.log_softmax(2), torch.tensor(ROWS[:3]))
        return -make(graph, dense).get_tot_scores(True, True)

    leaves = draw(0).requires_grad_(), torch.ones(3, dtype=torch.float64, requires_grad=True)
    found, wanted = torch.compile(loss, backend="eager")(*leaves), loss(*leaves)
    assert torch.equal(found, wanted)
    torch.testing.assert_close(*(gradients(x, *leaves) for x in (found, wanted)))


def test_output_beam_is_optional():
    graph, _, dense = problem()
    found, wanted = k2.intersect_dense(graph, dense), wide(graph, dense)
    torch.testing.assert_close(*(each.get_tot_scores(True, True) for each in (found, wanted)))


def test_max_states_counts_the_whole_batch():
    graph, _, dense = problem()
    states = wide(graph, dense).arcs.tot_size(1)
    assert exact(graph, dense, max_states=states).arcs.tot_size(1) == states
    for limit in (states - 1, 1):
        with pytest.raises(ValueError, match=f"max_states is {limit};"):
            exact(graph, dense, max_states=limit).clone()


def test_allow_partial():
    graph = k2.Fsa.from_str("0 1 1 5 0.5\n1 2 2 6 0.25\n2 3 -1 -1 9\n3", acceptor=False)
    dense = k2.DenseFsaVec(torch.zeros(1, 2, 3), torch.tensor([[0, 0, 1], [0, 0, 2]]))
    lattice = wide(graph, dense, allow_partial=True)
    assert lattice.get_tot_scores(True, True).tolist() == [0.5, 9.75]
    assert lattice.aux_labels.tolist() == [5, -1, 5, 6, -1]


def test_half_precision_strides_and_truncation():
    graph = k2.Fsa.from_str(LOOP, acceptor=False)
    half = draw(0, torch.bfloat16).permute(2, 1, 0).contiguous().permute(2, 1, 0)
    dense = k2.DenseFsaVec(half, torch.tensor([[1, 1, 6]]), allow_truncate=2)
    plain = k2.DenseFsaVec(half.float().contiguous(), torch.tensor([[1, 1, 4]]))
    assert (dense.duration.tolist(), dense.dim0(), dense.to("cpu")) == ([4], 1, dense)
    assert torch.equal(exact(graph, dense).scores, exact(graph, plain).scores)


def test_bad_arguments():
    graph, log_probs, dense = problem()
    two, pruned = k2.create_fsa_vec([graph] * 2), k2.intersect_dense_pruned
    for call, message in [
        (lambda: k2.DenseFsaVec(log_probs[0], torch.tensor(ROWS)), "log_probs"),
        (lambda: k2.DenseFsaVec(log_probs, torch.tensor([0, 0, 1])), "supervision_segments"),
        (lambda: k2.DenseFsaVec(log_probs, torch.ones(1, 3)), "supervision_segments.*integers"),
        (lambda: k2.DenseFsaVec(log_probs, torch.tensor([[0, 1, 5]])), "segments: segment 0"),
        (lambda: exact(graph, log_probs), "b_fsas"),
        (lambda: exact(two, dense), "2 graphs for the 4 segments"),
        (lambda: exact(two, dense, a_to_b_map=[0]), "1 entries for the 2 graphs of a_fsas"),
        (lambda: exact(two, dense, a_to_b_map=[0, 4]), r"a_to_b_map\[1\] is 4, .* 0 to 3"),
        (lambda: exact(two, dense, a_to_b_map=[0, -1]), "graph 1 has -1"),
        (lambda: exact(k2.Fsa.from_str("0 1 3\n1 2 -1\n2"), dense), "arc 0 of graph 0 has label 3"),
        (lambda: exact(graph, dense, frame_idx_name="aux_labels"), "frame_idx_name"),
        (lambda: exact(graph, dense, max_states=5).labels, "max_states is 5"),
        (lambda: exact(graph, dense, max_arcs=5).labels, "max_arcs is 5"),
        (lambda: pruned(graph, dense, 9, 9, 30, 20), "min_active_states=30 contradicts"),
        (lambda: pruned(graph, dense, 9, 9, 0, 0), "max_active_states"),
        (lambda: pruned(graph, dense, -1, 9, 0, 9), "search_beam"),
        (lambda: pruned(graph, dense, 9, math.nan, 0, 9), "output_beam"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
