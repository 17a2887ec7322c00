"""CPU memory that one call leaves for the next, since fresh pages cost several passes over them."""

import math
import weakref

import numpy as np
import torch
from torch import Tensor

_MOST_BYTES = 2**27
_ALIGNMENT = 64  # as torch's, on which the last bits of a product can depend
_spares: list[np.ndarray] = []


def borrow(shape: tuple[int, ...], dtype: torch.dtype, room: int) -> Tensor:
    """As `torch.empty`. Its memory becomes a spare when no tensor uses it any more.

    A new block has `room` elements, so that a larger tensor of a later call fits too.
    """
    size = math.prod(shape) * dtype.itemsize
    try:
        block = _spares.pop()
    except IndexError:
        block = np.empty(0, np.uint8)
    # Not by torch: a selective checkpoint needs the same operators whether or not there is a spare.
    if len(block) < size + _ALIGNMENT:
        block = np.empty(room * dtype.itemsize + _ALIGNMENT, np.uint8)
    loan = block[-block.ctypes.data % _ALIGNMENT :][:size]
    weakref.finalize(loan, _take_back, block)
    return torch.from_numpy(loan).view(dtype).view(shape)


def free_spares() -> None:
    _spares.clear()


def _take_back(block: np.ndarray) -> None:
    if len(block) + sum(map(len, _spares)) <= _MOST_BYTES:
        _spares.append(block)
