"""The scores and paths of acyclic graphs, against a list of all their paths."""

import math
import random
from collections import Counter

import pytest
import torch

import asrloss.fsa as k2

pytestmark = pytest.mark.sanitized

both_semirings = pytest.mark.parametrize("log", [True, False], ids=["log", "tropical"])
METHODS = ["get_tot_scores", "get_forward_scores", "get_backward_scores", "get_arc_post"]


def random_dag(rng):
    """Arcs and the number of states. It is not top-sorted, and has dead and unreachable states."""
    size = rng.randint(1, 6)
    order = rng.sample(range(size), size)
    if rng.random() < 0.7:
        order.sort(key=lambda state: state != 0)
    pairs = [sorted(rng.sample(range(size), 2)) for _ in range(2 * size * (size > 1))]
    arcs = [(order[a], order[b], rng.randrange(3)) for a, b in pairs]
    arcs += [(rng.randrange(size), size, -1) for _ in range(2)]
    return sorted(arcs, key=lambda arc: arc[0]), size + 1


def random_vector(seed, masked=0.1):
    rng = random.Random(seed)
    graphs = [random_dag(rng) for _ in range(3)]
    graphs.insert(rng.randrange(4), ([], 0))
    texts = [[f"{a} {b} {c}" for a, b, c in arcs] + [f"{n - 1}"] * (n > 0) for arcs, n in graphs]
    fsas = k2.create_fsa_vec([k2.Fsa.from_str("\n".join(lines)) for lines in texts])
    values = [rng.gauss(0, 2) if rng.random() > masked else -math.inf for _ in fsas.labels]
    fsas.scores = torch.tensor(values, dtype=torch.float64, requires_grad=True)
    fsas.place = torch.arange(fsas.num_arcs)
    return graphs, fsas


def paths(arcs, first, origin, goal):
    """As tuples of arc indexes, which count from `first`."""
    if origin == goal:
        return [()]
    return [
        (first + i, *rest)
        for i, (source, destination, _) in enumerate(arcs)
        if source == origin
        for rest in paths(arcs, first, destination, goal)
    ]


def total(listed, scores, log):
    values = [value for path in listed if (value := scores[list(path)].sum()) > -math.inf]
    if not values:
        return scores[:0].sum() - math.inf
    return torch.stack(values).logsumexp(0) if log else torch.stack(values).max()


def with_offsets(graphs):
    first = 0
    for arcs, size in graphs:
        yield arcs, size, first, paths(arcs, first, 0, size - 1)
        first += len(arcs)


def enumerated(method, graphs, scores, log):
    found = []
    for arcs, size, first, whole in with_offsets(graphs):
        everything = total(whole, scores, log)
        if method == "get_tot_scores":
            found.append(everything)
        elif method == "get_arc_post":
            for arc in range(first, first + len(arcs)):
                through = total([path for path in whole if arc in path], scores, log)
                found.append(through - everything if through > -math.inf else through)
        else:
            for state in range(size):
                ends = (0, state) if method == "get_forward_scores" else (state, size - 1)
                found.append(total(paths(arcs, first, *ends), scores, log))
    return torch.stack(found)


@both_semirings
@pytest.mark.parametrize("method", METHODS)
def test_values_and_gradients_equal_enumeration(method, log):
    for seed in range(25):
        graphs, fsas = random_vector(seed)
        found = getattr(fsas, method)(True, log)
        wanted = enumerated(method, graphs, fsas.scores, log)
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-12)
        upstream = torch.randn(len(found), generator=torch.Generator().manual_seed(seed)).double()
        grads = [torch.autograd.grad(each, fsas.scores, upstream) for each in (found, wanted)]
        torch.testing.assert_close(*grads, rtol=0, atol=1e-12)
        assert torch.equal(getattr(fsas, method)(False, log), found.float())


@both_semirings
@pytest.mark.parametrize("method", METHODS)
def test_gradcheck(method, log):
    _, fsas = random_vector(3, masked=0)

    def finite_values(scores):
        fsas.scores = scores
        values = getattr(fsas, method)(True, log)
        return values[values.isfinite()]

    assert len(finite_values(fsas.scores)) > 1
    assert torch.autograd.gradcheck(finite_values, fsas.scores)


def test_second_derivatives_raise():
    _, fsas = random_vector(3, masked=0)
    found = fsas.get_tot_scores(True, True).max()
    (grad,) = torch.autograd.grad(found, fsas.scores, create_graph=True)
    with pytest.raises(RuntimeError, match="second"):
        (found + grad.square().sum()).backward()


def test_a_huge_mask_leaves_posteriors_that_sum_to_one():
    fsa = k2.Fsa.from_str("0 1 1 -1e30\n1 2 1 0\n1 2 2 0\n2 3 -1 0\n3").requires_grad_()
    fsa.get_tot_scores(True, True).backward()
    assert fsa.grad.tolist() == [1, 0.5, 0.5, 1]


@both_semirings
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_spoils_only_its_own_graph(log, poison):
    fsas = k2.create_fsa_vec([k2.Fsa.from_str("0 1 1 0\n0 2 -1 2\n2")] * 2)
    fsas.scores = torch.tensor([poison, 2, 0, 2], requires_grad=True)
    found = fsas.get_tot_scores(True, log)
    found.sum().backward()
    assert found.isnan().tolist() == [True, False]
    assert fsas.grad[:2].isnan().all()
    assert fsas.grad[2:].tolist() == [0, 1]
    assert k2.prune_on_arc_post(fsas, 0.5, True).labels.tolist() == [1, -1, -1]
    for call in (lambda: k2.shortest_path(fsas, True), lambda: k2.random_paths(fsas, True, 1)):
        with pytest.raises(ValueError, match=r"graph 0 has NaN or \+inf on arc 0"):
            call()


@pytest.mark.parametrize("method", METHODS)
def test_a_cycle_is_named(method):
    # State 1 lies behind the cycle, and is the first that cannot be scored.
    cyclic = k2.Fsa.from_str("0 2 1\n1 4 -1\n2 3 1\n3 2 1\n3 1 1\n4")
    with pytest.raises(ValueError, match=r"graph 1 .* state [23] is on a cycle"):
        getattr(k2.create_fsa_vec([k2.Fsa.from_str("0 1 -1\n1"), cyclic]), method)(True, True)


def test_a_chain_of_a_million_states():
    size = 1_000_000
    arcs = torch.zeros(size, 4, dtype=torch.int32)
    arcs[:, 0], arcs[:, 1], arcs[-1, 2] = torch.arange(size), torch.arange(size) + 1, -1
    chain = k2.Fsa(arcs)
    chain.scores = torch.ones(size, requires_grad=True)
    found = k2.shortest_path(chain, True).get_tot_scores(True, True)
    found.backward()
    assert found.item() == size
    assert (chain.grad == 1).all()


def test_the_older_function():
    _, fsas = random_vector(1)
    for log in (True, False):
        single, double = fsas.get_tot_scores(False, log), fsas.get_tot_scores(True, log)
        torch.testing.assert_close(k2.get_tot_scores(fsas, log, True), single)
        torch.testing.assert_close(k2.get_tot_scores(fsas, log, use_float_scores=False), double)
        torch.testing.assert_close(k2.get_tot_scores(fsas, log, use_double_scores=True), double)
    with pytest.raises(ValueError, match="contradicts"):
        k2.get_tot_scores(fsas, True, True, use_double_scores=True)
    with pytest.raises(TypeError, match="use_float_scores"):
        k2.get_tot_scores(fsas, True)
    with pytest.raises(TypeError, match="log_semiring"):
        fsas.get_tot_scores(True, "tropical")


def probabilities(whole, scores):
    everything = total(whole, scores, True)
    values = {path: total([path], scores, True) for path in whole}
    return {path: (v - everything).exp().item() for path, v in values.items() if v > -math.inf}


@pytest.mark.parametrize("seed", range(20))
def test_best_sampled_and_pruned_paths(seed):
    graphs, fsas = random_vector(seed)
    best, drawn = k2.shortest_path(fsas, True), k2.random_paths(fsas, True, 50).tolist()
    likely = []
    for n, (arcs, _, first, whole) in enumerate(with_offsets(graphs)):
        shares = probabilities(whole, fsas.scores)
        assert tuple(best[n].place.tolist()) == max(shares, key=shares.get, default=())
        counts = Counter(map(tuple, drawn[n]))
        assert set(counts) <= set(shares)
        assert len(drawn[n]) == 50 * bool(shares)
        assert all(abs(counts[path] - 50 * share) <= 1 for path, share in shares.items())
        for arc in range(first, first + len(arcs)):
            likely += [arc] * (sum(p for path, p in shares.items() if arc in path) >= 0.2)
    assert torch.equal(best.labels, fsas.labels[best.place])
    found, wanted = best.get_tot_scores(True, True), fsas.get_tot_scores(True, False)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), fsas.scores) for x in (found, wanted))
    )

    pruned = k2.prune_on_arc_post(fsas, 0.2, True)
    assert pruned.place.tolist() == likely
    assert torch.equal(pruned.arcs.values(), fsas.arcs.values()[likely])


def test_long_random_paths_do_not_run_out_of_digits():
    lines = [f"{i} {i + 1} {label}" for i in range(400) for label in (0, 1)]
    fsa = k2.Fsa.from_str("\n".join([*lines, "400 401 -1", "401"]))
    drawn = k2.random_paths(fsa, True, 4).tolist()[0]
    assert [path[:2] for path in drawn] == [[0, 2], [0, 3], [1, 2], [1, 3]]
    assert all(150 < fsa.labels[path[:-1]].sum() < 250 for path in drawn)


def test_bad_arguments():
    _, fsas = random_vector(0)
    with pytest.raises(ValueError, match="num_paths"):
        k2.random_paths(fsas, True, 0)
    with pytest.raises(ValueError, match="threshold_prob"):
        k2.prune_on_arc_post(fsas, 1.5, True)
    with pytest.raises(TypeError, match="fsa must be an Fsa"):
        k2.shortest_path([fsas], True)
    chain = k2.Fsa.from_str("0 1 1\n1 2 -1\n2")
    chain.scores = torch.full((2,), 1e308, dtype=torch.float64)
    with pytest.raises(ValueError, match="overflows"):
        k2.random_paths(chain, True, 1)
