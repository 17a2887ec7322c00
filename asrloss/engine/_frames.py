"""Brings every accepted form of `scores` and `input_lengths` to the one that the engine reads."""

from __future__ import annotations

import warnings

import torch
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from asrloss._arguments import Integers, counts, describe
from asrloss.engine._segments import Segments

Scores = torch.Tensor | PackedSequence
Lengths = Integers | Segments | None

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Frames:
    """A checked batch of scores, and the frames of each utterance in it.

    Attributes:
        scores: float32 or float64 on the CPU; (N, T, C) if `batch_first`, else (T, N, C).
        rows: (sequence, start, length) for each utterance.
        batched: False if the caller gave (T, C), and no `Segments`.
    """

    def __init__(self, scores: Scores, input_lengths: Lengths, batch_first: bool) -> None:
        limits = None
        if isinstance(scores, PackedSequence):
            if scores.data.ndim != 2:
                raise ValueError(f"packed scores must be (frames, C), not {describe(scores.data)}")
            scores, packed_lengths = pad_packed_sequence(scores, batch_first=batch_first)
            limits = packed_lengths.tolist()
        _check_scores(scores)
        self.batched = scores.ndim == 3
        self.batch_first = batch_first
        self.device = scores.device
        if not self.batched:
            scores = scores.unsqueeze(0 if batch_first else 1)
        if not scores.is_cpu:
            warnings.warn(
                f"asrloss has no {scores.device.type} kernels, so it copies the scores to the CPU",
                stacklevel=1,  # one place, so that it is shown once
            )
            scores = scores.cpu()
        self.scores = scores.resolve_neg() if scores.element_size() >= 4 else scores.float()
        self.columns = scores.shape[2]

        if limits is None:
            sequences, frames = scores.shape[:2] if batch_first else scores.shape[1::-1]
            limits = [frames] * sequences
        self.clipped = 0
        if isinstance(input_lengths, Segments):
            self.rows, self.clipped = input_lengths._fit(limits)
            self.batched = True
        else:
            lengths = limits if input_lengths is None else self._check(input_lengths, limits)
            self.rows = [(n, 0, length) for n, length in enumerate(lengths)]

    def _check(self, input_lengths: Integers, limits: list[int]) -> list[int]:
        lengths = counts("input_lengths", input_lengths)
        if len(lengths) != len(limits):
            raise ValueError(f"input_lengths has {len(lengths)} values, but {self.describe()}")
        for n, (length, limit) in enumerate(zip(lengths, limits, strict=True)):
            if length > limit:
                raise ValueError(
                    f"input_lengths: utterance {n} has length {length}, "
                    f"but scores has only {limit} frames for it"
                )
        return lengths

    def describe(self) -> str:
        """How `scores` was read, for an error that a wrong `batch_first` can cause."""
        return (
            f"scores has {self.scores.shape[0 if self.batch_first else 1]} sequences "
            f"(its shape is {tuple(self.scores.shape)}, and batch_first={self.batch_first})"
        )

    @property
    def lengths(self) -> list[int]:
        return [length for _, _, length in self.rows]

    def deliver(self, values: torch.Tensor) -> torch.Tensor:
        """The engine's float64 `values` in the type and on the device that the caller expects."""
        # The type first: not every device has float64.
        return values.to(self.scores.dtype).to(self.device)


def _check_scores(scores: torch.Tensor) -> None:
    if not isinstance(scores, torch.Tensor):
        raise TypeError(f"scores must be a tensor or a PackedSequence, not {describe(scores)}")
    if scores.dtype not in _DTYPES:
        raise TypeError(f"scores must be float16, bfloat16, float32 or float64, not {scores.dtype}")
    if scores.layout != torch.strided or scores.is_nested or scores.is_meta:
        raise TypeError("scores must be a dense tensor with data, not sparse, nested or meta")
    if scores.ndim not in (2, 3):
        raise ValueError(
            f"scores must be (T, N, C), (N, T, C) or (T, C), not of shape {tuple(scores.shape)}"
        )
