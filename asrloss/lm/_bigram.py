"""A bigram language model that is trained with the loss."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch

from asrloss._arguments import MOST_PAIRED, integer
from asrloss._module import StoredModule
from asrloss.engine._score import widen
from asrloss.fsa import Fsa


class LearnedBigram(StoredModule):
    """A full bigram over tokens, as the `lm` of `LFMMILoss`.

    Args:
        num_tokens: V, the number of tokens, without the blank.
        discriminative: if False, the denominator sees the bigram detached, so that only the
            numerator trains it, toward the statistics of the transcripts.

    Attributes:
        scores: (V + 1, V + 1), zero at first and normalised row by row when used. Row 0 is the
            start and row k follows the k-th token, counted from 1. Column 0 ends the sequence and
            column k is the k-th token.
    """

    def __init__(self, num_tokens: int, discriminative: bool = True) -> None:
        super().__init__()
        self.num_tokens = integer("num_tokens", num_tokens, least=1)
        if self.num_tokens >= MOST_PAIRED:
            raise ValueError(
                f"a learned bigram would need a score for each pair of {num_tokens} tokens, but "
                f"the limit is {MOST_PAIRED - 1}; give LFMMILoss an NGram as its lm"
            )
        self.discriminative = discriminative
        self.scores = torch.nn.Parameter(torch.zeros(self.num_tokens + 1, self.num_tokens + 1))

    def forward(self) -> torch.Tensor:
        """The log-probabilities, laid out as `scores`."""
        return self.scores.log_softmax(dim=1)

    def _arc_scores(self) -> torch.Tensor:
        """The log-probabilities of the arcs of `bigram_graph`, in float64."""
        return widen(self.scores).log_softmax(dim=1).flatten()

    def extra_repr(self) -> str:
        return f"num_tokens={self.num_tokens}, discriminative={self.discriminative}"


@functools.lru_cache(maxsize=4)
def bigram_graph(tokens: Sequence[int]) -> Fsa:
    """The full bigram over `tokens`, with an arc for each entry of `LearnedBigram.scores`."""
    size = len(tokens) + 1
    arcs = np.empty((size, size, 3), np.int32)
    arcs[:, :, 0] = np.arange(size)[:, None]
    arcs[:, :, 1] = [size, *range(1, size)]
    arcs[:, :, 2] = [-1, *tokens]
    return Fsa._from_arrays(arcs.reshape(-1, 3), size + 1, np.zeros(size * size, np.float32))
