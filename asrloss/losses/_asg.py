"""The auto segmentation criterion."""

from __future__ import annotations

import numpy as np
import torch

from asrloss._arguments import MOST_PAIRED, describe, integer
from asrloss.engine._frames import Frames
from asrloss.engine._score import Term, widen
from asrloss.engine._search import Path, SearchGraph
from asrloss.lexicon._lexicon import Lexicon
from asrloss.losses._asg_labels import token_graph, unpack_labels
from asrloss.losses.base._criterion import Criterion
from asrloss.losses.base._registry import register
from asrloss.losses.base._targets import PreparedTargets
from asrloss.losses.base._topology import Topology, lexicon_tokens


class ASGLoss(Criterion):
    """log Z(all sequences) - log Z(transcript), with learned transitions and no blank.

    The columns are the replabels, then the tokens in order of their ids, then garbage. With
    neither replabels nor garbage, equal neighbours in a transcript merge into one.

    Args:
        num_tokens: V, for token ids 0 to V - 1. A lexicon gives its own ids instead.
        num_replabels: replabel r stands for r + 1 more copies of the token before it. By default
            there is one, unless garbage tells a repeated token from a long one.
        garbage: add a class that must come before, between and after the labels.
        reduction, zero_infinity, batch_first, lexicon: as for `CTCLoss`.

    Attributes:
        transitions: (C + 1, C), zero at first. Row 0 scores the first frame's column, and
            `[1 + i, j]` scores a move from column j to column i.
    """

    def __init__(
        self,
        num_tokens: int | None = None,
        *,
        num_replabels: int | None = None,
        garbage: bool = False,
        reduction: str = "mean",
        zero_infinity: bool = False,
        batch_first: bool = False,
        lexicon: Lexicon | None = None,
    ) -> None:
        super().__init__(reduction, zero_infinity, batch_first, lexicon)
        self.num_tokens = None if num_tokens is None else integer("num_tokens", num_tokens, least=1)
        if num_replabels is None:
            num_replabels = 0 if garbage else 1
        self.num_replabels = integer("num_replabels", num_replabels)
        self.garbage = bool(garbage)
        self.num_tokens = len(self._topology.tokens)
        if self.num_outputs > MOST_PAIRED:
            raise ValueError(
                f"ASGLoss would need a transition for each pair of {self.num_outputs} outputs, but "
                f"the limit is {MOST_PAIRED}; use fewer tokens, or CTCLoss"
            )
        self.transitions = torch.nn.Parameter(torch.zeros(self.num_outputs + 1, self.num_outputs))

    @property
    def num_outputs(self) -> int:
        """The number of columns that the model must give."""
        return self._topology.num_outputs

    def _make_topology(self) -> Topology:
        if self.lexicon is not None:
            tokens = lexicon_tokens(self.lexicon, self.num_tokens)
        elif self.num_tokens is not None:
            tokens = tuple(range(self.num_tokens))
        else:
            raise ValueError("ASGLoss needs num_tokens or a lexicon")
        return Topology("asg", tokens, None, self.num_replabels, self.garbage)

    def _transitions(self, topology: Topology) -> torch.Tensor:
        shape = (topology.num_outputs + 1, topology.num_outputs)
        if self.transitions.shape != shape:
            raise ValueError(
                f"transitions must have shape {shape}, not {describe(self.transitions)}"
            )
        return widen(self.transitions).flatten()

    def _search_space(self, topology: Topology) -> Term:
        return Term(topology.denominator(), self._transitions(topology))

    def _terms(self, topology: Topology, targets: PreparedTargets) -> list[Term]:
        # One float64 copy for both terms, so that their gradients cancel before they are rounded.
        denominator = self._search_space(topology)
        return [Term(topology.numerators(targets), denominator.parameters), denominator]

    def _factors(self, targets: PreparedTargets) -> tuple[float, ...]:
        return -1.0, 1.0

    def _is_never_negative(self, targets: PreparedTargets) -> bool:
        return True

    def _to_tokens(self, topology: Topology, labels: list[int]) -> list[int]:
        return unpack_labels(topology, labels)[0]

    def _tokens_of(self, path: Path) -> Path:
        tokens, places = unpack_labels(self._topology, path.tokens.tolist())
        return path._replace(tokens=np.array(tokens, np.int32), starts=path.starts[places])

    @property
    def _repeats(self) -> str:
        return "graph" if self.num_replabels or self.garbage else "merged"

    def _transcript_graphs(
        self, frames: Frames, targets: PreparedTargets
    ) -> tuple[Frames, SearchGraph]:
        frames, graph = super()._transcript_graphs(frames, targets)
        return frames, graph._replace(repeats=self._repeats)

    def _search_graph(self, columns: int) -> SearchGraph:
        topology = self._topology_for(columns)
        if "search" not in self._derived:
            self._derived["search"] = token_graph(topology)
        graph, moves, tokens = self._derived["search"]
        transitions = self._transitions(topology).cpu()
        weights = torch.cat([transitions, transitions.new_zeros(1)])[moves]
        return SearchGraph(Term(graph, weights), tokens, self._repeats)


register(
    "asg",
    ASGLoss,
    keys={"num_replabels": {"type": int, "default": 1, "ge": 0}, "garbage": {}},
    examples={
        "ASG": {},
        "ASG, replabels": {"num_replabels": 2},
        "ASG, garbage": {"num_replabels": 1, "garbage": True},
    },
)
