"""Ragged tensors: nested lists of unequal length, with the names of `k2.ragged`.

The work is done by `RaggedTensor` and `RaggedShape`. What is defined here are k2's other names for
them and for their methods.
"""

from typing import Any

import torch

from asrloss._arguments import describe
from asrloss.fsa.ragged._gather import checked_index, take
from asrloss.fsa.ragged._shape import Device, RaggedShape, create_ragged_shape2
from asrloss.fsa.ragged._tensor import RaggedTensor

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

cat = RaggedTensor.cat
regular_ragged_shape = RaggedShape.regular_ragged_shape


class RaggedFloat(RaggedTensor):
    """k2's older name: from a shape and the tensor to keep as `values`, or from lists or text.

    Whole numbers in lists or text become float32.

    >>> fsa.ragged.RaggedFloat("[ [1 2] [3] ]")
    RaggedTensor([[1.0, 2.0], [3.0]], dtype=torch.float32)
    """

    def __init__(self, ragged: Any, values: torch.Tensor | None = None) -> None:
        is_written = values is None and isinstance(ragged, str | list | tuple)
        super().__init__(ragged, torch.float32 if is_written else values)


def create_ragged_tensor(
    data: Any, dtype: torch.dtype | None = None, device: Device | None = None
) -> RaggedTensor:
    """The same as `RaggedTensor(data, dtype, device)`.

    >>> fsa.ragged.create_ragged_tensor([[1, 2], [3]])
    RaggedTensor([[1, 2], [3]], dtype=torch.int32)
    """
    return RaggedTensor(data, dtype, device)


def index(
    src: torch.Tensor, indexes: RaggedTensor, default_value: float | None = None
) -> RaggedTensor:
    """`indexes` with each element i replaced by `src[i]`, and -1 by `default_value` or 0.

    >>> fsa.ragged.index(torch.tensor([10, 20]), fsa.RaggedTensor([[1, 0], [-1]])).tolist()
    [[20, 10], [0]]
    """
    if not isinstance(src, torch.Tensor) or src.ndim != 1:
        raise TypeError(f"src must be a 1-D tensor, not {describe(src)}")
    if not isinstance(indexes, RaggedTensor):
        raise TypeError(f"indexes must be a RaggedTensor, not {describe(indexes)}")
    positions = checked_index("indexes", indexes.values, len(src))
    return RaggedTensor(indexes.shape, take(src, positions, default_value or 0))


def index_and_sum(src: torch.Tensor, indexes: RaggedTensor) -> torch.Tensor:
    """For each innermost list of `indexes`, the sum of the elements of `src` that it names.

    >>> fsa.ragged.index_and_sum(torch.tensor([0.5, 2.0]), fsa.RaggedTensor([[1, 0], []]))
    tensor([2.5000, 0.0000])
    """
    return index(src, indexes).sum()


def normalize_scores(src: RaggedTensor, use_log: bool = True) -> RaggedTensor:
    """The same as `src.normalize(use_log)`.

    >>> fsa.ragged.normalize_scores(fsa.RaggedTensor([[1.0, 3.0], [5.0]]), use_log=False).tolist()
    [[0.25, 0.75], [1.0]]
    """
    if not isinstance(src, RaggedTensor):
        raise TypeError(f"src must be a RaggedTensor, not {describe(src)}")
    return src.normalize(use_log)
