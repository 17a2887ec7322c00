"""The size of a batch, and its seeded lengths, tokens and scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

PEAK = 10.0


@dataclass(frozen=True)
class Shape:
    """The size of a batch. `units` bounds a transcript's tokens, or its words with a lexicon.

    `graph` is the file that a workload reads its graph or its word pieces from. Without one, a
    denominator of `states` and `arcs` is generated. Unless `ragged`, all lengths are `frames`.
    """

    batch: int
    frames: int
    columns: int
    units: tuple[int, int] = (0, 0)
    graph: Path | None = None
    states: int = 0
    arcs: int = 0
    ragged: bool = True


class Draws:
    """Random parts of a batch. The peaky scores differ from the random ones by the peaks alone."""

    def __init__(self, shape: Shape, peaky: bool) -> None:
        self.shape, self.peaky = shape, peaky
        self.rng = np.random.default_rng(0)
        shortest = -(-6 * shape.frames // 10) if shape.ragged else shape.frames
        self.lengths = torch.tensor(self.rng.integers(shortest, shape.frames + 1, shape.batch))

    def normal(self, *size: int) -> Tensor:
        return torch.from_numpy(self.rng.standard_normal(size, dtype=np.float32))

    def num_units(self) -> int:
        return int(self.rng.integers(self.shape.units[0], self.shape.units[1] + 1))

    def tokens(self, count: int) -> list[int]:
        return self.rng.integers(1, self.shape.columns, count).tolist()

    def stretch(self, labels: Sequence[int], least: Sequence[int], frames: int) -> np.ndarray:
        """Gives each label its least duration and shares out the remaining frames at random."""
        extra = self.rng.multinomial(frames - sum(least), np.full(len(labels), 1 / len(labels)))
        return np.repeat(labels, extra + least)

    def ctc_alignments(self, transcripts: list[list[int]]) -> list[np.ndarray]:
        alignments = []
        for tokens, frames in zip(transcripts, self.lengths.tolist(), strict=True):
            labels, least = [0], [0]
            for token, following in pairwise([*tokens, 0]):
                labels += [token, 0]
                least += [1, int(token == following)]
            alignments.append(self.stretch(labels, least, frames))
        return alignments

    def scores(self, alignments: list[np.ndarray]) -> Tensor:
        logits = self.normal(self.shape.frames, self.shape.batch, self.shape.columns)
        if self.peaky:
            for n, columns in enumerate(alignments):
                logits[torch.arange(len(columns)), n, torch.from_numpy(columns)] += PEAK
        return logits.log_softmax(2).requires_grad_()
