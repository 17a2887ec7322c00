"""Compares a criterion's backward pass with central differences, in float64."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.gradcheck import GradcheckError
from torch.nn.utils.rnn import PackedSequence

from asrloss.checking._inputs import make_up_inputs

# Not 1, so that a backward which ignores its upstream gradient, or its sign, is caught.
_UPSTREAM = -1.5


class _Comparison(NamedTuple):
    """One derivative; `excess` is its error in units of the tolerance."""

    excess: float
    loss_index: int
    where: str
    backward: float
    differences: float


def gradcheck(
    criterion: Callable[..., Tensor],
    scores: Tensor | PackedSequence | None = None,
    targets: Any = None,
    input_lengths: Any = None,
    target_lengths: Any = None,
    *,
    parameters: Iterable[Tensor] = (),
    eps: float = 1e-6,
    atol: float = 1e-6,
    rtol: float = 1e-4,
    max_entries: int | None = 256,
    raise_exception: bool = True,
) -> bool:
    """Checks a criterion's gradients, for scores and parameters, by finite differences.

    Each derivative of the backward pass is compared with (L(x + eps) - L(x - eps)) / (2 * eps).
    A module is checked as a float64 copy, so it is left as it was. A part that a criterion of
    this library detaches on purpose is held fixed. The check fails if the loss is not finite or
    does not depend on the scores, since it would then prove nothing.

    Args:
        criterion: A module or function that returns one loss or a tensor of losses. It is called
            with `scores` and the next three arguments, up to the last that is not None.
        scores: Of any shape that the criterion takes, such as (T, N, C); converted to float64. For
            a criterion of this library, leave them out to have small ones made up, with lengths,
            and with targets unless those are given.
        parameters: Further float64 leaves that the loss depends on, such as a graph's scores.
            A module's own parameters need not be listed.
        eps: The step of the central differences.
        atol, rtol: A derivative passes within `atol + rtol * abs(finite difference)`.
        max_entries: A larger tensor is checked at this many entries (those with the largest
            gradients, and a sample of the rest) and along one random direction through all.
            None checks every entry.
        raise_exception: If False, a failed check returns False.

    Returns:
        True if the check passes.

    Raises:
        torch.autograd.gradcheck.GradcheckError: It fails. The message names the worst entry.

    Example:
        >>> asrloss.gradcheck(asrloss.ASGLoss(5, num_replabels=1))
        True

        The gradient of torch's CTC is right only behind a `log_softmax`:

        >>> scores = torch.linspace(-3, 0, 24).reshape(6, 1, 4)
        >>> arguments = torch.tensor([[1, 2]]), [6], [2]
        >>> asrloss.gradcheck(torch.nn.CTCLoss(), scores, *arguments, raise_exception=False)
        False
    """
    _check_settings(criterion, eps, atol, rtol, max_entries)
    leaves = {f"parameters[{k}]": leaf for k, leaf in enumerate(parameters)}
    for name, leaf in leaves.items():
        if not (isinstance(leaf, Tensor) and leaf.is_leaf and leaf.requires_grad):
            raise TypeError(f"{name} must be a leaf tensor that requires grad, got {leaf!r}")

    with ExitStack() as stack:
        if isinstance(criterion, nn.Module):
            criterion, leaves = _float64_copy(criterion, leaves)
            for module in criterion.modules():
                hold = getattr(module, "_held_fixed", None)
                if hold is not None:
                    stack.enter_context(hold())
        for name, leaf in leaves.items():
            if leaf.dtype != torch.float64:
                raise TypeError(f"{name} must be float64, got {leaf.dtype}")
        data, loss = _bind(criterion, scores, targets, input_lengths, target_lengths)
        try:
            _compare(loss, {"scores": data, **leaves}, eps, atol, rtol, max_entries)
        except GradcheckError:
            if raise_exception:
                raise
            return False
    return True


def _check_settings(
    criterion: object, eps: float, atol: float, rtol: float, max_entries: int | None
) -> None:
    if not callable(criterion) or isinstance(criterion, type):
        raise TypeError(f"criterion must be a module instance or a function, got {criterion!r}")
    for name, value in (("eps", eps), ("atol", atol)):
        if not 0 < value < torch.inf:
            raise ValueError(f"{name} must be positive and finite, got {value}")
    if not 0 <= rtol < torch.inf:
        raise ValueError(f"rtol must be finite and not negative, got {rtol}")
    if max_entries is not None and max_entries < 1:
        raise ValueError(f"max_entries must be positive or None, got {max_entries}")


def _float64_copy(
    module: nn.Module, further: dict[str, Tensor]
) -> tuple[nn.Module, dict[str, Tensor]]:
    """The copy and its leaves. A further leaf that the module holds is followed into the copy."""
    copies: dict[int, Any] = {}
    module = copy.deepcopy(module, copies).double()
    leaves = {name: leaf for name, leaf in module.named_parameters() if leaf.requires_grad}
    return module, leaves | {name: copies.get(id(leaf), leaf) for name, leaf in further.items()}


def _bind(
    criterion: Callable[..., Tensor],
    scores: Tensor | PackedSequence | None,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
) -> tuple[Tensor, Callable[[], Tensor]]:
    """A float64 leaf of scores, and a call that gives the losses on it as a vector."""
    arguments: tuple[Any, ...] = (targets, input_lengths, target_lengths)
    if scores is None:
        if input_lengths is not None:
            raise ValueError("input_lengths was given without the scores that it describes")
        scores, arguments = make_up_inputs(criterion, targets, target_lengths)
    while arguments and arguments[-1] is None:
        arguments = arguments[:-1]
    values = scores.data if isinstance(scores, PackedSequence) else scores
    if not (isinstance(values, Tensor) and values.is_floating_point()):
        found = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise TypeError(f"scores must be a floating-point tensor or PackedSequence, got {found}")
    data = values.detach().to(torch.float64, copy=True).requires_grad_()
    first = scores._replace(data=data) if isinstance(scores, PackedSequence) else data

    def loss() -> Tensor:
        # With grad even for the differences: a criterion may take another path without it.
        with torch.enable_grad():
            value = criterion(first, *arguments)
            if not isinstance(value, Tensor):
                raise TypeError(f"criterion must return a tensor, got {type(value).__name__}")
            return value.reshape(-1)

    return data, loss


def _compare(
    loss: Callable[[], Tensor],
    leaves: dict[str, Tensor],
    eps: float,
    atol: float,
    rtol: float,
    max_entries: int | None,
) -> None:
    value = loss().detach()
    _require_checkable(value, loss().detach(), eps * atol)
    rows = [_backward(loss, k, list(leaves.values())) for k in range(len(value))]
    generator = torch.Generator().manual_seed(0)
    entries: list[_Comparison] = []
    directions: list[_Comparison] = []
    depends_on_scores = False
    for position, (name, leaf) in enumerate(leaves.items()):
        jacobian = torch.stack([row[position] for row in rows])
        for index, direction in _directions(jacobian, max_entries, generator):
            numeric = _central_difference(loss, leaf, eps * direction) / eps
            analytic = (jacobian @ direction) if index is None else jacobian[:, index]
            excess = (analytic - numeric).abs() / (atol + rtol * numeric.abs())
            excess = excess.nan_to_num(nan=torch.inf, posinf=torch.inf)
            k = int(excess.argmax())
            where = _describe(name, leaf, index)
            (directions if index is None else entries).append(
                _Comparison(excess[k].item(), k, where, analytic[k].item(), numeric[k].item())
            )
            depends_on_scores |= position == 0 and bool((numeric.abs() > atol).any())

    # A single entry tells more than a direction, so it is the one to report.
    for comparisons in (entries, directions):
        wrong = [each for each in comparisons if each.excess > 1]
        if wrong:
            worst = max(wrong, key=lambda each: each.excess)
            which = "loss" if len(value) == 1 else f"loss[{worst.loss_index}]"
            raise GradcheckError(
                f"wrong gradient of {which} {worst.where}: backward gives {worst.backward:.8g}, "
                f"finite differences give {worst.differences:.8g} (the worst of {len(wrong)} "
                f"that differ, among {len(comparisons)} checked)"
            )
    if not depends_on_scores:
        raise GradcheckError(
            "the loss does not depend on the scores, so nothing was checked; "
            "zero_infinity=True gives this when no utterance has a path"
        )


def _require_checkable(value: Tensor, again: Tensor, noise: float) -> None:
    if value.dtype != torch.float64:
        raise GradcheckError(
            f"the loss is {value.dtype} for float64 scores, too coarse for finite differences"
        )
    if len(value) == 0 or not value.isfinite().all():
        raise GradcheckError(
            f"the loss is {value.tolist()}, so there is no gradient to check; "
            "every utterance needs a path, and scores without NaN"
        )
    if not (value - again).abs().max() <= noise:
        raise GradcheckError(
            f"the loss is {value.tolist()} and then {again.tolist()} on the same inputs; "
            "finite differences need it to repeat (is dropout on?)"
        )


def _backward(loss: Callable[[], Tensor], index: int, leaves: list[Tensor]) -> list[Tensor]:
    """The flat gradients of one loss. A fresh forward, since not every graph can be retained."""
    value = loss()
    if not value.requires_grad:
        return [torch.zeros(leaf.numel(), dtype=torch.float64) for leaf in leaves]
    upstream = torch.zeros_like(value)
    upstream[index] = _UPSTREAM
    gradients = torch.autograd.grad(value, leaves, upstream, materialize_grads=True)
    return [each.to_dense().reshape(-1).cpu() / _UPSTREAM for each in gradients]


def _directions(
    jacobian: Tensor, max_entries: int | None, generator: torch.Generator
) -> Iterator[tuple[int | None, Tensor]]:
    """Unit vectors with their flat indices, then, if any were left out, random signs with None."""
    size = jacobian.shape[1]
    chosen = torch.arange(size)
    if max_entries is not None and size > max_entries:
        largest, rest = (
            jacobian.abs().amax(0).argsort(descending=True).tensor_split([max_entries // 2])
        )
        sample = rest[torch.randperm(len(rest), generator=generator)]
        chosen = torch.cat([largest, sample])[:max_entries]
    for index in chosen.tolist():
        unit = torch.zeros(size, dtype=torch.float64)
        unit[index] = 1
        yield index, unit
    if len(chosen) < size:
        yield None, torch.randint(2, (size,), generator=generator, dtype=torch.float64) * 2 - 1


def _central_difference(loss: Callable[[], Tensor], leaf: Tensor, step: Tensor) -> Tensor:
    original = leaf.detach().clone()
    step = step.reshape(leaf.shape).to(leaf.device)
    values = []
    try:
        for moved in (original + step, original - step):
            leaf.detach().copy_(moved)
            values.append(loss().detach().to("cpu", copy=True))
    finally:
        leaf.detach().copy_(original)
    return (values[0] - values[1]) / 2


def _describe(name: str, leaf: Tensor, index: int | None) -> str:
    if index is None:
        return f"along a random direction through all of {name}"
    return f"at {name}{[int(i) for i in np.unravel_index(index, leaf.shape)] or ''}"
