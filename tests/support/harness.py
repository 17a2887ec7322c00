"""Runs a criterion, works out what it should have given, and compares the two."""

import pickle
import random
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import oracle
import pytest
import recursion
import torch
from criteria import CASES, Case

# (loss, gradient), relative to max(1, the size of the terms) and max(1, the expected count).
TOLERANCES = {torch.float32: (1e-5, 1e-4), torch.float64: (1e-11, 1e-9)}

both_dtypes = pytest.mark.parametrize("dtype", list(TOLERANCES), ids=["float32", "float64"])


def cases(keep=lambda case: True):
    """Runs a test that takes `subject` on each criterion for which `keep` holds."""
    kept = {name: case for name, case in CASES.items() if keep(case)}
    return pytest.mark.parametrize("case", kept.values(), ids=list(kept))


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Backend(NamedTuple):
    """`name` is what `stats.backend` must say; tensors are put on `device`."""

    name: str
    device: str


CPU = Backend("cpu", "cpu")


class Batch(NamedTuple):
    scores: torch.Tensor  # (T, N, C)
    targets: Any
    lengths: Any

    def pick(self, rows):
        lists = ([each[n] for n in rows] for each in (self.targets, self.lengths))
        return Batch(self.scores[:, rows], *lists)


class Outcome(NamedTuple):
    """On the CPU. `parameter_grad` is None for a criterion without a parameter."""

    loss: torch.Tensor
    grad: torch.Tensor
    parameter_grad: torch.Tensor | None
    stats: Any


@dataclass
class Expected:
    loss: torch.Tensor
    numerator: torch.Tensor
    denominator: torch.Tensor
    penalty: torch.Tensor
    grad: torch.Tensor
    parameter_grad: torch.Tensor
    parameter_counts: torch.Tensor


def run(criterion, scores, *arguments, upstream=None):
    """One forward and backward. `upstream` weighs the losses; it is 1 by default."""
    leaf = scores.detach().requires_grad_()
    loss, stats = criterion(leaf, *arguments, return_stats=True)
    upstream = torch.ones_like(loss) if upstream is None else torch.as_tensor(upstream).to(loss)
    grad, *rest = torch.autograd.grad(loss, [leaf, *criterion.parameters()], upstream)
    return Outcome(loss.detach().cpu(), grad.cpu(), rest[0].cpu() if rest else None, stats)


def expect(case, batch, upstream=None, *, term=recursion.term, values=None):
    """The losses and their gradients by the definition, in float64."""
    values = case.values() if values is None else values
    arrays = [each.detach().cpu().double().numpy() for each in (batch.scores, values)]
    problem = pickle.dumps((*arrays, batch.targets, batch.lengths, upstream))
    return Expected(*(each.clone() for each in _solve(case, term, problem)))


# Every back end and both dtypes ask for the same problem, and so do many tests.
@lru_cache(1024)
def _solve(case, term, problem):
    scores, values, targets, lengths, upstream = pickle.loads(problem)
    scores, values = torch.tensor(scores), torch.tensor(values, requires_grad=True)
    weights, definition = case.weights(values), case.definition
    totals = torch.zeros(3, len(targets), dtype=torch.float64)
    grad, counts = torch.zeros_like(scores), torch.zeros(3, len(weights), dtype=torch.float64)
    sizes = counts.clone()
    scale = case.den_scale or 0.0
    for n, (target, frames) in enumerate(zip(targets, lengths, strict=True)):
        wanted = oracle.wanted_labels(definition, target, case.words)
        terms = case.terms(term, scores[:frames, n].numpy(), weights.detach().numpy(), wanted)
        for k, (sign, each) in enumerate(zip((-1.0, scale, 1.0), terms, strict=True)):
            if each is None:
                continue
            totals[k, n] = each.total
            if terms[0].total > -torch.inf:
                factor = sign * (1.0 if upstream is None else float(upstream[n]))
                grad[:frames, n] += factor * torch.from_numpy(each.score_counts)
                counts[k] += factor * torch.from_numpy(each.weight_counts)
                sizes[k] += abs(factor) * torch.from_numpy(each.weight_counts)
    loss = torch.where(totals[0].isinf(), torch.inf, scale * totals[1] - totals[0] + totals[2])
    (parameter_grad,) = torch.autograd.grad(weights, values, counts.sum(0))
    return loss, *totals, grad, parameter_grad, sizes.amax(0).reshape(values.shape)


def assert_within(found, wanted, tolerance, size=None, what="value"):
    """Infinities must match; anything else is within tolerance * max(1, size). NaN never is."""
    found, wanted = found.detach().cpu().double(), torch.as_tensor(wanted, dtype=torch.float64)
    assert found.shape == wanted.shape, what
    if ((found - wanted).abs_() <= tolerance).all():  # Whatever the size, and in fewer passes.
        return
    size = (wanted if size is None else size).abs().nan_to_num(posinf=1.0).clamp_min(1)
    error = torch.where(found == wanted, 0, (found - wanted).abs() / size).nan_to_num(torch.inf)
    if not (error <= tolerance).all():
        at = tuple(int(i) for i in torch.unravel_index(error.argmax(), error.shape or (1,)))
        at = at[: error.ndim]
        pytest.fail(f"{what}{list(at)} is {found[at]}, not {wanted[at]}: error {error[at]:.2e}")


def assert_matches(outcome, expected):
    """For reduction="none", to the accuracy that the contract promises in the loss's dtype."""
    for_loss, for_gradient = TOLERANCES[outcome.loss.dtype]
    size = torch.stack([expected.numerator, expected.denominator, expected.penalty]).abs().amax(0)
    assert_within(outcome.loss, expected.loss, for_loss, size, "loss")
    assert_within(outcome.grad, expected.grad, for_gradient, what="gradient")
    if outcome.parameter_grad is not None:
        size = expected.parameter_counts.maximum(expected.parameter_grad.abs())
        assert_within(
            outcome.parameter_grad, expected.parameter_grad, for_gradient, size, "parameter grad"
        )


def assert_identical(one, other):
    """Bit for bit."""
    torch.testing.assert_close(one[:3], other[:3], rtol=0, atol=0)


@dataclass(frozen=True)
class Subject:
    """One criterion on one back end."""

    case: Case
    backend: Backend

    def but(self, **changes):
        return replace(self, case=replace(self.case, **changes))

    def with_words(self, *arguments):
        return replace(self, case=self.case.with_words(*arguments))

    def criterion(self, dtype=torch.float64, **options):
        options.setdefault("reduction", "none")
        return self.case.build(**options).to(self.backend.device, dtype)

    def scores(self, frames, batch, dtype=torch.float64, seed=0):
        """Unnormalised, and the same numbers in float32 and float64."""
        generator = torch.Generator().manual_seed(seed)
        values = 2 * torch.randn(frames, batch, self.case.num_outputs, generator=generator)
        return values.to(self.backend.device, dtype)

    def ids(self, *transcripts):
        """Token ids from positions among the tokens."""
        return [[self.case.tokens[k] for k in transcript] for transcript in transcripts]

    def batch(self, dtype=torch.float64, seed=0):
        """Four unsorted utterances, with repeated tokens, each of which has a path."""
        targets = self.ids([0, 1], [2, 2, 0, 1], [1], [1, 0, 0])
        return Batch(self.scores(12, 4, dtype, seed), targets, [9, 12, 5, 10])

    def random_batch(self, lengths, sizes, dtype=torch.float64, seed=0):
        rng = random.Random(seed)
        targets = [rng.choices(self.case.tokens, k=size) for size in sizes]
        return Batch(self.scores(max(lengths), len(lengths), dtype, seed), targets, list(lengths))

    def check(self, batch, upstream=None, **how):
        """Runs a new criterion on the batch and compares it with the definition."""
        outcome = run(self.criterion(batch.scores.dtype), *batch, upstream=upstream)
        assert outcome.stats.backend == self.backend.name
        assert outcome.loss.dtype == outcome.grad.dtype == batch.scores.dtype
        assert_matches(outcome, expect(self.case, batch, upstream, **how))
        return outcome
