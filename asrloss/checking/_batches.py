"""Batches that strain float32: each needs more range than one scale per frame can give."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asrloss.fsa import Fsa

NUM_TOKENS = 6


class Batch(NamedTuple):
    """float32 scores (T, N, C), and what a criterion is called with after them."""

    scores: Tensor
    targets: list[list[int]]
    lengths: list[int]


def transcripts(sizes: list[int], generator: torch.Generator) -> list[list[int]]:
    """Ids 1..V-1 are tokens both where ids start at 0 and where they start at 1."""
    return [torch.randint(1, NUM_TOKENS, (n,), generator=generator).tolist() for n in sizes]


def _ordinary(criterion: Any, generator: torch.Generator) -> Batch:
    # More utterances than a vector has lanes, and transcripts on both sides of its width.
    lengths = [90 - 2 * n for n in range(19)]
    scores = torch.randn(90, len(lengths), criterion.num_outputs, generator=generator)
    return Batch(scores, transcripts([frames // 2 - 24 for frames in lengths], generator), lengths)


def _wide(criterion: Any, generator: torch.Generator) -> Batch:
    scores = 100 * torch.randn(80, 3, criterion.num_outputs, generator=generator)
    return Batch(scores, transcripts([20, 12, 5], generator), [80, 61, 47])


def _masked(criterion: Any, generator: torch.Generator) -> Batch:
    scores = torch.randn(80, 2, criterion.num_outputs, generator=generator)
    # One output in every fifth frame, which leaves paths round the masks.
    frames = torch.arange(4, 76, 5)
    for n, mask in enumerate([-1e9, torch.finfo(torch.float32).min]):
        scores[frames, n, frames % criterion.num_outputs] = mask
    return Batch(scores, transcripts([20, 16], generator), [80, 80])


def _mostly_blank(criterion: Any, generator: torch.Generator) -> Batch:
    logits = torch.randn(1500, 2, criterion.num_outputs, generator=generator)
    logits[:, :, 0] += 8
    return Batch(logits.log_softmax(2), transcripts([150, 100], generator), [1500, 1100])


def _confident(criterion: Any, generator: torch.Generator) -> Batch:
    runs = torch.randint(criterion.num_outputs, (30, 2), generator=generator)
    peaks = torch.nn.functional.one_hot(runs.repeat_interleave(8, 0), criterion.num_outputs)
    scores = (torch.randn(peaks.shape, generator=generator) + 25 * peaks).log_softmax(2)
    heard, extra = criterion.decode(scores), transcripts([10, 10], generator)
    targets = [a[: len(a) // 2] + b + a[len(a) // 2 :] for a, b in zip(heard, extra, strict=True)]
    return Batch(scores, targets, [240, 240])


BATCHES: dict[str, Callable[[Any, torch.Generator], Batch]] = {
    "ordinary scores": _ordinary,
    "100 x randn": _wide,
    "huge masks": _masked,
    "mostly blank, 1,500 frames": _mostly_blank,
    "confident, ten extra tokens": _confident,
}

TWO_BRANCHES_TOTAL = -200.0


def two_branches() -> tuple[Fsa, Tensor]:
    """A graph of two parallel loops, and scores (T, 1, 2) for it.

    The better loop costs 100 nats on the first frame and 100 on the last, so that a scaled pass
    loses it from either end. The other spreads 300 over the frames between.
    """
    graph = Fsa.from_str("0 1 0 0\n0 2 1 0\n1 1 0 0\n1 3 -1 0\n2 2 1 0\n2 3 -1 0\n3")
    scores = torch.zeros(102, 1, 2)
    scores[[0, -1], 0, 0] = -100
    scores[1:-1, 0, 1] = -3
    return graph, scores
