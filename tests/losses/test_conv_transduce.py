"""`ConvTransduce1d` against a list of every path through every window."""

import copy
import itertools
import math
import pickle

import pytest
import torch
from criteria import exact_randn
from harness import TOLERANCES, assert_within, using_threads

import asrloss
from asrloss import ConvTransduce1d
from asrloss.engine import _windows

ENTRIES, BLANK, KERNEL = [[0], [0, 1], [], [1, 1]], 2, 5


def arcs_of(units, blank_optional, spike):
    """In the documented order. State 2i is the blank before unit i, and 2i + 1 is that unit."""
    arcs = [(0, 0)]
    for i, unit in enumerate(units):
        s = 2 * i + 1
        arcs += [(s - 1, s), *[(s, s)] * (not spike), (s, s + 1), (s + 1, s + 1)]
        arcs += [(s - 2, s)] * (i > 0 and blank_optional and units[i - 1] != unit)
    return arcs


def listed(inputs, parameters, stride, blank_optional=True, spike=False, viterbi=False):
    windows = torch.nn.functional.pad(inputs, (0, 0, 2, 2)).unfold(1, KERNEL, stride)
    outputs, first = [], 0
    for units in ENTRIES:
        arcs, end = arcs_of(units, blank_optional, spike), 2 * len(units)
        paths = [
            states
            for states in itertools.product(range(end + 1), repeat=KERNEL)
            if set(itertools.pairwise((0, *states))) <= set(arcs)
            and states[-1] >= end - blank_optional
        ]
        columns = [[units[s // 2] if s % 2 else BLANK for s in path] for path in paths]
        used = [[first + arcs.index(a) for a in itertools.pairwise((0, *path))] for path in paths]
        scores = windows[:, :, torch.tensor(columns), torch.arange(KERNEL)].sum(3)
        scores = scores + parameters[torch.tensor(used)].sum(1)
        outputs.append(scores.max(2).values if viterbi else scores.logsumexp(2))
        first += len(arcs)
    assert first == len(parameters)
    return torch.stack(outputs, 2)


def learning(stride=2, **options):
    layer = ConvTransduce1d(ENTRIES, KERNEL, stride, BLANK, learn_params=True, **options).double()
    assert not layer.kernel_params.any()
    layer.kernel_params.detach().copy_(exact_randn(len(layer.kernel_params), 1))
    return layer


@pytest.mark.parametrize(
    "options", [{}, {"blank_optional": False}, {"spike": True}, {"viterbi": True}], ids=str
)
@pytest.mark.parametrize("amplitude", [1, 128])
def test_against_enumeration(backend, options, amplitude):
    layer, inputs = learning(3, **options), (amplitude * exact_randn((2, 7, 4), 0)).requires_grad_()
    wanted = listed(inputs, layer.kernel_params, 3, **options)
    upstream = exact_randn(wanted.shape, 2)
    gradients = torch.autograd.grad(wanted, [inputs, layer.kernel_params], upstream)
    layer.to(backend.device)
    for dtype, (for_value, for_gradient) in TOLERANCES.items():
        leaf = inputs.detach().to(backend.device, dtype).requires_grad_()
        outputs = layer(leaf)
        assert outputs.dtype == dtype
        assert_within(outputs, wanted.detach(), for_value)
        found = torch.autograd.grad(outputs, [leaf, layer.kernel_params], upstream.to(outputs))
        assert_within(found[0], gradients[0], for_gradient)
        # Paths that differ only in the order of two loops tie, and use the same arcs.
        assert_within(found[1], gradients[1], for_gradient)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("viterbi", [False, True])
def test_only_windows_that_need_more_range_leave_the_lanes(backend, monkeypatch, viterbi):
    """45 windows make three groups, whose lanes cross from one sequence to the next."""
    layer, inputs = learning(viterbi=viterbi), 8 * exact_randn((3, 30, 4), 0)
    inputs[0, 3, 0] = -math.inf  # which a path can avoid
    inputs[1, 11, :] -= 2**20
    inputs[2, 20, 2] = 2**21
    wanted = listed(inputs.requires_grad_(), layer.kernel_params, 2, viterbi=viterbi)
    upstream, leaves = exact_randn(wanted.shape, 2), [inputs, layer.kernel_params]
    gradients = torch.autograd.grad(wanted, leaves, upstream)

    totals, rows, found = _windows.totals, [], []
    monkeypatch.setattr(_windows, "totals", lambda *a: rows.append(a[0].rows) or totals(*a))
    for threads in (1, 2):
        with using_threads(threads):
            outputs = layer(inputs)
            found.append([outputs, *torch.autograd.grad(outputs, leaves, upstream)])
    assert rows == 2 * [[(2, start, KERNEL) for start in (18, 20, 22)]]
    torch.testing.assert_close(*found, rtol=0, atol=0)
    for ours, its in zip(found[0], [wanted.detach(), *gradients], strict=True):
        assert_within(ours, its, 1e-9)


@pytest.mark.parametrize("gap", [100, 140, 145, 150, 1e4])
def test_an_entry_whose_probability_would_underflow_is_exact(backend, gap):
    inputs = torch.tensor([0.0, -gap, -gap], dtype=torch.float64, device=backend.device)
    inputs = inputs.repeat(1, 5, 1).requires_grad_()
    output = ConvTransduce1d([[0], [1]], KERNEL, 2, BLANK)(inputs)[0, 1, 1]
    assert_within(output, math.log(15) - 5 * gap, 1e-14)
    output.backward()
    assert_within(inputs.grad[0, :, 1], [k * (6 - k) / 15 for k in range(1, 6)], 1e-10)


@pytest.mark.parametrize("normalize", ["pre", "post"])
def test_gradcheck(normalize):
    layer = learning(scale="sqrt", normalize=normalize)
    assert asrloss.gradcheck(layer, exact_randn((1, 3, 3), 0), max_entries=12)


@pytest.mark.parametrize("dtype", list(TOLERANCES), ids=str)
def test_an_entry_with_no_path_leaves_the_others_their_gradient(backend, dtype):
    layer, inputs = learning(1), exact_randn((1, 9, 3), 0)
    inputs[:, :, 1] = -math.inf
    reference = inputs.clamp_min(-1e4).requires_grad_()
    wanted = listed(reference, layer.kernel_params.detach(), 1)
    lost = wanted < -5e3
    assert lost[0, 4].tolist() == [False, True, False, True]
    wanted[~lost].sum().backward()
    leaf = inputs.to(backend.device, dtype).requires_grad_()
    outputs = layer.to(backend.device)(leaf)
    outputs.sum().backward()
    assert_within(outputs, wanted.detach().masked_fill(lost, -math.inf), 1e-5)
    assert_within(leaf.grad, reference.grad, 1e-4)


@pytest.mark.parametrize("normalize", ["pre", "post"])
def test_a_masked_frame_gives_its_windows_no_probability(normalize):
    inputs = exact_randn((1, 9, 3), 0)
    inputs[0, 8] = -math.inf
    outputs = learning(normalize=normalize)(inputs.requires_grad_())
    outputs[:, :, 0].sum().backward()
    assert outputs[0, :3].gt(0).all()
    assert not outputs[0, 3:].any()
    assert inputs.grad.isfinite().all()


@pytest.mark.parametrize("viterbi", [False, True])
@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
def test_masked_padding_gives_its_windows_no_gradient(backend, mask, viterbi):
    layer, inputs = learning(viterbi=viterbi), exact_randn((1, 12, 3), 0).requires_grad_()
    wanted = listed(inputs, layer.kernel_params, 2, viterbi=viterbi)[:, :3]
    gradients = torch.autograd.grad(wanted.sum(), [inputs, layer.kernel_params])
    leaf = inputs.detach().to(backend.device, torch.float32)
    leaf[:, 8:] = mask
    outputs = layer.to(backend.device)(leaf.requires_grad_())
    assert outputs[:, 3:].isneginf().all()
    assert_within(outputs[:, :3], wanted.detach(), 1e-5)
    found = torch.autograd.grad(outputs.sum(), [leaf, layer.kernel_params])
    for ours, its in zip(found, gradients, strict=True):
        assert_within(ours, its, 1e-4)


@pytest.mark.parametrize("value", [-math.inf, -1e30, 1e7, math.nan])
def test_an_extreme_parameter(backend, value):
    layer, inputs = learning(), exact_randn((1, 5, 3), 0)
    layer.kernel_params.detach()[2] = value  # the first entry's loop on its unit
    wanted = listed(inputs, layer.kernel_params, 2)
    outputs = layer.to(backend.device)(inputs.to(backend.device))
    if math.isnan(value):
        assert outputs.isnan().all()
        return
    assert_within(outputs, wanted.detach(), 1e-11)
    ours, its = (torch.autograd.grad(x.sum(), layer.kernel_params)[0] for x in (outputs, wanted))
    assert_within(ours, its.cpu(), 1e-7)


def test_entries_that_cross_masks_of_different_sizes_keep_their_own(backend):
    layer = asrloss.ConvTransduce1d([[0], [1], [2]], 1, 1, blank=3)
    inputs = torch.tensor([[[-1e30, -1e7, -1e25, -math.inf]]], device=backend.device)
    assert torch.equal(layer(inputs), inputs[:, :, :3])


def test_a_kernel_size_that_is_set_later_is_checked():
    layer = learning()
    layer.kernel_size = 1
    with pytest.raises(ValueError, match="needs 2 frames"):
        layer(torch.zeros(1, 4, 3))


def test_nan_spoils_the_windows_that_hold_it():
    inputs = exact_randn((2, 9, 3), 0)
    inputs[0, 8, 0] = math.nan
    spoiled = learning()(inputs).isnan()
    assert spoiled[0].all(1).tolist() == [False, False, False, True, True]
    assert spoiled.sum() == 2 * len(ENTRIES)


def test_classes_that_no_entry_reads_take_no_memory_for_each_window():
    classes, kernel = [150, 7, 30], 31
    layer = ConvTransduce1d([[classes[u] for u in each] for each in ENTRIES], kernel, 1, 30)
    inputs = exact_randn((1, 40, 200), 0).requires_grad_()
    with torch.profiler.profile(profile_memory=True) as profile:
        outputs = layer(inputs)
        (ours,) = torch.autograd.grad(outputs.sum(), inputs)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4 * inputs.nbytes
    wanted = ConvTransduce1d(ENTRIES, kernel, 1, BLANK)(inputs[:, :, classes])
    assert_within(outputs, wanted.detach(), 1e-13)
    assert_within(ours, torch.autograd.grad(wanted.sum(), inputs)[0], 1e-13)


@pytest.mark.parametrize(("batch", "frames"), [(0, 4), (2, 0), (1, 1), (2, 6), (2, 7)])
def test_the_shape_of_the_output(batch, frames):
    layer = ConvTransduce1d(ENTRIES, KERNEL, 3, BLANK, normalize="post")
    inputs = torch.zeros(batch, frames, 3, dtype=torch.bfloat16, requires_grad=True)
    outputs = layer(inputs)
    assert (outputs.shape, outputs.dtype) == ((batch, math.ceil(frames / 3), 4), torch.float32)
    outputs.sum().backward()
    assert inputs.grad.isfinite().all()


def test_copies_give_the_same():
    layer, inputs = learning(spike=True), exact_randn((1, 5, 3), 0)
    wanted = layer(inputs)
    for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(clone(inputs), wanted)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ConvTransduce1d([[0]], 4, 1, 1), "must be odd, not 4"),
        (lambda: ConvTransduce1d([[0], [0, 0, 1]], 3, 1, 2), r"lexicon\[1\].*needs 4 frames"),
        (lambda: ConvTransduce1d([[0, 1]], 3, 1, 2, blank_optional=False), "needs 4 frames"),
        (lambda: ConvTransduce1d([[0, 2]], 3, 1, 2), "which is the blank"),
        (lambda: ConvTransduce1d([[-1]], 3, 1, 2), r"lexicon\[0\].*-1"),
        (lambda: ConvTransduce1d([0, 1], 3, 1, 2), r"lexicon\[0\] must be a list"),
        (lambda: ConvTransduce1d([], 3, 1, 2), "lexicon is empty"),
        (lambda: ConvTransduce1d([[0]], 3, 0, 2), "stride"),
        (lambda: ConvTransduce1d([[0]], 3, 1, 2, scale="log"), "scale"),
        (lambda: ConvTransduce1d([[0]], 3, 1, 2)(torch.zeros(1, 4, 2)), "C at least 3"),
        (lambda: ConvTransduce1d([[0]], 3, 1, 2)(torch.zeros(1, 4, 3).long()), "floating-point"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
