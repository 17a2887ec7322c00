"""The total scores of acyclic graphs, of their states and of their arcs."""

import math

import numpy as np
import torch

from asrloss._arguments import describe
from asrloss.engine._eager import eager
from asrloss.engine._runtime import native
from asrloss.engine._states import state_scores
from asrloss.fsa._storage import Storage
from asrloss.fsa.ragged._gather import take


class Totals(Storage):
    """The methods of `Fsa` that run the forward and backward algorithms."""

    @eager
    def get_tot_scores(self, use_double_scores: bool, log_semiring: bool) -> torch.Tensor:
        """(num_graphs,): log Σ exp(score) over each graph's paths, or their best score.

        The graphs must be acyclic, but need not be sorted. With no path the total is -inf, and its
        gradient zero. The cost is linear in the states and arcs.

        Args:
            use_double_scores: whether the result is float64 or float32. The work is in float64.
            log_semiring: whether to sum over the paths, or to take the best.

        >>> graph = fsa.Fsa.from_str("0 1 1 -1.0\\n0 1 2 -1.0\\n1 2 -1 0.0\\n2")
        >>> graph.get_tot_scores(False, log_semiring=True)  # log(2 / e)
        tensor([-0.3069])
        """
        totals = self._totals(self.scores, to_semiring(log_semiring))
        return self._deliver(totals, use_double_scores)

    @eager
    def get_forward_scores(self, use_double_scores: bool, log_semiring: bool) -> torch.Tensor:
        """(num_states,): the total, as in `get_tot_scores`, from the start to each state."""
        totals = state_scores(self._dag, self.scores, False, to_semiring(log_semiring))
        return self._deliver(totals, use_double_scores)

    @eager
    def get_backward_scores(self, use_double_scores: bool, log_semiring: bool) -> torch.Tensor:
        """(num_states,): the total, as in `get_tot_scores`, from each state to the final one."""
        totals = state_scores(self._dag, self.scores, True, to_semiring(log_semiring))
        return self._deliver(totals, use_double_scores)

    @eager
    def get_arc_post(self, use_double_scores: bool, log_semiring: bool) -> torch.Tensor:
        """(num_arcs,): log posteriors, forward[source] + score + backward[destination] - total."""
        semiring, scores = to_semiring(log_semiring), self.scores.cpu().double()
        forward = state_scores(self._dag, scores, False, semiring)
        backward = state_scores(self._dag, scores, True, semiring)
        state_splits, source, destination = self._structure.number_states()
        through = take(forward, source) + scores + take(backward, destination)
        totals = take(forward, np.repeat(state_splits[1:] - 1, np.diff(self._arc_splits)))
        posteriors = (through - totals).masked_fill(through == -math.inf, -math.inf)
        return self._deliver(posteriors, use_double_scores)

    @property
    def _dag(self) -> native.Dag:
        """The order of the states, found once; a ValueError names a state on a cycle."""
        return self._cached(
            "dag", lambda g: native.Dag(g.arcs, g.arc_splits.tolist(), g.num_states.tolist())
        )

    def _totals(self, scores: torch.Tensor, semiring: native.Semiring) -> torch.Tensor:
        """The totals that the graphs would have with `scores`: float64 on the CPU."""
        forward, sizes = state_scores(self._dag, scores, False, semiring), self._num_states.numpy()
        return take(forward, np.where(sizes > 1, sizes.cumsum() - 1, -1), -math.inf)

    def _deliver(self, values: torch.Tensor, use_double_scores: bool) -> torch.Tensor:
        dtype = torch.float64 if flag("use_double_scores", use_double_scores) else torch.float32
        return values.to(dtype).to(self.device)


def flag(name: str, value: object) -> bool:
    # Truthiness would take semiring="tropical", passed by position, for the log semiring.
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {describe(value)}")
    return bool(value)


def to_semiring(log_semiring: bool) -> native.Semiring:
    return native.Semiring.log if flag("log_semiring", log_semiring) else native.Semiring.tropical
