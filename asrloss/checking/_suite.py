"""The checks that `asrloss check` runs on this machine."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asrloss import ConvTransduce1d, Fsa, Lexicon, graph_score
from asrloss.checking import _batches
from asrloss.checking._batches import NUM_TOKENS
from asrloss.checking._contract import GUARANTEES, Contract
from asrloss.checking._gradcheck import gradcheck
from asrloss.engine._devices import find_gpu
from asrloss.losses.base._registry import BUILT_IN, Factory, accepted, arguments_of, look_up

GRADIENT_TOLERANCE = 1e-4
LOSS_TOLERANCE = 1e-5
CPU = torch.device("cpu")

# By name. Each raises if it fails, and gives the error of float32's gradient if it measures that.
Checks = dict[str, Callable[[], float | None]]


class Outcome(NamedTuple):
    """`failures` is empty on a pass. `gradient_error` is the worst of float32 against float64."""

    failures: list[str]
    gradient_error: float


def run(checks: Checks) -> Outcome:
    failed: dict[str, list[str]] = {}
    worst = 0.0
    for name, check in checks.items():
        try:
            worst = max(worst, check() or 0.0)
        except Exception as error:  # Whatever a broken build raises, the rest is still checked.
            failed.setdefault(f"{type(error).__name__}: {error}", []).append(name)
    return Outcome([f"{'; '.join(names)}: {error}" for error, names in failed.items()], worst)


def subjects(device: torch.device, names: Sequence[str] = ()) -> Iterator[tuple[str, Checks]]:
    """The title and checks of each example of these criteria. By default, all that is built in."""
    for name in names or BUILT_IN:
        registration = BUILT_IN.get(name) or look_up(name)
        for title, example in registration.examples.items():
            checks = _criterion_checks(partial(make_example, example), device)
            skipped = registration.skip.get(title, ())
            yield title, {key: check for key, check in checks.items() if key not in skipped}
    if not names:
        yield from _other_subjects(device)


def make_example(example: Factory, **options: Any) -> Any:
    """The criterion, over six tokens, with random parameters and a loss for each utterance."""
    named, _ = arguments_of(example)
    own = getattr(example, "keywords", {})
    offered = {"reduction": "none", **options}
    if "lexicon" not in own:
        offered["num_tokens"] = NUM_TOKENS
        if "num_tokens" not in named or (
            "lexicon" in named and named["lexicon"].default is not None
        ):
            offered["lexicon"] = Lexicon({f"w{k}": [[f"t{k}"]] for k in range(NUM_TOKENS)})
    criterion = example(**accepted(example, offered) | own)
    if not hasattr(criterion, "decode") or getattr(criterion, "num_outputs", None) is None:
        raise TypeError("it has no decode or no num_outputs; check it with asrloss.gradcheck")
    return _randomised(criterion)


def _criterion_checks(make: Factory, device: torch.device) -> Checks:
    """On a GPU the reference is float64 on the CPU, in place of finite differences."""
    compare = partial(_against_float64, make, device)
    checks: Checks = {}
    if find_gpu(device) is None:
        checks["finite differences"] = partial(_finite_differences, make)
    else:
        checks["float64"] = partial(compare, torch.float64, _batches.BATCHES["100 x randn"])
    for name, batch in _batches.BATCHES.items():
        checks[f"float32, {name}"] = partial(compare, torch.float32, batch)
    contract = cache(partial(Contract, make, device))
    for name, guarantee in GUARANTEES.items():
        checks[name] = partial(lambda method: method(contract()), guarantee)
    return checks


def _other_subjects(device: torch.device) -> Iterator[tuple[str, Checks]]:
    for semiring in ("log", "tropical"):
        checks: Checks = {
            "finite differences": partial(_graph_finite_differences, semiring, device),
            "float32, two branches": partial(_two_branches, semiring, device),
        }
        yield f"graph_score, {semiring}", checks
    for title, viterbi in (("ConvTransduce1d", False), ("ConvTransduce1d, viterbi", True)):
        layer = ConvTransduce1d([[1], [1, 2], [3, 3]], 5, 2, 0, learn_params=True, viterbi=viterbi)
        layer = _randomised(layer).to(device)
        checks = {
            "finite differences": partial(_layer_finite_differences, layer, device),
            "float32, 100 x randn": partial(_layer_float32, layer, device),
        }
        yield title, checks


def _randomised(module: Any) -> Any:
    """Parameters start at zero, where reading the wrong one would go unseen."""
    generator = torch.Generator().manual_seed(1)
    for parameter in module.parameters():
        parameter.detach().copy_(torch.randn(parameter.shape, generator=generator))
    return module


def _finite_differences(make: Factory) -> None:
    gradcheck(make(), max_entries=64)


def _require_close(what: str, found: Tensor, exact: Tensor, size: Tensor, limit: float) -> float:
    error = ((found.cpu().double() - exact.cpu()).abs() / size.cpu().clamp_min(1)).max().item()
    if not error <= limit:
        raise ArithmeticError(f"{what} is off by {error:.1e}, where {limit:.0e} is allowed")
    return error


def _against_float64(
    make: Factory,
    device: torch.device,
    dtype: torch.dtype,
    make_batch: Callable[[nn.Module, torch.Generator], _batches.Batch],
) -> float:
    criterion = make()
    batch = make_batch(criterion, torch.Generator().manual_seed(0))
    results = []
    for form in ((device, dtype), (CPU, torch.float64)):
        module = copy.deepcopy(criterion).to(*form)
        scores = batch.scores.to(*form, copy=True).requires_grad_()
        loss, stats = module(scores, batch.targets, batch.lengths, return_stats=True)
        results.append((loss, torch.autograd.grad(loss.sum(), [scores, *module.parameters()])))
    (loss, gradients), (exact_loss, exact_gradients) = results

    terms = [stats.loss] if stats.numerator is None else [stats.numerator, stats.denominator]
    _require_close("the loss", loss, exact_loss, torch.stack(terms).abs().amax(0), LOSS_TOLERANCE)
    names = ["scores", *dict(criterion.named_parameters())]
    # A gradient is a difference of expected counts, so its largest entry is a count's size.
    return max(
        _require_close(
            f"the gradient of {name}", found, exact, exact.abs().max(), GRADIENT_TOLERANCE
        )
        for name, found, exact in zip(names, gradients, exact_gradients, strict=True)
    )


def _graph_finite_differences(semiring: str, device: torch.device) -> None:
    """On a graph with cycles and non-emitting arcs."""
    graph = Fsa.from_str(
        "0 0 1 0\n0 1 0 0\n0 1 2 0\n1 0 3 0\n1 2 0 0\n1 2 1 0\n2 1 2 0\n2 2 3 0\n2 3 -1 0\n3"
    )
    generator = torch.Generator().manual_seed(0)
    graph.scores = torch.randn(graph.num_arcs, dtype=torch.float64, generator=generator)
    graph.requires_grad_(True)
    gradcheck(
        lambda scores: graph_score(graph, scores, [6, 4], semiring=semiring, label_offset=1),
        torch.randn(6, 2, 3, generator=generator).to(device),
        parameters=[graph.scores],
    )


def _two_branches(semiring: str, device: torch.device) -> float:
    graph, scores = _batches.two_branches()
    # Two utterances, so that the graph counts as shared.
    scores = scores.repeat(1, 2, 1).to(device).requires_grad_()
    totals = graph_score(graph, scores, semiring=semiring)
    exact = torch.tensor(_batches.TWO_BRANCHES_TOTAL)
    _require_close("the total", totals, exact, exact.abs(), LOSS_TOLERANCE)
    (gradient,) = torch.autograd.grad(totals.sum(), scores)
    better_branch = torch.tensor([1.0, 0.0])
    return _require_close(
        "the gradient", gradient, better_branch, better_branch, GRADIENT_TOLERANCE
    )


def _layer_finite_differences(layer: nn.Module, device: torch.device) -> None:
    gradcheck(layer, torch.randn(1, 5, 4, generator=torch.Generator().manual_seed(0)).to(device))


def _layer_float32(layer: nn.Module, device: torch.device) -> float:
    inputs = 100 * torch.randn(3, 40, 4, generator=torch.Generator().manual_seed(0)).to(device)
    results = []
    for leaf in (inputs.requires_grad_(), inputs.detach().double().requires_grad_()):
        outputs = layer(leaf)
        results.append((outputs, *torch.autograd.grad(outputs.sum(), leaf)))
    (outputs, gradient), (exact, exact_gradient) = results
    _require_close("the output", outputs, exact, exact.abs(), LOSS_TOLERANCE)
    return _require_close(
        "the gradient", gradient, exact_gradient, exact_gradient, GRADIENT_TOLERANCE
    )
