"""A bigram language model that is trained with the loss."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from asrloss._arguments import MOST_PAIRED, integer
from asrloss._module import StoredModule
from asrloss.engine._devices import to_float64
from asrloss.fsa import Fsa


class LearnedBigram(StoredModule):
    """A full bigram over tokens, which is trained as the `lm` of `LFMMILoss`.

    Each row of the parameter `scores` is normalised when it is used:

        log P(j | i) = scores[i, j] - logsumexp(scores[i, :])

    Args:
        num_tokens: V, the number of tokens, without the blank.
        discriminative: if False, the denominator sees the bigram detached, so that only the
            numerator trains it, toward the statistics of the transcripts.

    Attributes:
        scores: (V + 1, V + 1), zero at first. Tokens are counted from 1, and 0 stands for the
            start of the sequence as i, and for its end as j.

    Example:
        >>> lm = asrloss.LearnedBigram(num_tokens=3)
        >>> lm().exp()[0].tolist()  # after the start: the end, or one of three tokens
        [0.25, 0.25, 0.25, 0.25]
        >>> criterion = asrloss.LFMMILoss(lm)
        >>> criterion(torch.zeros(5, 1, criterion.num_outputs), [[1, 2]]).backward()
        >>> bool(lm.scores.grad[1, 2] < 0)  # a step makes 2 likelier after 1
        True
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
        """log P(j | i), of shape (V + 1, V + 1) and laid out as `scores`.

        Example:
            >>> asrloss.LearnedBigram(num_tokens=1)().exp().tolist()
            [[0.5, 0.5], [0.5, 0.5]]
        """
        return self.scores.log_softmax(dim=1)

    def _arc_scores(self) -> torch.Tensor:
        """The log-probabilities of the arcs of `bigram_graph`, in float64."""
        return to_float64(self.scores).log_softmax(dim=1).flatten()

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
