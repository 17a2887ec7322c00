"""What STC and OTC share: stars, the further columns that stand for many tokens at once."""

from __future__ import annotations

import abc
import math
from typing import ClassVar, NamedTuple

import torch

from asrloss._arguments import integer
from asrloss.engine._frames import Frames
from asrloss.engine._score import Scored, Term, score
from asrloss.engine._search import SearchGraph
from asrloss.lexicon._lexicon import Lexicon
from asrloss.losses.base._criterion import Criterion
from asrloss.losses.base._targets import PreparedTargets
from asrloss.losses.base._topology import Topology, ctc_topology


class Stars(NamedTuple):
    """(N, T, stars) scores as two addends, since a huge peak would round its excess away."""

    peaks: torch.Tensor  # the best score among a star's tokens, detached
    excess: torch.Tensor  # their log-sum-exp less that peak; it carries all of the gradient


def sum_tokens(scores: torch.Tensor, left_out: torch.Tensor | None = None) -> Stars:
    """Log sums of (N, T, V) scores: over all columns, then over all but each of (N, U) `left_out`.

    The best column is set apart. Any other can be subtracted from a sum that still holds the best,
    which loses no precision; the sum without the best is taken afresh.
    """
    peak, best = scores.detach().max(2, keepdim=True)
    others = scores.scatter(2, best, -math.inf)
    second = others.detach().amax(2, keepdim=True)
    rest = _ratio(others, second).sum(2, keepdim=True)
    peaks, sums = peak, _ratio(scores.gather(2, best), peak) + rest * _ratio(second, peak)
    if left_out is not None:
        columns = left_out[:, None].expand(-1, scores.shape[1], -1)
        is_best = columns == best
        without = torch.where(is_best, rest, sums - _ratio(scores.gather(2, columns), peak))
        peaks = torch.cat([peak, torch.where(is_best, second, peak)], 2)
        sums = torch.cat([sums, without], 2)
    return Stars(peaks, sums.masked_fill(peaks.isneginf(), 1).log())


def _ratio(scores: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
    return (scores - peak.masked_fill(peak.isneginf(), 0)).exp()


class StarCriterion(Criterion):
    """A subclass gives its stars, and graphs that read them after the model's own columns."""

    _TOPOLOGY: ClassVar[str]  # how tokens lie among the frames, for `decode`

    def __init__(
        self,
        blank: int,
        num_tokens: int | None,
        reduction: str,
        zero_infinity: bool,
        batch_first: bool,
        lexicon: Lexicon | None,
    ) -> None:
        super().__init__(reduction, zero_infinity, batch_first, lexicon)
        self.blank = integer("blank", blank)
        self.num_tokens = None if num_tokens is None else integer("num_tokens", num_tokens, least=1)
        if lexicon is not None or num_tokens is not None:
            self.num_tokens = len(self._topology.tokens)

    @abc.abstractmethod
    def _stars(self, scores: Frames, topology: Topology, targets: PreparedTargets) -> Stars:
        """From padded `scores` that have a column for each token, and no other."""

    @abc.abstractmethod
    def _numerators(self, targets: PreparedTargets, star: int, two_steps: bool) -> Term:
        """`star` is the first star's column. With `two_steps`, each column takes two frames."""

    @property
    def num_outputs(self) -> int | None:
        """The number of columns that the model must give; None if the scores decide it."""
        return None if self.num_tokens is None else super().num_outputs

    def _make_topology(self) -> Topology:
        return ctc_topology(self._TOPOLOGY, self.blank, self.num_tokens, self.lexicon)

    def _topology_for(self, columns: int) -> Topology:
        if self.num_tokens is not None:
            return super()._topology_for(columns)
        if columns < (least := max(2, self.blank + 1)):
            raise ValueError(
                f"scores has {columns} columns, but this {type(self).__name__} needs {least} or "
                "more"
            )
        return ctc_topology(self._TOPOLOGY, self.blank, columns - 1, None)

    def _stars_for(self, padded: Frames, targets: PreparedTargets) -> Stars:
        topology = self._topology_for(padded.columns)
        tokens = padded.scores.index_select(2, padded.upload(topology.tokens, torch.int64))
        return self._stars(padded.with_scores(tokens), topology, targets)

    def _losses(self, frames: Frames, targets: PreparedTargets) -> tuple[torch.Tensor, Scored]:
        padded = frames.padded()
        peaks, excess = self._stars_for(padded, targets)
        # Each frame becomes two, one for each addend, and the engine adds them in its own range.
        first = torch.cat([padded.scores, peaks], 2)
        second = torch.nn.functional.pad(excess, (padded.columns, 0))
        steps = torch.stack([first, second], 2).flatten(1, 2)
        doubled = Frames(steps, [2 * length for length in frames.lengths], batch_first=True)
        scored = score(doubled, [self._numerators(targets, padded.columns, two_steps=True)])
        return self._combine(scored, targets), scored

    def _transcript_graphs(
        self, frames: Frames, targets: PreparedTargets
    ) -> tuple[Frames, SearchGraph]:
        frames = frames.padded()
        peaks, excess = self._stars_for(frames, targets)
        term = self._numerators(targets, frames.columns, two_steps=False)
        return frames.with_scores(torch.cat([frames.scores, peaks + excess], 2)), SearchGraph(term)
