"""k2's transducer functions, against k2's values and against every path."""

import json
import math

import pytest
import torch
from harness import randn
from locations import ROOT
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transducer_paths import expected, log_total, path_scores

import asrloss.fsa as k2
from asrloss.engine import _tiles
from asrloss.fsa.transducers._mixture import Mixture

pytestmark = pytest.mark.sanitized

REFERENCE = json.loads((ROOT / "tests/samples/transducer.json").read_text("utf-8"))
topologies = pytest.mark.parametrize("topology", ["regular", "modified", "constrained"])
# With an empty transcript, one frame, and more tokens than frames.
TARGETS, LENGTHS = [[1, 3, 3], [], [2], [1, 2, 3]], [5, 4, 1, 2]
SYMBOLS = torch.tensor([[*row, *[-100] * (4 - len(row))] for row in TARGETS])
BOUNDARY = torch.tensor([[0, 0, len(row), t] for row, t in zip(TARGETS, LENGTHS, strict=True)])


@pytest.fixture(params=[0, 30, 90], ids=["the CPU's kernel", "blocks of one", "blocks of three"])
def blocks(request, monkeypatch):
    """Blocks are how torch computes the simple loss, as it does on a GPU."""
    if request.param:
        monkeypatch.setattr(_tiles, "_CPU_ELEMENTS", request.param)
        monkeypatch.setattr(Mixture, "_is_native", lambda *_: False)


def gradients(loss, *leaves):
    """Even an infinite loss is differentiated."""
    found = torch.autograd.grad(loss, leaves, torch.ones_like(loss), retain_graph=True)
    return [each.cpu() for each in (loss.detach(), *found)]


def close(found, wanted, tolerance=1e-5):
    assert_close(list(found), list(wanted), rtol=tolerance, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize("given", [x for x in REFERENCE if x["function"].startswith("fsa.")])
def test_the_values_of_k2(given, backend):
    tensors = {k: torch.tensor(v, device=backend.device) for k, v in given["tensors"].items()}
    wanted = dict(given["expected"])
    leaves = [tensors[name].requires_grad_() for name in wanted["grads"]]
    loss = getattr(k2, given["function"][4:])(**tensors, **given["options"])
    found, names = [], [name for name in ("px_grad", "py_grad", "ranges") if name in wanted]
    if names:
        loss, shares = loss
        found = [*shares, k2.get_rnnt_prune_ranges(*shares, tensors["boundary"], 3)][: len(names)]
    values = [wanted["value"], *wanted["grads"].values(), *(wanted[name] for name in names)]
    found = gradients(loss, *leaves) + [each.cpu() for each in found]
    assert_close(found, list(map(torch.tensor, values)), rtol=0, atol=1e-4)


@topologies
@pytest.mark.parametrize("confidence", [1, 300])
def test_the_simple_loss_even_where_its_normaliser_underflows(
    topology, confidence, backend, blocks
):
    lm, am = (confidence * randn(4, size, 5, seed=size).double() for size in (5, 6))
    losses, of_logits = expected(
        am[:, :, None] + lm[:, None], TARGETS, LENGTHS, topology=topology, delay_penalty=0.2
    )
    for n, (_, _, tokens, frames) in enumerate(BOUNDARY):
        lm[n, tokens + 1 :], am[n, frames:] = math.nan, math.nan
    for dtype, tolerance in ((torch.float32, 1e-5 * confidence**0.5), (torch.float64, 1e-10)):
        leaves = [x.to(backend.device, dtype, copy=True).requires_grad_() for x in (lm, am)]
        loss = k2.rnnt_loss_simple(*leaves, SYMBOLS, 0, BOUNDARY, topology, 0.2, "none")
        close(gradients(loss, *leaves), [losses, of_logits.sum(1), of_logits.sum(2)], tolerance)


@pytest.mark.parametrize("scales", [(0.25, 0.0), (0.2, 0.3), (1.0, 0.0), (0.0, 1.0)])
def test_the_smoothed_weights_by_their_formula(scales, blocks):
    lm, am = (60 * randn(2, size, 5, seed=size).double().requires_grad_() for size in (3, 4))
    symbols = torch.tensor([[1, 3], [2, 2]])
    unigram = lm.softmax(2).mean((0, 1)).log()
    mixed = (1 - sum(scales)) * (am[:, None] + lm[:, :, None]).log_softmax(3)
    mixed = mixed + scales[0] * lm.log_softmax(2)[:, :, None]
    mixed = mixed + scales[1] * (am + unigram).log_softmax(2)[:, None]
    px = mixed[:, :2].gather(3, symbols[:, :, None, None].expand(2, 2, 4, 1))[..., 0]
    found = k2.get_rnnt_logprobs_smoothed(lm, am, symbols, 4, *scales, rnnt_type="modified")
    wanted = px, mixed[..., 4]
    close(found, wanted, 1e-9)
    close(*(gradients(torch.cat(each, 1).sin(), lm, am) for each in (found, wanted)), 1e-9)


@pytest.mark.parametrize("scales", [(0.25, 0.0), (0.2, 0.3), (1.0, 0.0), (0.0, 1.0)])
@pytest.mark.parametrize("peak", [0, 25])
def test_the_smoothed_loss_in_float32_over_many_frames(scales, peak, backend, monkeypatch):
    """With peaks, paths keep to a band. The inputs are strided, and `am` gets NaN padding."""
    sizes, weights = [(19, 75), (8, 32), (0, 33)], torch.tensor([0.5, -2.0, 3.0])
    boundary = torch.tensor([[0, 0, *each] for each in sizes])
    symbols = torch.arange(57).view(3, 19) * 7 % 40
    lm, am = (randn(3, 45, size, seed=size).mT for size in (20, 77))
    am[..., 44] += peak
    for n, (tokens, _) in enumerate(sizes):
        am[n, 4 * torch.arange(tokens), symbols[n, :tokens]] += 2 * peak

    wide = x, y = [each.double().requires_grad_() for each in (lm, am)]
    mixed = (1 - sum(scales)) * (y[:, :, None] + x[:, None]).log_softmax(3)
    mixed = mixed + scales[0] * x.log_softmax(2)[:, None]
    mixed = mixed + scales[1] * (y + x.softmax(2).mean((0, 1)).log()).log_softmax(2)[:, :, None]
    px = mixed[:, :, :19].gather(3, symbols[:, None, :, None].expand(-1, 77, -1, -1))[..., 0]
    steps = px.mT, mixed[..., 44].mT
    wanted = gradients(-weights * k2.mutual_information_recursion(*steps, boundary), *wide)
    of_steps = gradients(torch.cat(steps, 1).mean((1, 2)) * weights * 100, *wide)

    def without_restart(self, lm, am):
        return weigh(self, lm, am)

    weigh = Mixture.weights
    monkeypatch.setattr(Mixture, "weights", without_restart)
    leaves = [each.to(backend.device).requires_grad_() for each in (lm, am)]
    weights = weights.to(backend.device)
    steps = k2.get_rnnt_logprobs_smoothed(*leaves, symbols, 44, *scales, rnnt_type="modified")
    close(gradients(torch.cat(steps, 1).mean((1, 2)) * weights * 100, *leaves), of_steps)
    for n, (_, frames) in enumerate(sizes):
        leaves[1].data[n, frames:] = math.nan
    loss = k2.rnnt_loss_smoothed(*leaves, symbols, 44, *scales, boundary, "modified", 0, "none")
    close(gradients(weights * loss, *leaves), wanted, 3e-5)


def assert_the_simple_loss_is_that_of_the_sum(lm, am):
    logits = am.double()[:, :, None] + lm.double()[:, None]
    # A node with no class left is on no path, but the oracle's softmax needs one.
    logits[..., 4].masked_fill_(logits.amax(3) == -math.inf, 0)
    losses, of_logits = expected(logits, TARGETS, LENGTHS)
    leaves = lm.requires_grad_(), am.requires_grad_()
    loss, shares = k2.rnnt_loss_simple(*leaves, SYMBOLS, 0, BOUNDARY, "regular", 0, "none", True)
    assert {each.dtype for each in (loss, *shares)} == {torch.float32}
    close(gradients(loss, *leaves), [losses, of_logits.sum(1), of_logits.sum(2)], 2e-6)
    return loss


@pytest.mark.parametrize("size", [1e3, 1e6])
@pytest.mark.parametrize("lowered", [([0, 1], [2, 3, 4]), ([3], []), ([], [3]), ([], [0])], ids=str)
def test_the_simple_loss_stays_exact_on_far_logits(lowered, size, blocks):
    """`lm` and `am` are opposed, or one of them all but rules out a step that every path takes."""
    lm, am = randn(4, 5, 5, seed=1), randn(4, 6, 5)
    lm[..., lowered[0]] -= size
    am[..., lowered[1]] -= size
    assert_the_simple_loss_is_that_of_the_sum(lm, am)


def test_the_simple_loss_where_a_node_has_no_class_left(blocks):
    lm, am = randn(4, 5, 5, seed=1), randn(4, 6, 5)
    am[0, 2, 2:], lm[0, 1, :2] = -math.inf, -math.inf
    am[1, 3], lm[3, 2] = -math.inf, -math.inf
    loss = assert_the_simple_loss_is_that_of_the_sum(lm, am)
    assert loss.isinf().tolist() == [False, True, False, True]


@pytest.mark.parametrize("am_only_scale", [0.0, 0.1])
def test_nan_in_one_utterance_leaves_the_others_alone(am_only_scale):
    lm, am = randn(4, 5, 5, seed=1).requires_grad_(), randn(4, 6, 5).requires_grad_()

    def run(first):
        loss = k2.rnnt_loss_smoothed(
            lm, am, SYMBOLS, 0, 0.25, am_only_scale, BOUNDARY, reduction="none"
        )
        return gradients(loss[first:], lm, am)

    plain = run(1)
    am.data[0, 2, 4] = math.nan
    for found in (run(1), whole := run(0)):
        close((each[-3:] for each in found), (each[-3:] for each in plain))
    assert all(each[0].isnan().any() for each in whole)
    am.data[0, 2, 4], lm.data[0, 1, 4] = 0, math.nan
    assert [each.isnan().view(4, -1).any(1).tolist() for each in run(0)] == [[1, 0, 0, 0]] * 3


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_what_lies_before_the_boundary_is_padding_too(poison, backend):
    lm, am = (randn(1, size, 5, seed=size).to(backend.device) for size in (5, 8))
    lm[:, :1], am[:, :2] = poison, poison
    leaves, symbols = (lm.requires_grad_(), am.requires_grad_()), SYMBOLS[:1].abs() % 5
    boundary = torch.tensor([[1, 2, 4, 8]])
    whole = k2.rnnt_loss_smoothed(lm, am, symbols, 0, boundary=boundary)
    cut = k2.rnnt_loss_smoothed(lm[:, 1:], am[:, 2:], symbols[:, 1:], 0)
    close(gradients(whole, *leaves), gradients(cut, *leaves))


def test_a_gpus_sums_give_the_same_with_no_scatter(monkeypatch, blocks):
    """There a scatter adds floats in no fixed order."""
    lm, am = randn(4, 5, 5, seed=1).requires_grad_(), randn(4, 6, 5).requires_grad_()
    ranges, seen = torch.arange(3).expand(4, 6, 3), set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen.add(operator.overloadpacket.__name__.rstrip("_"))
            return operator(*arguments, **options or {})

    def run():
        logits = torch.add(*k2.do_rnnt_pruning(am, lm, ranges))
        pruned = k2.rnnt_loss_pruned(logits, SYMBOLS, ranges, 0, BOUNDARY, reduction="none")
        simple = k2.rnnt_loss_smoothed(lm, am, SYMBOLS, 0, boundary=BOUNDARY, reduction="none")
        return gradients(simple + pruned, lm, am)

    plain = run()
    monkeypatch.setattr(_tiles, "_scatters_in_order", lambda _: False)
    with Recording():
        close(run(), plain)
    assert seen & {"index_put", "scatter_add", "index_add"} == {"index_put"}


def test_a_forward_mode_tangent_is_an_error():
    px, py = torch.zeros(1, 2, 4), torch.zeros(1, 3, 3)
    with forward_ad.dual_level():
        x, y = (forward_ad.make_dual(each, each + 1) for each in (px, py))
        for call in (
            lambda: k2.mutual_information_recursion(x, py),
            lambda: k2.joint_mutual_information_recursion([px, x], [py, py]),
            lambda: k2.joint_mutual_information_recursion([px], [y]),
            lambda: k2.rnnt_loss_simple(y, py, torch.tensor([[1, 2]]), 0),
            lambda: k2.get_rnnt_logprobs_joint(y[None], torch.tensor([[1, 2]]), 0),
        ):
            with pytest.raises(RuntimeError, match="no forward-mode derivative"):
                call()


def test_diagonals_longer_than_a_gpus_block(backend):
    """A thread's second node is early and far in the transcript, where the second's paths go."""
    px, py = randn(2, 260, 261).double(), randn(2, 261, 260, seed=1).double()
    px[1] -= torch.arange(261) / 2
    leaves = [each.to(backend.device).requires_grad_() for each in (px, py)]
    found = gradients(k2.mutual_information_recursion(*leaves), *leaves)
    free = torch.nn.functional.pad(leaves[1], (0, 1))  # The last frame's blank weighs nothing.
    totals = [log_total(y.T.cpu(), x.T.cpu()) for x, y in zip(leaves[0], free, strict=True)]
    close(found, gradients(torch.stack(totals), *leaves), 1e-9)
    assert found[1][1, 257, :4].sum() > 0.1


@topologies
def test_the_logprobs_of_logits_give_their_loss(topology, backend):
    logits = randn(4, 6, 5, 5)
    wanted = expected(logits, TARGETS, LENGTHS, topology=topology)
    for n, (_, _, tokens, frames) in enumerate(BOUNDARY):
        logits[n, frames:], logits[n, :, tokens + 1 :] = math.nan, math.nan
    leaf = logits.to(backend.device).requires_grad_()
    ranges = torch.arange(7).expand(4, 6, 7)  # wider than the transcripts
    wider = torch.nn.functional.pad(leaf, (0, 0, 0, 2), value=math.nan)
    for steps in (
        k2.get_rnnt_logprobs_joint(leaf, SYMBOLS, 0, topology, BOUNDARY),
        k2.get_rnnt_logprobs_pruned(wider, SYMBOLS, ranges, 0, BOUNDARY, topology),
    ):
        close(gradients(-k2.mutual_information_recursion(*steps, BOUNDARY), leaf), wanted)
    close(gradients(k2.rnnt_loss(leaf, SYMBOLS, 0, BOUNDARY, topology, 0, "none"), leaf), wanted)


@topologies
@pytest.mark.parametrize("s_range", [1, 2, 9])
@pytest.mark.filterwarnings("ignore:s_range leaves")
def test_the_pruned_loss_sums_the_paths_within_its_ranges(topology, s_range, backend):
    lm, am = (randn(4, size, 5, seed=size).to(backend.device).requires_grad_() for size in (5, 6))
    _, shares = k2.rnnt_loss_simple(lm, am, SYMBOLS, 0, BOUNDARY, topology, return_grad=True)
    ranges = k2.get_rnnt_prune_ranges(*shares, BOUNDARY, s_range)
    assert ranges.shape == (4, 6, min(max(s_range, 3 * (topology == "regular")), 5))
    logits = torch.add(*k2.do_rnnt_pruning(am, lm, ranges))
    loss = k2.rnnt_loss_pruned(logits, SYMBOLS, ranges, 0, BOUNDARY, topology, reduction="none")

    whole, wanted = (am[:, :, None] + lm[:, None]).cpu(), []
    for n, kept in enumerate(ranges.tolist()):
        paths, scores = path_scores(whole[n], TARGETS[n], LENGTHS[n], topology=topology)
        reads = topology == "constrained"  # the node after a token too
        inside = [
            score
            for path, score in zip(paths, scores, strict=True)
            if all({s.u, s.u + (reads and s.emits)} <= set(kept[s.t]) for s in path)
        ]
        assert inside or not paths or (s_range == 1 and topology != "regular")
        wanted.append(-torch.stack(inside).logsumexp(0) if inside else torch.tensor(math.inf))
    close(gradients(loss, lm, am), gradients(torch.stack(wanted), lm, am))


def test_a_range_too_narrow_for_any_path():
    px, py = torch.zeros(4, 4, 7), torch.zeros(4, 5, 6)
    with pytest.warns(UserWarning, match="widened"):
        k2.get_rnnt_prune_ranges(px, py, BOUNDARY, 2)
    leaf, ranges = randn(4, 6, 2, 5).requires_grad_(), torch.arange(2).expand(4, 6, 2)
    loss, gradient = gradients(
        k2.rnnt_loss_pruned(leaf, SYMBOLS, ranges, 0, BOUNDARY, reduction="none"), leaf
    )
    assert loss.isinf().tolist() == [True, False, False, True]
    assert gradient.flatten(1).any(1).tolist() == [False, True, True, False]


@pytest.mark.parametrize("lines", [4, 5])
def test_the_recursion_by_finite_differences_and_split_by_term(lines):
    boundary = torch.tensor([[0, 0, 3, 4], [1, 1, 2, 3], [2, 4, 2, 4]])
    px = [randn(3, 3, lines, seed=k).double().requires_grad_() for k in (0, 1)]
    py = [randn(3, 4, 4, seed=k).double().requires_grad_() for k in (2, 3)]
    px[1].data[0, 1, 2] = -math.inf
    call = px[0], py[0], boundary
    assert torch.autograd.gradcheck(k2.mutual_information_recursion, call, fast_mode=True)

    totals, shares = k2.mutual_information_recursion(sum(px), sum(py), boundary, True)
    parts = k2.joint_mutual_information_recursion(px, py, boundary)
    close(gradients(parts.sum(0), *px, *py), gradients(totals, *px, *py), 1e-12)
    second = (shares[0] * px[1].clamp(min=-1e9)).sum((1, 2)) + (shares[1] * py[1]).sum((1, 2))
    close([parts[1], totals[2]], [second, torch.tensor(0)], 1e-12)


def test_half_precision_autocast_and_an_empty_batch():
    lm, am = randn(4, 5, 5, seed=1).bfloat16(), randn(4, 6, 5).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        found = k2.rnnt_loss_smoothed(lm, am, SYMBOLS, 0, boundary=BOUNDARY)
    assert found == k2.rnnt_loss_smoothed(lm.float(), am.float(), SYMBOLS, 0, boundary=BOUNDARY)
    assert k2.rnnt_loss_smoothed(lm[:0], am[:0], SYMBOLS[:0], 0) == 0
    assert k2.rnnt_loss(torch.zeros(0, 6, 5, 5), SYMBOLS[:0], 0) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boundary": None}, "utterance 0 has -100"),
        ({"boundary": BOUNDARY * 2}, r"boundary: utterance 0 has \[0, 0, 6, 10\]"),
        ({"boundary": BOUNDARY[:, 2:]}, r"boundary must have the shape \(4, 4\)"),
        ({"symbols": SYMBOLS.float()}, "symbols must be a tensor of int64"),
        ({"termination_symbol": 5}, "only 5 classes"),
        ({"termination_symbol": 1, "use_hat_loss": True}, "utterance 0 has 1"),
        ({"rnnt_type": "pruned"}, "rnnt_type must be one of"),
        ({"reduction": "frame"}, "reduction must be one of"),
        ({"ranges": torch.zeros(4, 6, 2, dtype=torch.int64)}, "consecutive"),
        ({"ranges": torch.arange(3).expand(4, 6, 3)}, r"ranges must have the shape \(4, 6, 2\)"),
    ],
)
def test_bad_arguments(change, message):
    call = {"logits": torch.zeros(4, 6, 2, 5), "ranges": torch.arange(2).expand(4, 6, 2)}
    call |= {"symbols": SYMBOLS, "termination_symbol": 0, "boundary": BOUNDARY}
    with pytest.raises((TypeError, ValueError), match=message):
        k2.rnnt_loss_pruned(**call | change)
