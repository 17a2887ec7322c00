"""Log-sums over paths of epsilons, cycles included, as differentiable functions of the scores."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

from asrloss.fsa._checks import name_arc
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.algorithms._arc_maps import gather
from asrloss.fsa.ragged._gather import add_up, rows_of, splits_of
from asrloss.fsa.ragged._tensor import RaggedTensor


class EpsilonSums(NamedTuple):
    """The engine's plan for the sums. `cpp/algorithms/algorithms.h` explains the fields."""

    num_nodes: int
    edges: np.ndarray
    nodes: np.ndarray
    cycle_sizes: np.ndarray
    cycle_arcs: np.ndarray
    inner_arcs: np.ndarray
    inner_cells: np.ndarray

    def evaluate(self, fsa: Fsa, arc_splits: np.ndarray) -> torch.Tensor:
        """float64: for each new arc, the sum over the epsilons that it takes the place of.

        `arc_splits` divides the new arcs into graphs.
        """
        scores = fsa.scores.double()
        spoiled = ~(scores < math.inf)
        if not spoiled.any():
            return self._sum(fsa, scores)
        # One plan serves all the graphs, so NaN or +inf must go round it to stay in its own.
        owners = rows_of(fsa._arc_splits.numpy())
        poison = add_up(scores.masked_fill(~spoiled, 0), owners, len(arc_splits) - 1)
        sums = self._sum(fsa, scores.masked_fill(spoiled, -math.inf))
        return sums + gather(poison, rows_of(arc_splits))

    def _sum(self, fsa: Fsa, scores: torch.Tensor) -> torch.Tensor:
        weights = torch.cat([scores, self._sum_cycles(fsa, scores)])
        edges = self.edges[np.argsort(self.edges[:, 0], kind="stable")]
        arcs = np.c_[edges[:, :2], np.zeros(len(edges), np.int32)]
        plan = Fsa._build(
            arcs, [0, len(arcs)], [self.num_nodes + 1], gather(weights, edges[:, 2]), True
        )
        return gather(plan.get_forward_scores(True, True), self.nodes)

    def _sum_cycles(self, fsa: Fsa, scores: torch.Tensor) -> torch.Tensor:
        """For each cell, the sum over all paths between its two states."""
        if len(self.cycle_sizes) == 0:
            return scores.new_zeros(0)
        starts = splits_of(self.cycle_sizes.astype(np.int64) ** 2)
        splits = splits_of(np.bincount(self.inner_cells, minlength=starts[-1]))
        by_cell = self.inner_arcs[np.argsort(self.inner_cells, kind="stable")]
        steps = RaggedTensor._from_splits(splits, gather(scores, by_cell)).logsumexp()
        cells, sums = [], []
        for size in np.unique(self.cycle_sizes).tolist():
            sets = np.flatnonzero(self.cycle_sizes == size)
            cells.append((starts[sets, None] + np.arange(size * size)).ravel())
            matrices = gather(steps, cells[-1]).reshape(-1, size, size)
            sums.append(_star(matrices, fsa, self.cycle_arcs[sets]).flatten())
        return gather(torch.cat(sums), np.argsort(np.concatenate(cells)))


def _star(paths: torch.Tensor, fsa: Fsa, arcs: np.ndarray) -> torch.Tensor:
    """I + A + A² + ... for a batch of matrices A, all as logarithms, so that no range is lost.

    This is Kleene's algorithm. After step k, `paths` sums the paths of one arc or more that pass
    through no state above k: those that go into k, round it any number of times, and on.
    """
    size = paths.shape[1]
    for k in range(size):
        loop = paths[:, k, k, None, None]
        if (loop >= 0).any():
            arc = int(arcs[int((loop >= 0).flatten().int().argmax())])
            raise ValueError(
                f"{name_arc(fsa, arc)} is on cycles of epsilons whose probability is 1 or more, so "
                "their sum is infinite; remove_epsilon_self_loops drops loops that only wait"
            )
        rounds = -torch.log(-torch.expm1(loop))
        paths = _add(paths, paths[:, :, k, None] + rounds + paths[:, None, k, :])
    return _add(paths, torch.eye(size, dtype=paths.dtype, device=paths.device).log())


def _add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """`logaddexp`, without its NaN gradient where both are -inf."""
    void = x.isneginf() & y.isneginf()
    return torch.logaddexp(x.masked_fill(void, 0), y).masked_fill(void, -math.inf)
