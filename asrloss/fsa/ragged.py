"""Ragged tensors: nested lists of unequal length, with the names of `k2.ragged`."""

from __future__ import annotations

from typing import Any

import torch

from asrloss._arguments import describe
from asrloss.fsa._gather import checked_index, take
from asrloss.fsa._ragged_shape import Device, RaggedShape, create_ragged_shape2
from asrloss.fsa._ragged_tensor import RaggedTensor

__all__ = [
    "RaggedFloat",
    "RaggedShape",
    "RaggedTensor",
    "cat",
    "create_ragged_shape2",
    "create_ragged_tensor",
    "index",
    "index_and_sum",
    "normalize_scores",
    "regular_ragged_shape",
]

RaggedFloat = RaggedTensor
cat = RaggedTensor.cat
regular_ragged_shape = RaggedShape.regular_ragged_shape


def create_ragged_tensor(
    data: Any, dtype: torch.dtype | None = None, device: Device | None = None
) -> RaggedTensor:
    """The same as `RaggedTensor(data, dtype, device)`."""
    return RaggedTensor(data, dtype, device)


def index(
    src: torch.Tensor, indexes: RaggedTensor, default_value: float | None = None
) -> RaggedTensor:
    """`indexes` with each element i replaced by `src[i]`, and -1 by `default_value` or 0."""
    if not isinstance(src, torch.Tensor) or src.ndim != 1:
        raise TypeError(f"src must be a 1-D tensor, not {describe(src)}")
    if not isinstance(indexes, RaggedTensor):
        raise TypeError(f"indexes must be a RaggedTensor, not {describe(indexes)}")
    positions = checked_index("indexes", indexes.values, len(src))
    return RaggedTensor(indexes.shape, take(src, positions, default_value or 0))


def index_and_sum(src: torch.Tensor, indexes: RaggedTensor) -> torch.Tensor:
    """For each innermost list of `indexes`, the sum of the elements of `src` that it names."""
    return index(src, indexes).sum()


def normalize_scores(src: RaggedTensor, use_log: bool = True) -> RaggedTensor:
    """The same as `src.normalize(use_log)`."""
    if not isinstance(src, RaggedTensor):
        raise TypeError(f"src must be a RaggedTensor, not {describe(src)}")
    return src.normalize(use_log)
