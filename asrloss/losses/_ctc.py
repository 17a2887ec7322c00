"""Connectionist temporal classification."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from asrloss._arguments import Integers, choice, integer, scale
from asrloss.engine._eager import eager
from asrloss.engine._frames import Frames, Lengths, Scores
from asrloss.engine._log_sums import log_sums
from asrloss.engine._plain_ctc import plain_ctc
from asrloss.engine._score import Scored, Term, score, widen
from asrloss.lexicon._lexicon import Lexicon
from asrloss.losses import _ctc_op
from asrloss.losses._priors import update_prior
from asrloss.losses.base._criterion import Criterion
from asrloss.losses.base._frame_terms import beside, sum_frames
from asrloss.losses.base._registry import register
from asrloss.losses.base._targets import PreparedTargets, Targets
from asrloss.losses.base._topology import TOPOLOGIES, Topology, ctc_topology


class CTCLoss(Criterion):
    """Minus the log of the sum over a transcript's alignments; a drop-in for `torch.nn.CTCLoss`.

    With a lexicon, the sum also runs over pronunciations and optional silence.

    Args:
        blank: the blank's column. The "chain" topology has no blank.
        reduction: "none", "sum", "mean" (over the batch, of each loss per target token) or
            "frame" (the sum, per frame).
        zero_infinity: give an utterance with no path the loss 0 instead of +inf.
        topology: "standard"; "modified", where equal neighbours need no blank; "selfless" and
            "minimal", which are those two with exactly one frame for a token; or "chain", where a
            token has one column for its first frame and one for the rest.
        delay_penalty: a token that starts at frame t of T adds this times (T // 2 - t).
        prior_scale: each frame loses this times the `log_prior` of the column that it reads.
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
    """

    # The defaults of `_set_options`.
    delay_penalty = prior_scale = 0.0
    prior_momentum = 0.01
    from_logits = False
    process_group: Any = None

    log_prior: torch.Tensor
    _is_ctc = True  # so that the operator and the short cuts can compute it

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
        super().__init__(reduction, zero_infinity, batch_first, lexicon)
        self.blank = integer("blank", blank)
        self.topology = choice("topology", topology, TOPOLOGIES)
        self.num_tokens = None if num_tokens is None else integer("num_tokens", num_tokens, least=1)
        if self._knows_tokens():
            self.num_tokens = len(self._topology.tokens)
        options = delay_penalty, prior_scale, prior_momentum, from_logits
        # Checked only if given, since `ctc_loss` comes here on each call.
        if options != (0.0, 0.0, CTCLoss.prior_momentum, False):
            self._take_options(*options)
        if process_group is not None:
            self.process_group = process_group

    def _take_options(
        self, delay_penalty: float, prior_scale: float, prior_momentum: float, from_logits: bool
    ) -> None:
        self._set_options(
            delay_penalty=scale("delay_penalty", delay_penalty),
            prior_scale=scale("prior_scale", prior_scale),
            prior_momentum=scale("prior_momentum", prior_momentum),
            from_logits=bool(from_logits),
        )
        if prior_momentum >= 1:
            raise ValueError(f"prior_momentum must be below 1, not {prior_momentum}")
        if prior_scale:
            if (columns := self.num_outputs) is None:
                raise ValueError("prior_scale needs num_tokens or a lexicon, to size the prior")
            self.register_buffer("log_prior", torch.full((columns,), -math.log(columns)))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> CTCLoss:
        """`.to()` leaves the prior out of half precision, which would round its steps away."""
        before = self._buffers.get("log_prior")
        super()._apply(fn, recurse)
        if before is not None and self.log_prior.dtype in (torch.float16, torch.bfloat16):
            self.log_prior = before.to(self.log_prior.device)
        return self

    def _knows_tokens(self) -> bool:
        return self.num_tokens is not None or self.lexicon is not None

    @property
    def num_outputs(self) -> int | None:
        """The number of columns that the model must give; None if the scores decide it."""
        return super().num_outputs if self._knows_tokens() else None

    def forward(
        self,
        scores: Scores,
        targets: Targets,
        input_lengths: Lengths = None,
        target_lengths: Integers | None = None,
        *,
        return_stats: bool = False,
    ) -> Any:
        call: Any = scores, targets, input_lengths, target_lengths
        if self._is_ctc and not return_stats:
            if torch.compiler.is_compiling():
                if self.process_group is None and _ctc_op.takes(*call):
                    return self._through_operator(call)
            elif self.lexicon is None and self.topology == "standard" and not self._has_options():
                options = self.blank, self.reduction, self.num_tokens, self.batch_first
                if (loss := plain_ctc(call, *options)) is not None:
                    return loss
        return super().forward(*call, return_stats=return_stats)

    forward.__doc__ = Criterion.forward.__doc__

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass with other targets or other terms must take the general path."""
        super().__init_subclass__(**options)
        if {"_prepare", "_losses", "_terms", "_terms_for", "_make_topology"} & set(vars(cls)):
            cls._is_ctc = False

    def _through_operator(self, call: Any) -> torch.Tensor:
        prior = getattr(self, "log_prior", None) if self.prior_scale else None
        learns = self._is_running()
        loss, log_prior = _ctc_op.call(
            call,
            log_prior=prior,
            owner=id(self) if learns else 0,
            blank=self.blank,
            reduction=self.reduction,
            zero_infinity=bool(self.zero_infinity),
            topology=self.topology,
            num_tokens=self.num_tokens,
            token_ids=None if self.lexicon is None else list(self.lexicon._names),
            batch_first=bool(self.batch_first),
            delay_penalty=self.delay_penalty,
            prior_scale=self.prior_scale,
            prior_momentum=self.prior_momentum if learns else 0.0,
            from_logits=self.from_logits,
        )
        if learns:
            self.log_prior.copy_(log_prior)
        return loss

    def _has_options(self) -> bool:
        return bool(self.delay_penalty or self.prior_scale or self.from_logits)

    def _factors(self, targets: PreparedTargets) -> tuple[float, ...] | None:
        return (-1.0,) if self._is_ctc and not self._has_options() else None

    def _losses(self, frames: Frames, targets: PreparedTargets) -> tuple[torch.Tensor, Scored]:
        if not self._has_options():
            return super()._losses(frames, targets)
        term, threads = self._hypothesis_graphs(frames, targets), torch.get_num_threads()
        if self.prior_scale:
            term = Term(term.graphs.with_column_parameters(threads), self._column_weights())
        if not self.from_logits:
            scored = score(frames, [term])
        else:
            logits, peaks, rests = log_sums(frames.scores.to(frames.dtype))
            scored = score(frames.with_scores(logits), [term], levels=peaks)
            scored = beside(scored, sum_frames(frames, rests))
        return self._combine(scored, targets), scored

    def _is_never_negative(self, targets: PreparedTargets) -> bool:
        # "modified" counts a frame sequence once for each way to divide its runs.
        return self.topology != "modified" and not (self.delay_penalty or self.prior_scale)

    def _hypothesis_graphs(self, frames: Frames, targets: PreparedTargets) -> Term:
        term, threads = super()._hypothesis_graphs(frames, targets), torch.get_num_threads()
        if not self.delay_penalty:
            return term
        return Term(term.graphs.with_delay_penalty(self.delay_penalty, frames.lengths, threads))

    def _column_weights(self) -> torch.Tensor:
        if not hasattr(self, "log_prior"):
            raise ValueError("prior_scale must be given when the CTCLoss is made")
        if self.log_prior.shape != (self.num_outputs,):
            raise ValueError(
                f"log_prior must have num_outputs={self.num_outputs} values, "
                f"not the shape {tuple(self.log_prior.shape)}"
            )
        return -self.prior_scale * widen(self._as_seen(self.log_prior))

    def _moves_state(self) -> bool:
        learns = self.training and self.prior_scale > 0 and self.prior_momentum > 0
        return learns and "log_prior" in self._buffers

    def _advance(self, frames: Frames) -> None:
        update_prior(self.log_prior, frames, self.prior_momentum, self.process_group)

    def _read(self, frames: Frames) -> Frames:
        if not (self.from_logits or self.prior_scale):
            return frames
        scores = frames.scores.to(frames.dtype)
        if self.from_logits:
            _, peaks, rests = log_sums(scores)
            scores = scores - peaks - rests.masked_fill(rests.isneginf(), 0).to(frames.dtype)
        if self.prior_scale:
            scores = scores + self._column_weights().to(scores)
        return frames.with_scores(scores)

    def _best_tokens(self, frames: Frames) -> list[list[int]]:
        return super()._best_tokens(self._read(frames))

    def _make_topology(self) -> Topology:
        return ctc_topology(self.topology, self.blank, self.num_tokens, self.lexicon)

    def _search_space(self, topology: Topology) -> Term:
        # The best path of "modified" is the same, since it wins ties by staying on a token, and its
        # graph is smaller.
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
    call: Any = log_probs, targets, input_lengths, target_lengths
    if not torch.compiler.is_compiling():
        if (loss := plain_ctc(call, blank, reduction)) is not None:
            return loss
    elif _ctc_op.takes(*call):
        zeroes = bool(zero_infinity)
        return _ctc_op.call(call, blank=blank, reduction=reduction, zero_infinity=zeroes)[0]
    return _eager_ctc_loss(call, blank, reduction, zero_infinity)


@eager
def _eager_ctc_loss(call: Any, blank: int, reduction: str, zero_infinity: bool) -> torch.Tensor:
    return CTCLoss(blank, reduction, zero_infinity).forward(*call)


def _from_operator(
    log_prior: torch.Tensor | None,
    num_tokens: int | None = None,
    token_ids: list[int] | None = None,
    prior_scale: float = 0.0,
    prior_momentum: float = 0.0,
    **options: Any,
) -> CTCLoss:
    criterion = CTCLoss(num_tokens=num_tokens if token_ids is None else None, **options)
    if log_prior is not None:
        criterion.log_prior = log_prior
    criterion.prior_scale, criterion.prior_momentum = prior_scale, prior_momentum
    if token_ids is not None:  # all that tensor targets need of a lexicon
        blank = None if criterion.topology == "chain" else criterion.blank
        tokens = tuple(sorted(set(token_ids) - {blank}))
        criterion.num_tokens = len(tokens)
        criterion._derived["topology"] = Topology(criterion.topology, tokens, blank)
    return criterion.eval()


_ctc_op.implement(_from_operator)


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
