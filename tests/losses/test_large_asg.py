"""ASG over many outputs, whose denominator is scored from its matrix."""

import math
import subprocess
import sys

import emulator
import pytest
import torch
from criteria import AsgByMatrix
from harness import TOLERANCES, assert_within, both_dtypes, randn, run

import asrloss

pytestmark = pytest.mark.sanitized

LENGTHS = [9, 1, 40, 0, *range(20, 35)]


def denominators(transitions, scores):
    """The forward recursion in torch, for each of LENGTHS."""
    values, totals = transitions[0] + scores[0], [scores.new_zeros(len(LENGTHS))]
    for frame in scores[1:]:
        totals.append(values.logsumexp(1))
        values = frame + (values[:, None] + transitions[1:]).logsumexp(2)
    return torch.stack([*totals, values.logsumexp(1)])[LENGTHS, range(len(LENGTHS))]


@pytest.mark.backends("cpu")
@both_dtypes
@pytest.mark.parametrize("kind", ["mild", "normalised", "wide", "sparse"])
def test_several_panels_and_vectors_against_the_recursion(backend, dtype, kind):
    size, scale = 70, {"wide": 300, "sparse": 30}.get(kind, 1)
    transitions, scores = (
        scale * randn(size + 1, size),
        scale * randn(40, len(LENGTHS), size, seed=1),
    )
    if kind == "normalised":
        transitions, scores = transitions / 1000, (9 * scores).log_softmax(2)
    if kind == "sparse":
        transitions[1:].masked_fill_((randn(size, size, seed=2) < 1).fill_diagonal_(False), -1e4)
    targets = [[n] * min(length, 1) for n, length in enumerate(LENGTHS)]
    upstream = torch.linspace(-1, 2, len(LENGTHS), dtype=torch.float64)

    leaves = [each.double().requires_grad_() for each in (scores, transitions)]
    numerators = [
        leaves[1][0, n] + leaves[0][:length, n, n].sum() + (length - 1) * leaves[1][1 + n, n]
        for n, length in enumerate(LENGTHS)
    ]
    totals = denominators(*leaves[::-1])
    losses = totals - torch.stack(numerators) * (torch.tensor(LENGTHS) > 0)
    wanted = torch.autograd.grad(losses, leaves, upstream)

    criterion = AsgByMatrix(size, num_replabels=0, reduction="none").to(dtype)
    criterion.transitions.data.copy_(transitions)
    outcome = run(criterion, scores.to(dtype), targets, LENGTHS, upstream=upstream)
    for_loss, for_gradient = TOLERANCES[dtype]
    assert_within(outcome.stats.denominator, totals.detach(), for_loss)
    assert_within(outcome.grad, wanted[0], for_gradient)
    assert_within(outcome.parameter_grad, wanted[1], for_gradient)

    by_graph = asrloss.ASGLoss(size, num_replabels=0).to(dtype)
    by_graph.load_state_dict(criterion.state_dict())
    for each in (scores, scores.round().clamp(-1, 1)):
        assert criterion.decode(each, LENGTHS) == by_graph.decode(each, LENGTHS)


@pytest.mark.backends("cpu")
def test_a_long_confident_utterance_keeps_its_tiny_terms(backend):
    size, frames = 1000, 400
    scores = torch.full((frames, 1, size), -17.5)
    scores[range(frames), 0, torch.arange(frames) // 8] = 0
    criterion = asrloss.ASGLoss(size - 1)
    outcome = run(criterion, scores, [list(range(49))])
    total = frames * math.log1p((size - 1) * math.exp(-17.5))
    assert_within(outcome.stats.denominator, [total], 1e-6)


MEASURE = """
import re, torch, asrloss
def status(key):
    return 1024 * int(re.findall(key + r":\\s+(\\d+)", open("/proc/self/status").read())[0])
def train(size):
    criterion = asrloss.ASGLoss(size)
    scores = torch.randn(5, 4, criterion.num_outputs).log_softmax(2).requires_grad_()
    for _ in range(2):
        criterion(scores, [[1, 2]] * 4).backward()
    criterion.decode(scores)
    return criterion.transitions.nbytes
train(3)
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
matrix = train(2500)
print((status("VmHWM") - before) / matrix)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.skipif(emulator.SANITIZED, reason="AddressSanitizer keeps what is freed")
def test_memory_is_a_few_times_the_matrix_with_it_and_its_gradient():
    output = subprocess.run([sys.executable, "-c", MEASURE], capture_output=True, check=True)
    assert 2 < float(output.stdout) <= 8
