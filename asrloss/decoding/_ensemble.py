"""Several models as one: by their hypotheses, their posteriors or their weights."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

DEPTH = 16  # How many of a member's hypotheses count with their own scores.
_ROUNDS = 4  # For each member, in choosing weights.


class Ballot(NamedTuple):
    """A member's score for each text that it found, the best first, and for any other text."""

    scores: dict[str, float]
    rest: float

    @classmethod
    def of(cls, found: Sequence[tuple[str, float]], beam: float) -> "Ballot":
        """A text that is not listed scores at most the last of a full list, or is out of the beam.

        Example:
            >>> Ballot.of([("a", -1.0), ("b", -3.0)], beam=10)
            Ballot(scores={'a': -1.0, 'b': -3.0}, rest=-11.0)
        """
        if not found:
            return cls({}, 0.0)
        rest = found[:DEPTH][-1][1]
        if len(found) < DEPTH:
            rest = min(rest, found[0][1] - beam)
        scores: dict[str, float] = {}
        for text, score in found:
            scores.setdefault(text, max(score, rest))
        return cls(scores, rest)


def vote(ballots: Sequence[Ballot], weights: Sequence[float]) -> list[tuple[str, float]]:
    """The texts of the members with a weight, each with its weighted score, the best first.

    Example:
        >>> first, second = Ballot({"a": 0, "b": -1}, -8), Ballot({"c": 0, "b": -2}, -6)
        >>> vote([first, second], [0.5, 0.5]), vote([first, second], [1, 0])
        ([('b', -1.5), ('a', -3.0), ('c', -4.0)], [('a', 0), ('b', -1)])
    """
    voting = [(each, weight) for each, weight in zip(ballots, weights, strict=True) if weight]
    totals = {
        text: sum(weight * each.scores.get(text, each.rest) for each, weight in voting)
        for ballot, _ in voting
        for text in ballot.scores
    }
    return sorted(totals.items(), key=lambda item: -item[1])


def choose_weights(size: int, errors: Callable[[list[float]], float]) -> list[float]:
    """Weights that add up to 1, with no more `errors` than equal ones or than any member alone.

    Each round adds a share to the member for which that gives the fewest errors (Caruana et al.,
    2004). The best round wins, and in a tie equal weights do, which fit the dev set least.

    Example:
        >>> choose_weights(2, lambda weights: abs(weights[0] - 0.75))
        [0.75, 0.25]
    """

    def weights(shares: list[int]) -> list[float]:
        return [share / sum(shares) for share in shares]

    tried, shares = [[1] * size], [0] * size
    for _ in range(_ROUNDS * size):
        more = ([share + (k == n) for k, share in enumerate(shares)] for n in range(size))
        shares = min(more, key=lambda each: (errors(weights(each)), max(each)))
        tried.append(shares)
    return min(map(weights, tried), key=errors)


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
