"""Star temporal classification, for transcripts with words missing."""

from __future__ import annotations

import numpy as np
import torch

from asrloss._arguments import scale
from asrloss.engine._frames import Frames
from asrloss.engine._runtime import native
from asrloss.engine._score import Term, widen
from asrloss.lexicon._lexicon import Lexicon
from asrloss.losses._star import StarCriterion, Stars, sum_tokens
from asrloss.losses.base._lattices import native_lattices
from asrloss.losses.base._registry import register
from asrloss.losses.base._targets import PreparedTargets
from asrloss.losses.base._topology import Topology, check_tokens


class STCLoss(StarCriterion):
    """Minus the log of the sum over all frame sequences that contain the transcript.

    Each of its tokens takes exactly one frame. Any gap may hold blanks, and inserted tokens other
    than the transcript's next one. `decode` therefore drops blanks and merges nothing.

    Args:
        insertion_prob: p, from 0 to 1. Each inserted token costs ln p.
        final_insertion_prob, half_life: a schedule, in which p goes half of the remaining way to
            `final_insertion_prob` in each `half_life` steps. A step is a call in training mode
            with gradients enabled; the buffer `steps` counts them.
        blank, num_tokens, reduction, zero_infinity, batch_first, lexicon: as for `CTCLoss`.
    """

    _TOPOLOGY = "minimal"
    steps: torch.Tensor | None

    def __init__(
        self,
        insertion_prob: float,
        *,
        final_insertion_prob: float | None = None,
        half_life: float | None = None,
        blank: int = 0,
        num_tokens: int | None = None,
        reduction: str = "mean",
        zero_infinity: bool = False,
        batch_first: bool = False,
        lexicon: Lexicon | None = None,
    ) -> None:
        super().__init__(blank, num_tokens, reduction, zero_infinity, batch_first, lexicon)
        self.insertion_prob = insertion_prob
        self.final_insertion_prob, self.half_life = final_insertion_prob, half_life
        self.register_buffer("steps", None if half_life is None else torch.tensor(0))
        self._check_schedule()

    def _check_schedule(self) -> None:
        _check_probability("insertion_prob", self.insertion_prob)
        if (self.final_insertion_prob is None) != (self.half_life is None):
            raise ValueError("a schedule needs both final_insertion_prob and half_life")
        if self.half_life is not None:
            _check_probability("final_insertion_prob", self.final_insertion_prob)
            if not scale("half_life", self.half_life):
                raise ValueError("half_life must be above 0")
            if self.steps is None:
                raise ValueError("half_life must be given when the STCLoss is made")

    def _log_prob(self) -> torch.Tensor:
        self._check_schedule()  # its attributes may have been set since
        first, final = self.insertion_prob, self.final_insertion_prob
        if self.steps is None or final is None or self.half_life is None:
            return torch.tensor([first], dtype=torch.float64, device="cpu").log()
        steps = widen(self._as_seen(self.steps))[None]
        return (final + (first - final) * torch.exp2(-steps / self.half_life)).log()

    def _stars(self, scores: Frames, topology: Topology, targets: PreparedTargets) -> Stars:
        check_tokens(targets, topology)
        needed = native.distinct_tokens(native_lattices(targets), torch.get_num_threads())
        ids = np.zeros((len(needed), max(map(len, needed), default=0)), np.int64)
        for row, tokens in zip(ids, needed, strict=True):
            row[: len(tokens)] = tokens
        ranks = np.searchsorted(topology.tokens, ids)
        return sum_tokens(scores.scores, scores.upload(ranks, torch.int64))

    def _numerators(self, targets: PreparedTargets, star: int, two_steps: bool) -> Term:
        lattices, threads = native_lattices(targets), torch.get_num_threads()
        graphs = native.stc_graphs(lattices, self.blank, star, two_steps, threads)
        return Term(graphs, self._log_prob())

    def _moves_state(self) -> bool:
        return self.training and self.steps is not None

    def _advance(self, frames: Frames) -> None:
        if self.steps is not None:
            self.steps.add_(1)


def _check_probability(name: str, value: float | None) -> None:
    if scale(name, value) > 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value}")


register(
    "stc",
    STCLoss,
    keys={
        "insertion_prob": {"default": 0.5, "ge": 0, "le": 1},
        "final_insertion_prob": {"ge": 0, "le": 1},
        "half_life": {"gt": 0},
    },
    examples={"STC": {"insertion_prob": 0.3}},
)
