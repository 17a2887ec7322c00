"""A conditional random field over segments, with learned durations."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from asrloss._arguments import Integers, describe, integer
from asrloss.engine._eager import eager
from asrloss.engine._frames import Frames, Lengths, Scores
from asrloss.engine._runtime import native
from asrloss.engine._score import Term, best_tokens, widen
from asrloss.engine._search import SearchGraph
from asrloss.lexicon._lexicon import Lexicon
from asrloss.losses.base._criterion import BaseCriterion
from asrloss.losses.base._lattices import native_lattices
from asrloss.losses.base._registry import register
from asrloss.losses.base._targets import PreparedTargets, Targets
from asrloss.losses.base._topology import Topology, check_tokens, lexicon_tokens

_MOST_PARAMETERS = 2**26


class DurationCRFLoss(BaseCriterion):
    """log Z(all segmentations) - log Z(those of the target), with no blank.

    A segment scores its frames in its label's column, its duration, and the move to its label.

    Args:
        num_labels: L, for ids 0 to L - 1. A lexicon gives its own ids instead, and the k-th of
            them reads column k.
        max_duration: D, the longest duration with a score of its own.
        frame_labels: targets have a label for each frame, each run of them is a segment, and so
            no label follows itself; a tensor of them needs no `target_lengths`. By default they
            have one for each segment, and their segmentation is summed out.
        reduction, zero_infinity, batch_first, lexicon: as for `CTCLoss`.

    Attributes:
        transitions: (L + 1, L). Row 0 scores the first label, and `[1 + i, j]` a move from j to i.
        durations: (L, D). `[i, d - 1]` scores a segment of label i that lasts d frames.
        extension: (L,). A longer segment scores as one of D frames, plus this for each frame more.
    """

    def __init__(
        self,
        num_labels: int | None,
        max_duration: int,
        *,
        frame_labels: bool = False,
        reduction: str = "mean",
        zero_infinity: bool = False,
        batch_first: bool = False,
        lexicon: Lexicon | None = None,
    ) -> None:
        super().__init__(reduction, zero_infinity, batch_first, lexicon)
        if lexicon is None or num_labels is not None:
            num_labels = integer("num_labels", num_labels, least=1)
        self.num_labels: int = num_labels or len(self._tokens)
        self._check_size()
        self.max_duration = integer("max_duration", max_duration, least=1)
        if self.num_labels * (self.num_labels + self.max_duration) > _MOST_PARAMETERS:
            raise ValueError(
                f"{self.num_labels} labels with max_duration={max_duration} need over 2^26 scores"
            )
        self.frame_labels = bool(frame_labels)
        for name, shape in self._shapes().items():
            self.register_parameter(name, torch.nn.Parameter(torch.zeros(shape)))

    @property
    def num_outputs(self) -> int:
        """The number of columns that the model must give."""
        return self.num_labels

    @eager
    @torch.no_grad()
    def decode(
        self, scores: Scores, input_lengths: Lengths = None, *, durations: bool = False
    ) -> Any:
        """Each utterance's best segmentation, in the form of the targets.

        With `durations`, it is a list of (label, frames) for its segments instead.
        """
        if not durations:
            return super().decode(scores, input_lengths)
        frames = self._frames(scores, input_lengths)
        found = self._best_segments(frames)
        return found if frames.batched else found[0]

    @property
    def _tokens(self) -> tuple[int, ...]:
        if self.lexicon is None:
            return tuple(range(self.num_labels))
        return lexicon_tokens(self.lexicon, None)

    def _check_size(self) -> None:
        if self.num_labels != (size := len(self._tokens)):
            raise ValueError(f"num_labels is {self.num_labels}, but the lexicon has {size}")

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        size = self.num_labels
        return {
            "transitions": (size + 1, size),
            "durations": (size, self.max_duration),
            "extension": (size,),
        }

    def _arc_scores(self) -> torch.Tensor:
        self._check_size()
        parts = []
        for name, shape in self._shapes().items():
            parameter = getattr(self, name)
            if parameter.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, not {describe(parameter)}")
            parts.append(widen(parameter).flatten())
        return torch.cat(parts)

    def _any_sequence(self, continues: int = -1) -> Term:
        key = str((self.num_labels, self.max_duration, self.frame_labels, continues))
        scores = self._arc_scores()
        if key not in self._derived:
            model = native.Durations(self._tokens, self.max_duration)
            self._derived[key] = model.any_sequence(not self.frame_labels, continues)
        return Term(self._derived[key], scores)

    def _prepare(self, targets: Targets, target_lengths: Integers | None) -> PreparedTargets:
        prepared = super()._prepare(targets, target_lengths)
        if self.frame_labels and prepared._weights is not None:
            raise TypeError("with frame_labels, targets must be ids, one for each frame, not text")
        check_tokens(prepared, Topology("asg", self._tokens))
        return prepared

    def _terms_for(self, columns: int, targets: PreparedTargets) -> list[Term]:
        denominator = self._any_sequence()
        numerators = native.Durations(self._tokens, self.max_duration).numerators(
            native_lattices(targets), self.frame_labels, torch.get_num_threads()
        )
        return [Term(numerators, denominator.parameters), denominator]

    def _is_never_negative(self, targets: PreparedTargets) -> bool:
        return True

    def _batch(
        self,
        scores: Scores,
        targets: Targets,
        input_lengths: Lengths,
        target_lengths: Integers | None,
    ) -> tuple[Frames, PreparedTargets]:
        if self.frame_labels and target_lengths is None and hasattr(targets, "ndim"):
            given = Frames(scores, input_lengths, self.batch_first)
            target_lengths, width = given.lengths, given.scores.shape[1 if self.batch_first else 0]
            shape: Any = getattr(targets, "shape", ())
            if len(shape) == 1 + given.batched and shape[-1] > width and not given.clipped:
                raise ValueError(
                    f"targets has rows of {shape[-1]} labels, but scores has {width} frames; "
                    "subsample the labels as the model does, or pass target_lengths"
                )
        frames, targets = super()._batch(scores, targets, input_lengths, target_lengths)
        for n, (labels, length) in enumerate(zip(targets._lengths, frames.lengths, strict=True)):
            if self.frame_labels and labels != length:
                raise ValueError(f"targets: utterance {n} has {labels} labels for {length} frames")
        return frames, targets

    def _example_targets(self) -> list[list[int]] | None:
        """For `gradcheck`: frame labels for the 9 and 8 frames that it tries first."""
        first, last = self._tokens[0], self._tokens[-1]
        return [[first] * 6 + [last] * 2 + [first], [last] * 8] if self.frame_labels else None

    def _best_segments(self, frames: Frames) -> list[list[tuple[int, int]]]:
        continues = self._tokens[-1] + 1
        found = []
        for tokens in best_tokens(frames, self._any_sequence(continues)):
            starts = [t for t, token in enumerate(tokens) if token != continues]
            ends = [*starts[1:], len(tokens)]
            found.append([(tokens[a], b - a) for a, b in zip(starts, ends, strict=False)])
        return found

    def _best_tokens(self, frames: Frames) -> list[list[int]]:
        return [
            [label for label, length in segments for _ in range(length if self.frame_labels else 1)]
            for segments in self._best_segments(frames)
        ]

    def _search_graph(self, columns: int) -> SearchGraph:
        return SearchGraph(self._any_sequence())


register(
    "duration-crf",
    partial(DurationCRFLoss, None),
    keys={"max_duration": {"default": 8, "gt": 0}},
    examples={"Duration CRF": partial(DurationCRFLoss, 6, 3, lexicon=None)},
)
