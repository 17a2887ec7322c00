"""Each graph algorithm against path enumeration, algebraic laws and finite differences."""

import itertools
import math
import random

import pytest
import torch
from enumeration import assert_equivalent, best_paths, paths, random_graph, table, total, weights

import asrloss.fsa as k2

pytestmark = pytest.mark.sanitized

SEEDS = range(60)
OUTPUTS = [None, "plain", "ragged"]
Pushing = k2.DeterminizeWeightPushingType


def graphs(**options):
    return [random_graph(seed, **options) for seed in SEEDS]


def pairs(first, second, **options):
    return [
        (random_graph(s, outputs=first, **options), random_graph(s + 999, outputs=second))
        for s in SEEDS
    ]


def joined(*parts):
    return [
        (sum((p[0] for p in row), ()), sum((p[1] for p in row), ()), sum(p[2] for p in row))
        for row in itertools.product(*parts)
    ]


def assert_connected(fsa):
    arcs, reached, reaching = table(fsa), {0}, {fsa.shape[0] - 1}
    for _ in range(fsa.shape[0]):
        reached |= {d for s, d, _ in arcs if s in reached}
        reaching |= {s for s, d, _ in arcs if d in reaching}
    assert fsa.shape[0] == 0 or reached == reaching == set(range(fsa.shape[0]))


@pytest.mark.parametrize("outputs", OUTPUTS)
def test_arc_sort(outputs):
    for fsa in graphs(outputs=outputs, cyclic=True):
        result, arc_map = k2.arc_sort(fsa, ret_arc_map=True)
        arcs = table(fsa)
        order = sorted(range(len(arcs)), key=lambda i: (arcs[i][0], arcs[i][2] % 99, arcs[i][1]))
        assert arc_map.tolist() == order and arc_map.dtype == torch.int32
        assert_equivalent(paths(result, 4), paths(fsa, 4))
        assert k2.arc_sort(result) is result


@pytest.mark.parametrize("outputs", OUTPUTS)
def test_top_sort(outputs):
    for fsa in graphs(outputs=outputs):
        result = k2.top_sort(fsa)
        assert all(source < destination for source, destination, _ in table(result))
        assert (result.shape, result.num_arcs) == (fsa.shape, fsa.num_arcs)
        assert_equivalent(paths(result), paths(fsa))


@pytest.mark.parametrize("outputs", OUTPUTS)
def test_connect(outputs):
    for fsa in graphs(outputs=outputs, cyclic=True):
        result = k2.connect(fsa)
        assert_connected(result)
        assert_equivalent(paths(result, 4), paths(fsa, 4))
        assert k2.connect(result) is result


@pytest.mark.parametrize("outputs", OUTPUTS)
def test_reverse(outputs):
    for fsa in graphs(outputs=outputs, cyclic=True):
        expected = [(x[::-1], y[::-1], score) for x, y, score, _ in paths(fsa, 4)]
        assert_equivalent(paths(k2.reverse(fsa), 4), expected)


@pytest.mark.parametrize("outputs", ["plain", "ragged"])
def test_invert_and_project(outputs):
    for fsa in graphs(outputs=outputs, shuffle=False):
        listed = paths(fsa)
        result, arc_map = k2.invert(fsa, ret_arc_map=True)
        assert_equivalent(paths(result), [(y, x, score) for x, y, score, _ in listed])
        assert all(source < destination for source, destination, _ in table(result))
        assert result.scores.tolist() == [fsa.scores[i] if i >= 0 else 0 for i in arc_map]
        assert_equivalent(paths(k2.project(fsa)), [(x, x, s) for x, _, s, _ in listed])
        assert_equivalent(paths(k2.project(fsa, "output")), [(y, y, s) for _, y, s, _ in listed])
        assert paths(fsa) == listed


@pytest.mark.parametrize(("first", "second"), [(None, None), ("plain", None), ("plain", "ragged")])
def test_union_and_concat(first, second):
    for a, b in pairs(first, second, cyclic=True):
        left, right = paths(a, 3), paths(b, 3)
        assert_equivalent(paths(k2.union(k2.create_fsa_vec([a, b])), 3), left + right)
        expected = [path for path in joined(left, right) if len(path[0]) <= 3]
        for result in (k2.concat(a, b), k2.concat([a, b]), k2.concat(k2.create_fsa_vec([a, b]))):
            assert_equivalent(paths(result, 3), expected)


@pytest.mark.parametrize("outputs", OUTPUTS)
def test_closure(outputs):
    for fsa in graphs(outputs=outputs, cyclic=True, labels=(0, 1, 2, 3)):
        once = paths(fsa, 3)
        if any(not path[0] for path in once):  # Its closure has infinitely many paths a sequence.
            fsa = k2.concat(fsa, k2.linear_fsa([4]))
            once = paths(fsa, 3)
        expected, latest = [], [((), (), 0.0)]
        while latest:
            expected += latest
            latest = [path for path in joined(latest, once) if len(path[0]) <= 3]
        assert_equivalent(paths(k2.closure(fsa), 3), expected)


@pytest.mark.parametrize("special", [True, False])
def test_intersect(special):
    for a, b in pairs("plain", None, cyclic=True):
        right = paths(b, zero_is_label=not special)
        expected = [
            (x, y, score + other)
            for x, y, score, _ in paths(a, 4, not special)
            for read, _, other, _ in right
            if read == x
        ]
        result, map_a, map_b = k2.intersect(a, b, special, ret_arc_maps=True)
        listed = paths(result, zero_is_label=not special)
        assert len(listed) == len(expected)
        assert_equivalent(listed, expected)
        padded_a, padded_b = (torch.cat([fsa.scores, torch.zeros(1)]) for fsa in (a, b))
        assert torch.equal(result.scores, padded_a[map_a] + padded_b[map_b])


@pytest.mark.parametrize("first", ["plain", "ragged"])
@pytest.mark.parametrize("second", OUTPUTS)
def test_compose_has_one_path_for_each_pair(first, second):
    matches = 0
    for a, b in pairs(first, second):
        right = paths(b)
        expected = [(x, y, z, s + t) for x, y, s, _ in paths(a) for w, z, t, _ in right if w == y]
        result = k2.compose(a, b, inner_labels="inner")
        assert len(paths(result)) == len(expected)
        assert_equivalent(paths(result), [(x, z, score) for x, _, z, score in expected])
        result.aux_labels = result.inner
        assert_equivalent(paths(result), [(x, y, score) for x, y, _, score in expected])
        matches += len(expected)
    assert matches > 100


def test_self_loops_stand_in_for_special_epsilons():
    for seed in SEEDS:
        a, b = random_graph(seed, outputs="plain"), random_graph(seed + 999, labels=(1, 2))
        looped = k2.add_epsilon_self_loops(b)
        assert table(k2.remove_epsilon_self_loops(looped)) == table(b)
        assert_equivalent(paths(k2.compose(a, looped, False)), paths(k2.compose(a, b)))


def test_intersect_device_follows_its_map():
    left, right = graphs(outputs="plain")[:4], graphs(cyclic=True)[:9]
    chosen = [3, 0, 0, 2, 1, 3, 2, 2, 0]
    result = k2.intersect_device(
        k2.create_fsa_vec(left), k2.create_fsa_vec(right), torch.tensor(chosen, dtype=torch.int32)
    )
    for j, i in enumerate(chosen):
        assert str(result[j]) == str(k2.intersect(left[i], right[j], False))


@pytest.mark.parametrize("outputs", OUTPUTS)
def test_remove_epsilon(outputs):
    for fsa in graphs(outputs=outputs, cyclic=True):
        listed = paths(fsa, 3)
        best, summed = k2.remove_epsilon(fsa), k2.remove_epsilon(fsa, log_semiring=True)
        for result in (best, summed):
            assert 0 not in result.labels
            assert_connected(result)
        actual, expected = (best_paths(each).values() for each in (paths(best, 3), listed))
        assert_equivalent(actual, expected)
        assert weights(paths(summed, 3), True) == pytest.approx(weights(listed, True), abs=1e-9)
        looped = k2.remove_epsilon_and_add_self_loops(fsa)
        assert (looped.labels == 0).sum() == max(looped.shape[0] - 1, 0)
        unlooped = paths(k2.remove_epsilon_self_loops(looped), 3)
        assert_equivalent(best_paths(unlooped).values(), expected)


def with_epsilon_cycles(seed):
    rng = random.Random(seed)
    arcs = [
        (source, rng.randrange(5), rng.choice([0, 0, 0, 1, 2]))
        for source in range(5)
        for _ in range(3)
    ]
    arcs = sorted([*arcs, (rng.randrange(5), 5, -1), (4, 5, -1)])
    fsa = k2.Fsa.from_str("".join(f"{s} {d} {x} 0.0\n" for s, d, x in arcs) + "5")
    fsa.scores = torch.tensor([rng.uniform(-3, -1.2) for _ in arcs], dtype=torch.float64)
    return fsa


def sequence_weight(fsa, sequence, log):
    """By adding one arc at a time until nothing changes, since the paths are infinitely many."""
    arcs = list(zip(table(fsa), fsa.scores.tolist(), strict=True))
    wanted, ends, latest = [*sequence, -1], [], {(0, 0): 0.0}
    while latest and max(latest.values()) > -45:
        following = {}
        for (state, position), weight in latest.items():
            for (source, destination, label), score in arcs:
                if source == state and label in (0, wanted[position]):
                    key = (destination, position + (label != 0))
                    following.setdefault(key, []).append(weight + score)
        ends += following.pop((fsa.shape[0] - 1, len(wanted)), [])
        latest = {key: total(scores, log) for key, scores in following.items()}
    return total(ends, log)


@pytest.mark.parametrize("log", [False, True])
def test_remove_epsilon_with_cycles_of_epsilons(log):
    members = [with_epsilon_cycles(seed) for seed in range(15)]
    result = k2.remove_epsilon(k2.create_fsa_vec(members), log_semiring=log)
    assert 0 not in result.labels
    for i, fsa in enumerate(members):
        actual = weights(paths(result[i], 2), log)
        for sequence in [(), (1,), (2,), (2, 1)]:
            expected = sequence_weight(fsa, sequence, log)
            assert actual.get((sequence, sequence), -math.inf) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("outputs", OUTPUTS)
@pytest.mark.parametrize("grad", [False, True])
def test_determinize(outputs, grad):
    for fsa, pushing in zip(graphs(outputs=outputs), itertools.cycle(Pushing), strict=False):
        result = k2.determinize(fsa.requires_grad_(grad), pushing)
        keys = [(source, label % 99) for source, _, label in table(result)]
        assert keys == sorted(set(keys))
        expected = best_paths(paths(fsa, zero_is_label=True)).values()
        assert_equivalent(paths(result, zero_is_label=True), expected)


@pytest.mark.parametrize("grad", [False, True])
def test_determinize_with_cycles_is_right_or_refuses(grad):
    refusals = 0
    for fsa in graphs(cyclic=True, labels=(1, 2)):
        try:
            result = k2.determinize(fsa.requires_grad_(grad), max_steps=20_000)
        except ValueError as error:
            assert "did not end" in str(error)
            refusals += 1
        else:
            assert_equivalent(paths(result, 5), best_paths(paths(fsa, 5)).values())
    assert 0 < refusals < len(SEEDS) / 2


def test_determinize_always_ends_on_unweighted_graphs():
    for fsa in graphs(cyclic=True, labels=(1, 2)):
        fsa.scores = torch.zeros(fsa.num_arcs)
        assert_equivalent(paths(k2.determinize(fsa), 5), best_paths(paths(fsa, 5)).values())


LAWS = {
    "compose is associative": lambda a, b, c: (
        k2.compose(k2.compose(a, b), c),
        k2.compose(a, k2.compose(b, c)),
    ),
    "compose distributes over union": lambda a, b, c: (
        k2.compose(a, k2.union([b, c])),
        k2.union([k2.compose(a, b), k2.compose(a, c)]),
    ),
    "concat is associative": lambda a, b, c: (k2.concat(k2.concat(a, b), c), k2.concat(a, b, c)),
    "concat distributes over union": lambda a, b, c: (
        k2.concat(k2.union([a, b]), c),
        k2.union([k2.concat(b, c), k2.concat(a, c)]),
    ),
    "invert turns compose round": lambda a, b, c: (
        k2.invert(k2.compose(a, b)),
        k2.compose(k2.invert(b), k2.invert(a)),
    ),
    "reverse turns concat round": lambda a, b, c: (
        k2.reverse(k2.concat(a, b)),
        k2.concat(k2.reverse(b), k2.reverse(a)),
    ),
    "reverse commutes with compose": lambda a, b, c: (
        k2.reverse(k2.compose(a, b)),
        k2.compose(k2.reverse(a), k2.reverse(b)),
    ),
    "intersect is commutative": lambda a, b, c: (
        k2.intersect(a, k2.project(b)),
        k2.intersect(k2.project(b), a),
    ),
    "closure unrolls": lambda a, b, c: (
        k2.intersect(k2.closure(once := k2.concat(a, k2.linear_fsa([1]))), k2.project(b)),
        k2.intersect(k2.union([k2.concat([]), k2.concat(once, k2.closure(once))]), k2.project(b)),
    ),
}


@pytest.mark.parametrize("law", LAWS)
def test_laws(law):
    count = 0
    for seed in range(25):
        members = (random_graph(seed + 100 * k, outputs="plain") for k in range(3))
        left, right = map(paths, LAWS[law](*members))
        assert_equivalent(left, right)
        count += len(left)
    assert count > 10


OPERATIONS = {
    "arc_sort": lambda a, b: k2.arc_sort(a),
    "top_sort": lambda a, b: k2.top_sort(a),
    "connect": lambda a, b: k2.connect(a),
    "reverse": lambda a, b: k2.reverse(a),
    "closure": lambda a, b: k2.closure(a),
    "concat": k2.concat,
    "invert": lambda a, b: k2.invert(b),
    "project": lambda a, b: k2.project(b, "output"),
    "intersect": lambda a, b: k2.intersect(a, k2.project(b)),
    "compose": k2.compose,
    "compose ragged": lambda a, b: k2.compose(b, a),
    "add_epsilon_self_loops": lambda a, b: k2.add_epsilon_self_loops(a),
    "remove_epsilon_self_loops": lambda a, b: k2.remove_epsilon_self_loops(a),
    "remove_epsilon": lambda a, b: k2.remove_epsilon(a),
    "remove_epsilon log": lambda a, b: k2.remove_epsilon(a, log_semiring=True),
    "remove_epsilon_and_add_self_loops": lambda a, b: k2.remove_epsilon_and_add_self_loops(b),
    "determinize": lambda a, b: k2.determinize(a),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_vector_gives_what_its_graphs_give(name):
    members = pairs("plain", "ragged")[:8]
    empty = k2.connect(k2.Fsa.from_str("0 1 1 1 0.5\n2"))
    members.insert(3, (empty, empty))
    result = OPERATIONS[name](*map(k2.create_fsa_vec, zip(*members, strict=True)))
    assert result.shape == (len(members), None, None)
    for i, (a, b) in enumerate(members):
        single = OPERATIONS[name](a, b)
        assert single.shape[1:] == (None,)
        if "self_loops" not in name and name != "closure":
            actual, expected = (best_paths(paths(each)).values() for each in (result[i], single))
            assert_equivalent(actual, expected)
        if name != "determinize":  # It returns a graph that is deterministic already.
            assert (result[i].shape, table(result[i])) == (single.shape, table(single))
            assert result[i].scores.tolist() == single.scores.tolist()


def check_gradient(function, *members):
    def of_scores(*scores):
        for fsa, each in zip(members, scores, strict=True):
            fsa.scores = each
        return function(*members)

    inputs = [fsa.scores.detach().requires_grad_() for fsa in members]
    assert of_scores(*inputs).numel() > 0
    assert torch.autograd.gradcheck(of_scores, inputs, fast_mode=True)


def vectors():
    return map(k2.create_fsa_vec, zip(*pairs("plain", "ragged")[:6], strict=True))


@pytest.mark.parametrize("name", OPERATIONS)
def test_gradcheck(name):
    check_gradient(lambda a, b: OPERATIONS[name](a, b).scores, *vectors())


def test_gradcheck_of_union_and_intersect_device():
    chosen = torch.tensor([0, 0, 5, 2, 2, 1])
    check_gradient(
        lambda a, b: k2.union(k2.intersect_device(a, k2.project(b), chosen)).scores, *vectors()
    )


@pytest.mark.parametrize("log", [False, True])
def test_gradcheck_through_cycles_of_epsilons(log):
    vector = k2.create_fsa_vec([with_epsilon_cycles(seed) for seed in range(8)])
    check_gradient(lambda fsa: k2.remove_epsilon(fsa, log_semiring=log).scores, vector)


@pytest.mark.parametrize("pushing", Pushing)
@pytest.mark.parametrize("log", [False, True])
def test_gradcheck_of_totals_after_determinize(pushing, log):
    vector = k2.create_fsa_vec([fsa for fsa in graphs()[:8] if paths(fsa)])
    check_gradient(lambda fsa: k2.determinize(fsa, pushing).get_tot_scores(True, log), vector)


def test_log_epsilon_removal_keeps_the_gradient_even_with_impossible_arcs():
    for fsa in graphs():
        fsa.scores[::4] = -math.inf
        listed = [path for path in paths(fsa) if path[2] > -math.inf]
        whole = total([path[2] for path in listed], log=True)
        counts = [
            sum(math.exp(score - whole) for _, _, score, arcs in listed if i in arcs)
            for i in range(fsa.num_arcs)
        ]
        result = k2.remove_epsilon(fsa.requires_grad_(), log_semiring=True)
        actual = k2.create_fsa_vec([result]).get_tot_scores(True, True)
        actual.backward()
        assert actual.item() == pytest.approx(whole, abs=1e-9)
        assert fsa.grad.tolist() == pytest.approx(counts, abs=1e-9)


@pytest.mark.parametrize("modified", [False, True])
def test_ctc_graphs_accept_the_alignments(modified):
    topology = k2.ctc_topo(2, modified)
    for target in [[], [1], [1, 1], [2, 1, 1]]:
        expected = []
        for length in range(6):
            for frames in itertools.product(range(3), repeat=length):
                runs = [(x, len(list(run))) for x, run in itertools.groupby(frames) if x]
                choices = [range(1, (n if modified else 1) + 1) for _, n in runs]
                for parts in itertools.product(*choices):
                    cuts = list(zip(runs, parts, strict=True))
                    if [x for (x, _), k in cuts for _ in range(k)] == target:
                        ways = math.prod(math.comb(n - 1, k - 1) for (_, n), k in cuts)
                        expected += [(frames, tuple(target), 0.0)] * ways
        composed = k2.compose(topology, k2.linear_fsa(target))
        for graph in (k2.ctc_graph([target], modified)[0], composed):
            assert_equivalent(paths(graph, 5, zero_is_label=True), expected)
