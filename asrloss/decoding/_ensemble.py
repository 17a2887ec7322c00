"""Several models as one: by their posteriors, or by their weights."""

import math
from collections.abc import Iterable, Sequence

import torch


def mean_posteriors(scores: Sequence[torch.Tensor]) -> torch.Tensor:
    """The log of the mean posterior, for scores (N, T, C) that need not be normalised.

    With K models it is log((softmax(x_1) + ... + softmax(x_K)) / K), of shape (N, T, C). Models of
    one frame rate may differ by a frame at the end; the shortest counts.

    Example:
        >>> sure, unsure = torch.tensor([[[0.9, 0.1]]]).log(), torch.zeros(1, 2, 2)
        >>> mean_posteriors([sure, unsure]).exp()
        tensor([[[0.7000, 0.3000]]])
    """
    frames = min(each.shape[1] for each in scores)
    stacked = torch.stack([each[:, :frames].log_softmax(-1) for each in scores])
    return stacked.logsumexp(0) - math.log(len(scores))


def check_same_outputs(members: Sequence[tuple[str, Sequence[str]]]) -> None:
    """Refuse models, each a name and the names of its outputs, whose outputs differ in meaning.

    Example:
        >>> check_same_outputs([("old", ["a", "b"]), ("new", ["a", "c"])])
        Traceback (most recent call last):
        ValueError: the tokens of old and new differ: only old has 'b'; only new has 'c'
    """
    (first, ours), *others = members
    for name, theirs in others:
        if list(ours) != list(theirs):
            extras = (first, {*ours} - {*theirs}), (name, {*theirs} - {*ours})
            cause = "; ".join(f"only {who} has {_some(extra)}" for who, extra in extras if extra)
            cause = cause or "they have the same tokens in different orders"
            raise ValueError(f"the tokens of {first} and {name} differ: {cause}")


def _some(names: set[str], limit: int = 8) -> str:
    shown = ", ".join(map(repr, sorted(names)[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def mean_weights(members: Iterable[tuple[str, dict[str, torch.Tensor]]]) -> dict[str, torch.Tensor]:
    """The mean of (name, state dict)s. Integers, such as counters, are the first one's.

    Example:
        >>> early = {"weight": torch.tensor([1.0, 2.0]), "steps": torch.tensor(10)}
        >>> late = {"weight": torch.tensor([3.0, 2.0]), "steps": torch.tensor(20)}
        >>> mean_weights([("early", early), ("late", late)])
        {'weight': tensor([2., 2.]), 'steps': tensor(10)}
    """
    (first, state), *others = members
    for name, other in others:
        if differing := {key for key, _ in _shapes(state) ^ _shapes(other)}:
            cause = f"their models differ in '{min(differing)}'"
            raise ValueError(f"{first} and {name} cannot be averaged: {cause}")
    means = dict(state)
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            total = sum((other[key] for _, other in others), value.double())
            means[key] = (total / (1 + len(others))).to(value.dtype)
    return means


def _shapes(state: dict[str, torch.Tensor]) -> set[tuple[str, object]]:
    return {(key, getattr(value, "shape", None)) for key, value in state.items()}
