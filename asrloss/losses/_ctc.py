"""Connectionist temporal classification."""

from __future__ import annotations

import torch

from asrloss._arguments import Integers, choice, integer
from asrloss.engine._eager import eager
from asrloss.engine._frames import Lengths, Scores
from asrloss.engine._score import Term
from asrloss.graphs._lexicon import Lexicon
from asrloss.graphs._targets import Targets
from asrloss.graphs._topology import TOPOLOGIES, Topology, ctc_topology
from asrloss.losses._criterion import Criterion


class CTCLoss(Criterion):
    """Minus the log of the sum over a transcript's alignments; a drop-in for `torch.nn.CTCLoss`.

    With a lexicon, the sum also runs over pronunciations and optional silence.

    Args:
        blank: the blank's column. The "chain" topology has no blank.
        reduction: "none", "sum", "mean" (over the batch, of each loss per target token) or
            "frame" (the sum, per frame).
        zero_infinity: give an utterance with no path the loss 0 instead of +inf.
        topology: "standard"; "modified", where equal neighbours need no blank; or "chain", where a
            token has one column for its first frame and one for the rest.
        num_tokens: the number of tokens, without the blank. By default the lexicon tells, or else
            the width of the scores.
        batch_first: take scores as (N, T, C).
        lexicon: spells targets that are strings.
    """

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        topology: str = "standard",
        num_tokens: int | None = None,
        batch_first: bool = False,
        lexicon: Lexicon | None = None,
    ) -> None:
        super().__init__(reduction, zero_infinity, batch_first, lexicon)
        self.blank = integer("blank", blank)
        self.topology = choice("topology", topology, TOPOLOGIES)
        self.num_tokens = None if num_tokens is None else integer("num_tokens", num_tokens, least=1)
        if self._knows_tokens():
            self.num_tokens = len(self._topology.tokens)

    def _knows_tokens(self) -> bool:
        return self.num_tokens is not None or self.lexicon is not None

    @property
    def num_outputs(self) -> int | None:
        """The number of columns that the model must give; None if the scores decide it."""
        return super().num_outputs if self._knows_tokens() else None

    def _make_topology(self) -> Topology:
        return ctc_topology(self.topology, self.blank, self.num_tokens, self.lexicon)

    def _search_space(self, topology: Topology) -> Term:
        # The best path of "modified" is the same, since it wins ties by staying on a token, and its
        # graph has V arcs where that of "standard" has V * V.
        if topology.name == "standard":
            topology = topology._replace(name="modified")
        return super()._search_space(topology)

    def _topology_for(self, columns: int) -> Topology:
        if self._knows_tokens():
            return super()._topology_for(columns)
        if self.topology == "chain":
            return ctc_topology("chain", self.blank, columns // 2, None)
        if self.blank >= columns:
            raise ValueError(f"blank is {self.blank}, but scores has only {columns} columns")
        return ctc_topology(self.topology, self.blank, columns - 1, None)


@eager
def ctc_loss(
    log_probs: Scores,
    targets: Targets,
    input_lengths: Lengths = None,
    target_lengths: Integers | None = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor:
    """`CTCLoss` as a function, with the arguments of `torch.nn.functional.ctc_loss`."""
    criterion = CTCLoss(blank, reduction, zero_infinity)
    return criterion.forward(log_probs, targets, input_lengths, target_lengths)
