"""Connectionist temporal classification."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from asrloss._arguments import Integers, choice, integer, scale
from asrloss._distributed import add_up_ranks
from asrloss.engine._devices import to_float64
from asrloss.engine._frames import Frames, Lengths, Scores
from asrloss.engine._log_sums import log_sums
from asrloss.engine._projected_frames import ProjectedFrames
from asrloss.engine._score import Graphs
from asrloss.engine._search import SearchGraph
from asrloss.lexicon._lexicon import Lexicon
from asrloss.losses._delay import with_delay_penalty
from asrloss.losses.base import _operator
from asrloss.losses.base._compiler import Compiler
from asrloss.losses.base._criterion import REDUCTIONS, Criterion, SignedGraphs
from asrloss.losses.base._frame_terms import frame_sums, softmax_sums
from asrloss.losses.base._registry import register
from asrloss.losses.base._targets import PreparedTargets, Targets
from asrloss.losses.base._topology import TOPOLOGIES, Topology, ctc_topology


class CTCLoss(Criterion, compiles=True):
    """Connectionist temporal classification (Graves et al., 2006), in place of `torch.nn.CTCLoss`.

        loss = -log sum over the transcript's alignments a of exp(sum over t of scores[t, a[t]])

    The scores are (T, N, C) log-probabilities, and `forward` lists the other forms of the call.
    With a lexicon, the sum also runs over pronunciations and optional silence.

    Args:
        blank: the blank's class. The "chain" topology has no blank.
        reduction: "none", "sum", "mean" (over the batch, of each loss per target token) or
            "frame" (the sum, per frame).
        zero_infinity: give an utterance with no path the loss 0 instead of +inf.
        topology: "standard"; "modified", where equal neighbours need no blank; "selfless" and
            "minimal", which are those two with exactly one frame for a token; or "chain", where a
            token has one class for its first frame and one for the rest.
        delay_penalty: a token that starts at frame t of T adds this times (T // 2 - t).
        prior_scale: each frame loses this times the `log_prior` of the class that it reads.
        prior_momentum: how far each training call moves the prior toward the batch's mean softmax.
        process_group: the ranks whose batches make one prior; by default all. Each of them must
            make every training call.
        from_logits: as if the scores went through `log_softmax`, without storing the result.
        num_tokens: the number of tokens, without the blank. By default the lexicon tells, or else
            the width of the scores.
        batch_first: take scores as (N, T, C).
        lexicon: spells targets that are strings.

    Attributes:
        log_prior: with `prior_scale`, a (`num_outputs`,) buffer, uniform at first. It is a constant
            of the loss. A call updates it after using it, in training mode with gradients enabled.

    Example:
        >>> log_probs = torch.zeros(4, 2, 3).log_softmax(2)  # (T, N, C)
        >>> asrloss.CTCLoss(reduction="none")(log_probs, [[1, 2], [2]], [4, 3])
        tensor([1.6864, 1.5041])
    """

    # The defaults of `_set_options`.
    delay_penalty = prior_scale = 0.0
    prior_momentum = 0.01
    from_logits = False
    process_group: Any = None

    log_prior: torch.Tensor

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        topology: str = "standard",
        delay_penalty: float = 0.0,
        prior_scale: float = 0.0,
        prior_momentum: float = 0.01,
        process_group: Any = None,
        from_logits: bool = False,
        num_tokens: int | None = None,
        batch_first: bool = False,
        lexicon: Lexicon | None = None,
    ) -> None:
        super().__init__(reduction, zero_infinity, batch_first, lexicon, num_tokens=num_tokens)
        self.blank = integer("blank", blank)
        self.topology = choice("topology", topology, TOPOLOGIES)
        self.num_tokens = len(self._topology.tokens) or None
        self._set_options(
            delay_penalty=scale("delay_penalty", delay_penalty),
            prior_scale=scale("prior_scale", prior_scale),
            prior_momentum=scale("prior_momentum", prior_momentum),
            from_logits=bool(from_logits),
            process_group=process_group,
        )
        if prior_momentum >= 1:
            raise ValueError(f"prior_momentum must be below 1, not {prior_momentum}")
        if prior_scale:
            if (classes := self.num_outputs) is None:
                raise ValueError("prior_scale needs num_tokens or a lexicon, to size the prior")
            self.register_buffer("log_prior", torch.full((classes,), -math.log(classes)))

    def graphs(self, frames: Frames, targets: PreparedTargets) -> SignedGraphs:
        batch, weights = self._topology.fit(frames.num_classes).compiler.numerators(targets), None
        if self.prior_scale:
            batch, weights = batch.with_class_parameters(torch.get_num_threads()), self._weights()
        if not (self.from_logits or isinstance(frames, ProjectedFrames)):
            return [(-1.0, with_delay_penalty(Graphs(batch, weights), frames, self.delay_penalty))]
        # The graphs read a narrow tensor, with each sequence's own classes.
        axis = 0 if frames.batch_first else 1
        batch, table = batch.with_few_classes([row[0] for row in frames.rows], frames.shape[axis])
        classes = frames.upload(table, torch.int64).unsqueeze(1 - axis)
        if isinstance(frames, ProjectedFrames):
            logits, peaks, rests = frames.log_sums(classes)
        else:
            logits, peaks, rests = log_sums(frames.scores, classes, frames.used())
        # "modified" counts a frame sequence once for each way to divide its runs.
        holds = self.topology != "modified" and not (self.delay_penalty or self.prior_scale)
        numerators = Graphs(batch, weights, frames.with_scores(logits), levels=peaks)
        return [
            (-1.0, with_delay_penalty(numerators, frames, self.delay_penalty)),
            (1.0, frame_sums(frames, rests)._replace(holds_numerator=holds)),
        ]

    def search_graph(self, frames: Frames, purpose: str) -> SearchGraph:
        return self._topology.fit(frames.num_classes).search_graph(self._as_searched(frames))

    def _alignment_graphs(self, frames: Frames, targets: PreparedTargets) -> SearchGraph:
        batch = self._topology.fit(frames.num_classes).compiler.numerators(targets)
        return SearchGraph(Graphs(batch, frames=self._as_searched(frames)))

    def _compiler(self) -> Compiler | None:
        return self._topology.compiler if self._topology.tokens else None

    def _as_searched(self, frames: Frames) -> Frames | None:
        """The scores with the normalisers and the prior added as constants, if there are any."""
        if not (self.from_logits or self.prior_scale):
            return None
        scores = frames.scores.to(frames.dtype)
        if self.from_logits:
            _, peaks, rests = log_sums(scores.detach())
            scores = scores - peaks - rests.masked_fill(rests.isneginf(), 0).to(frames.dtype)
        if self.prior_scale:
            scores = scores + self._weights().to(scores)
        return frames.with_scores(scores)

    @functools.cached_property
    def _topology(self) -> Topology:
        return ctc_topology(self.topology, self.blank, self.num_tokens, self.lexicon)

    def _weights(self) -> torch.Tensor:
        """What the prior adds to each class."""
        if not hasattr(self, "log_prior"):
            raise ValueError("prior_scale must be given when the CTCLoss is made")
        if self.log_prior.shape != (self.num_outputs,):
            raise ValueError(
                f"log_prior must have num_outputs={self.num_outputs} values, "
                f"not the shape {tuple(self.log_prior.shape)}"
            )
        return -self.prior_scale * to_float64(self._as_seen(self.log_prior))

    def _running_state(self) -> torch.Tensor | None:
        learns = self.prior_scale > 0 and self.prior_momentum > 0 and self.training
        return self._buffers.get("log_prior") if learns else None

    @torch.no_grad()
    def _advance(self, state: torch.Tensor, frames: Frames) -> None:
        """Toward the mean softmax of all ranks' frames but those with NaN, or all -inf."""
        both = add_up_ranks(softmax_sums(frames), self.process_group)
        mean, count, momentum = both[:-1] / both[-1], both[-1], self.prior_momentum
        # In logs, where a class that the model never uses does not reach zero.
        before = state.to(mean)
        after = torch.logaddexp(before + math.log1p(-momentum), (momentum * mean).log())
        state.copy_(torch.where(count > 0, after, before))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> CTCLoss:
        """`.to()` leaves the prior out of half precision, which would round its steps away."""
        before = self._buffers.get("log_prior")
        super()._apply(fn, recurse)
        if before is not None and self.log_prior.dtype in (torch.float16, torch.bfloat16):
            self.log_prior = before.to(self.log_prior.device)
        return self


def ctc_loss(
    log_probs: Scores,
    targets: Targets,
    input_lengths: Lengths = None,
    target_lengths: Integers | None = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor:
    """`CTCLoss` as a function, with the arguments of `torch.nn.functional.ctc_loss`.

    Example:
        >>> log_probs, targets = torch.zeros(4, 2, 3).log_softmax(2), torch.tensor([[1, 2], [2, 0]])
        >>> call = log_probs, targets, [4, 3], [2, 1]  # (T, N, C), (N, S), (N,), (N,)
        >>> asrloss.ctc_loss(*call), torch.nn.functional.ctc_loss(*call)
        (tensor(1.1736), tensor(1.1736))
    """
    call = log_probs, targets, input_lengths, target_lengths
    if not is_compiling():
        return _shared(blank, reduction, zero_infinity)._loss(*call)
    if not (_operator.takes(*call) and reduction in REDUCTIONS):
        return torch.compiler.disable(ctc_loss)(*call, blank, reduction, zero_infinity)
    options = [blank, REDUCTIONS.index(reduction), int(bool(zero_infinity))]
    return _operator.call(torch.tensor(options, device="cpu"), call, reduction)


_cached = functools.cache(CTCLoss)


def _shared(blank: Any, reduction: Any, zero_infinity: Any) -> CTCLoss:
    if type(blank) is not int or type(reduction) is not str:  # Others may not hash, or by identity.
        blank, reduction = integer("blank", blank), choice("reduction", reduction, REDUCTIONS)
    return _cached(blank, reduction, bool(zero_infinity))


_operator.by_options = lambda blank, k, zeroes: _shared(blank, REDUCTIONS[int(k)], zeroes)


def _example_with_priors(num_tokens: int, **options: Any) -> CTCLoss:
    criterion = CTCLoss(prior_scale=0.5, num_tokens=num_tokens, **options)
    criterion.log_prior = torch.linspace(0, -3, num_tokens + 1).log_softmax(0)
    return criterion


register(
    "ctc",
    CTCLoss,
    keys={
        "topology": {"choices": TOPOLOGIES},
        "delay_penalty": {"ge": 0},
        "prior_scale": {"ge": 0},
        "prior_momentum": {"ge": 0, "lt": 1},
        "from_logits": {},
    },
    examples={
        "CTC": {},
        **{f"CTC, {name}": {"topology": name} for name in TOPOLOGIES if name != "standard"},
        "CTC, delay penalty": {"delay_penalty": 0.05},
        "CTC, label priors": _example_with_priors,
        "CTC, from logits": {"from_logits": True},
    },
)
