"""Several models as one: by their posteriors, or by their weights."""

import math
from collections.abc import Iterable, Sequence

import torch


def mean_posteriors(scores: Sequence[torch.Tensor]) -> torch.Tensor:
    """The log of the mean posterior, for scores (N, T, C) that need not be normalised.

    Models of one frame rate may differ by a frame at the end; the shortest counts.
    """
    frames = min(each.shape[1] for each in scores)
    stacked = torch.stack([each[:, :frames].log_softmax(-1) for each in scores])
    return stacked.logsumexp(0) - math.log(len(scores))


def check_same_outputs(members: Sequence[tuple[str, Sequence[str]]]) -> None:
    """Refuse models, given as (name, column names), whose columns do not mean the same."""
    first, ours = members[0]
    for name, theirs in members[1:]:
        if list(ours) == list(theirs):
            continue
        differences = [
            f"only {owner} has {_some(extra)}"
            for owner, extra in ((first, {*ours} - {*theirs}), (name, {*theirs} - {*ours}))
            if extra
        ]
        if not differences:
            differences = ["they have the same tokens in different orders"]
        raise ValueError(f"the tokens of {first} and {name} differ: {'; '.join(differences)}")


def _some(names: set[str], limit: int = 8) -> str:
    shown = ", ".join(map(repr, sorted(names)[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def mean_weights(members: Iterable[tuple[str, dict[str, torch.Tensor]]]) -> dict[str, torch.Tensor]:
    """The mean of (name, state dict)s. Integers, such as counters, are the first one's."""
    (first, state), *others = members
    sums = {key: value.double().clone() for key, value in state.items() if _is_weight(value)}
    for name, other in others:
        for key in sorted({*state, *other}):
            if key not in state or key not in other or _shape(state[key]) != _shape(other[key]):
                raise ValueError(
                    f"{first} and {name} cannot be averaged: their models differ in '{key}'"
                )
        for key, total in sums.items():
            total += other[key]
    means = {key: (total / (1 + len(others))).to(state[key].dtype) for key, total in sums.items()}
    return {**state, **means}


def _is_weight(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _shape(value: object) -> object:
    return getattr(value, "shape", None)
