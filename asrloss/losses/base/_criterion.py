"""What every criterion shares: the call, the reductions and the statistics."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from asrloss._arguments import Integers, choice, describe
from asrloss._module import StoredModule
from asrloss.engine._autograd import Sum
from asrloss.engine._eager import eager, refuse_transforms
from asrloss.engine._frames import Frames, Lengths, Scores
from asrloss.engine._score import Scored, Summed, Term, best_tokens, score, score_sum
from asrloss.engine._search import Path, SearchGraph
from asrloss.engine._segments import Segments
from asrloss.engine._workspace import is_dry_run
from asrloss.lexicon._lexicon import Lexicon
from asrloss.losses.base._alignment import align, occupancies
from asrloss.losses.base._running import draw, is_new_step, use
from asrloss.losses.base._spans import Timer
from asrloss.losses.base._stats import Stats
from asrloss.losses.base._targets import PreparedTargets, Targets, as_batch, prepare
from asrloss.losses.base._topology import Topology, check_tokens

_REDUCTIONS = ("none", "sum", "mean", "frame")
_SHAPE_THE_GRAPHS = frozenset(
    ("blank", "topology", "lexicon", "lm", "num_tokens", "num_replabels", "garbage", "biphones")
)


class BaseCriterion(StoredModule, abc.ABC):
    """A subclass gives the graphs of a batch. The loss is a sum of their log totals."""

    def __init__(
        self, reduction: str, zero_infinity: bool, batch_first: bool, lexicon: Lexicon | None
    ) -> None:
        super().__init__()
        refuse_transforms()
        if not isinstance(lexicon, Lexicon | None):
            raise TypeError(f"lexicon must be an asrloss.Lexicon, not {describe(lexicon)}")
        self.reduction = choice("reduction", reduction, _REDUCTIONS)
        self.zero_infinity = zero_infinity
        self.batch_first = batch_first
        self.lexicon = lexicon

    @property
    @abc.abstractmethod
    def num_outputs(self) -> int | None:
        """The number of columns that the model must give."""

    @abc.abstractmethod
    def _terms_for(self, columns: int, targets: PreparedTargets) -> list[Term]:
        """The numerator, and then the denominator if there is one, for scores this wide."""

    @abc.abstractmethod
    def _best_tokens(self, frames: Frames) -> list[list[int]]:
        """What `decode` returns for a batch."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _SHAPE_THE_GRAPHS:
            self._derived.clear()

    def _frames(self, scores: Scores, input_lengths: Lengths) -> Frames:
        """A caller's scores, checked."""
        frames = Frames(scores, input_lengths, self.batch_first)
        self._require_columns(frames.columns, self.num_outputs)
        return frames

    def _require_columns(self, columns: int, needed: int | None) -> None:
        if needed not in (None, columns):
            raise ValueError(
                f"scores has {columns} columns in its last dimension, but this "
                f"{type(self).__name__} needs {needed}, its num_outputs"
            )

    def _combine(self, scored: Scored, targets: PreparedTargets) -> torch.Tensor:
        """The losses, from the log totals of the terms: a numerator, then any denominator."""
        if len(scored.totals) == 1:
            return -scored.totals[0]
        (numerator, denominator), weight = scored.totals, getattr(self, "den_scale", 1.0)
        if type(weight) is not float or weight != 1:  # a caller may have assigned a tensor
            losses = weight * denominator - numerator
            return losses if scored.offsets is None else losses + (weight - 1) * scored.offsets
        losses = denominator - numerator
        if self._is_never_negative(targets):  # The two totals are rounded apart.
            losses = losses - losses.detach().clamp_max(0)
        return losses

    def prepare(self, targets: Targets, target_lengths: Integers | None = None) -> PreparedTargets:
        """Do ahead of the call, in a `DataLoader` worker say, the work that needs no scores."""
        return self._prepare(targets, target_lengths)

    @contextmanager
    def _held_fixed(self) -> Iterator[None]:
        """For `gradcheck`: while "held" is in `_derived`, no call may differ from the last.

        That entry keeps, by name, what the first call detached on purpose.
        """
        self._derived["held"] = {}
        try:
            yield
        finally:
            del self._derived["held"]

    def _moves_state(self) -> bool:
        """Whether calls move a buffer, such as a prior, which they do only in training mode."""
        return False

    def _advance(self, frames: Frames) -> None:
        """Move that buffer, after a call has used it."""

    def _is_running(self) -> bool:
        return self._moves_state() and not ("held" in self._derived or is_dry_run())

    def _as_seen(self, state: torch.Tensor) -> torch.Tensor:
        """That buffer for this call, which in a checkpoint's repeat is an earlier one."""
        return use(state, id(self), draw()).state if self._is_running() else state

    def _prepare(self, targets: Targets, target_lengths: Integers | None) -> PreparedTargets:
        return prepare(targets, target_lengths, self.lexicon)

    def _losses(self, frames: Frames, targets: PreparedTargets) -> tuple[torch.Tensor, Scored]:
        """The float64 losses, which may be anything where there is no path, and their terms.

        Nothing here may wait for the device: no value of the scores or parameters is read.
        """
        scored = score(frames, self._terms_for(frames.columns, targets))
        return self._combine(scored, targets), scored

    def _is_never_negative(self, targets: PreparedTargets) -> bool:
        """Whether the denominator, if there is one, holds all the weight of the numerator."""
        return False

    def _factors(self, targets: PreparedTargets) -> tuple[float, ...] | None:
        """By term, if `_losses` is just the sum of the totals times these. That is faster."""
        return None

    def _hypothesis_graphs(self, frames: Frames, targets: PreparedTargets) -> Term:
        """For `MinimumRiskLoss`: the numerators, with every weight that `_read` does not add."""
        return self._terms_for(frames.columns, targets)[0]

    def _search_graph(self, columns: int) -> SearchGraph:
        """For `BeamDecoder`: one graph of every token sequence, with no language model in it."""
        raise TypeError(f"{type(self).__name__} has no graph of token sequences to search")

    def _own_search_graph(self, columns: int) -> SearchGraph:
        """The same where no other language model is given: with the criterion's, if it has one."""
        return self._search_graph(columns)

    def _transcript_graphs(
        self, frames: Frames, targets: PreparedTargets
    ) -> tuple[Frames, SearchGraph]:
        """For `align` and `posteriors`: the numerators, and the frames that they read.

        Those may have further columns after the model's own, differentiable in them.
        """
        return frames, SearchGraph(self._terms_for(frames.columns, targets)[0])

    def _tokens_of(self, path: Path) -> Path:
        """A path through a numerator, with token ids in place of the marks on its arcs."""
        return path

    def _read(self, frames: Frames) -> Frames:
        """The scores, in the same shape, as search, alignment and posteriors should see them."""
        return frames

    def _num_classes(self) -> int | None:
        """How many of the first columns the graphs read; None for all."""
        return None

    def _gap_columns(self, columns: int) -> tuple[int, ...]:
        """The columns that belong to no token, such as the blank."""
        return ()

    def _timer(self, scores: torch.Tensor) -> Timer:
        """What gives spans and confidences to paths through one utterance's (frames, C) scores."""
        return Timer(scores, self._gap_columns(scores.shape[1]))

    def _pieces(self) -> tuple[dict[int, str], str] | None:
        """Each token's text and the word separator, if any split of a text into tokens counts."""
        return None

    def _batch(
        self,
        scores: Scores,
        targets: Targets,
        input_lengths: Lengths,
        target_lengths: Integers | None,
    ) -> tuple[Frames, PreparedTargets]:
        frames = self._frames(scores, input_lengths)
        targets = self._prepare(targets if frames.batched else as_batch(targets), target_lengths)
        if len(targets) != len(frames.rows):
            raise ValueError(
                f"targets has {len(targets)} utterances, but "
                + (
                    frames.describe()
                    if input_lengths is None
                    else f"input_lengths has {len(frames.rows)}"
                )
            )
        return frames, targets

    @eager
    def forward(
        self,
        scores: Scores,
        targets: Targets,
        input_lengths: Lengths = None,
        target_lengths: Integers | None = None,
        *,
        return_stats: bool = False,
    ) -> Any:
        """The loss, or (loss, `Stats`) with `return_stats`.

        Args:
            scores: (T, N, C); (N, T, C) with `batch_first`; (T, C) for one utterance; or a
                `PackedSequence`. They need not be normalised.
            targets: a padded or concatenated tensor, a list of id lists, a list of strings, or
                the result of `prepare`.
            input_lengths: the frames of each utterance, or `Segments`; by default all.
            target_lengths: needed for a tensor of targets.
        """
        frames, targets = self._batch(scores, targets, input_lengths, target_lengths)
        reduction = choice("reduction", self.reduction, _REDUCTIONS)
        factors = self._factors(targets) if frames.device.type == "cpu" else None
        if factors is None:
            losses, scored = self._losses(frames, targets)
            if self._is_running() and is_new_step():
                self._advance(frames)
        else:
            shape = (len(targets),) if reduction == "none" and frames.batched else ()
            is_normalized = factors == (-1.0, 1.0) and self._is_never_negative(targets)
            how = Sum(
                factors, _divisors(reduction, frames, targets), frames.dtype, shape, is_normalized
            )
            found = score_sum(frames, self._terms_for(frames.columns, targets), how)
            if not isinstance(found, Summed):
                losses, scored = self._combine(found, targets), found
            elif return_stats:
                return found.loss, Stats._of_sum(frames, targets._oov, how, found.totals)
            else:
                return found.loss

        kept_frames: int | torch.Tensor = sum(frames.lengths)
        if not scored.all_well:
            if self.zero_infinity:  # masks can make a loss too large for the type of the scores
                scored = scored.without(losses.detach().to(frames.dtype).isposinf())
            no_path = scored.no_path
            losses = losses.masked_fill(no_path, 0.0 if self.zero_infinity else math.inf)
            if self.zero_infinity and (return_stats or reduction == "frame"):
                lengths = frames.upload(frames.lengths, torch.int64)
                kept_frames = lengths.masked_fill(no_path, 0).sum()
        loss = frames.deliver(_reduce(reduction, losses, frames, targets, kept_frames))
        if not return_stats:
            return loss
        return loss, Stats._of_call(frames, targets._oov, losses, scored, kept_frames)

    @eager
    @torch.no_grad()
    def decode(self, scores: Scores, input_lengths: Lengths = None) -> Any:
        """The token ids of each utterance's best path; for (T, C) scores, one list of ids.

        An utterance with no path gives no tokens. NaN or +inf in its scores is an error.
        """
        frames = self._frames(scores, input_lengths)
        decoded = self._best_tokens(frames)
        return decoded if frames.batched else decoded[0]

    @eager
    @torch.no_grad()
    def align(
        self,
        scores: Scores,
        targets: Targets,
        input_lengths: Lengths = None,
        target_lengths: Integers | None = None,
    ) -> Any:
        """Each transcript's best path, as an `Alignment`; for (T, C) scores, just the one.

        The arguments are those of the call. The path is exact, and chooses among pronunciations
        and silences. Words and their spans need targets that are strings.
        """
        frames, prepared = self._batch(scores, targets, input_lengths, target_lengths)
        alignments = align(self, frames, prepared, targets if frames.batched else as_batch(targets))
        return alignments if frames.batched else alignments[0]

    @eager
    @torch.no_grad()
    def posteriors(
        self,
        scores: Scores,
        targets: Targets,
        input_lengths: Lengths = None,
        target_lengths: Integers | None = None,
    ) -> torch.Tensor:
        """For each frame and column, the share of the transcript's paths that read it.

        The arguments are those of the call. The result is detached and is laid out as `scores`;
        with `Segments` it has a sequence for each segment, from that segment's first frame. It is
        zero in the padding and for an utterance with no path.
        """
        frames, prepared = self._batch(scores, targets, input_lengths, target_lengths)
        shares = occupancies(self, frames, prepared)
        if not isinstance(input_lengths, Segments):
            padding = frames.scores.shape[1 if self.batch_first else 0] - shares.shape[1]
            shares = torch.nn.functional.pad(shares, (0, 0, 0, padding))
        if not frames.batched:
            return shares[0]
        return shares if self.batch_first else shares.transpose(0, 1)

    def extra_repr(self) -> str:
        shown = [name for name in vars(self) if not name.startswith("_") and name != "training"]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)


def _divisors(reduction: str, frames: Frames, targets: PreparedTargets) -> list[int]:
    """For each utterance's loss, if all are kept."""
    if reduction == "mean":
        return [max(1, length) * len(targets) for length in targets._lengths]
    return [max(1, sum(frames.lengths)) if reduction == "frame" else 1] * len(targets)


def _reduce(
    reduction: str,
    losses: torch.Tensor,
    frames: Frames,
    targets: PreparedTargets,
    kept_frames: int | torch.Tensor,
) -> torch.Tensor:
    if reduction == "none":
        return losses if frames.batched else losses[0]
    if reduction == "mean":
        return (losses / frames.upload(_divisors(reduction, frames, targets), torch.float64)).sum()
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / (kept_frames + (kept_frames == 0))


class Criterion(BaseCriterion):
    """A subclass gives its topology, from which the engine builds the graphs."""

    @abc.abstractmethod
    def _make_topology(self) -> Topology:
        """The topology that the attributes describe; a ValueError if they contradict each other."""

    def _terms(self, topology: Topology, targets: PreparedTargets) -> list[Term]:
        """The numerator, and then the denominator if there is one."""
        return [Term(topology.numerators(targets))]

    def _search_space(self, topology: Topology) -> Term:
        """All that `decode` may return."""
        return Term(topology.denominator())

    def _search_graph(self, columns: int) -> SearchGraph:
        topology = self._topology_for(columns)
        if topology.name == "standard":  # V arcs in place of V * V
            return SearchGraph(
                Term(topology._replace(name="modified").denominator()), None, "apart"
            )
        return SearchGraph(Term(topology.denominator()))

    def _gap_columns(self, columns: int) -> tuple[int, ...]:
        topology = self._topology_for(columns)
        if topology.garbage:
            return (topology.num_outputs - 1,)
        return () if topology.blank is None else (topology.blank,)

    def _to_tokens(self, topology: Topology, labels: list[int]) -> list[int]:
        return labels

    @property
    def _topology(self) -> Topology:
        if "topology" not in self._derived:
            self._derived["topology"] = self._make_topology()
        return self._derived["topology"]

    def _topology_for(self, columns: int) -> Topology:
        return self._topology

    @property
    def num_outputs(self) -> int | None:
        """The number of columns that the model must give."""
        return self._topology.num_outputs

    def prepare(self, targets: Targets, target_lengths: Integers | None = None) -> PreparedTargets:
        """Do ahead of the call, in a `DataLoader` worker say, the work that needs no scores."""
        prepared = self._prepare(targets, target_lengths)
        if prepared._weights is None and self.num_outputs is not None:
            check_tokens(prepared, self._topology)  # to report a bad id where it arises
        return prepared

    def _terms_for(self, columns: int, targets: PreparedTargets) -> list[Term]:
        return self._terms(self._topology_for(columns), targets)

    def _best_tokens(self, frames: Frames) -> list[list[int]]:
        topology = self._topology_for(frames.columns)
        paths = best_tokens(frames, self._search_space(topology))
        return [self._to_tokens(topology, labels) for labels in paths]
