"""Which arcs an algorithm must keep track of when it merges paths."""

from __future__ import annotations

import numpy as np
import torch

from asrloss.fsa._fsa import Fsa
from asrloss.fsa.ragged._gather import host
from asrloss.fsa.ragged._tensor import RaggedTensor


def needs_gradient(value: torch.Tensor | RaggedTensor) -> bool:
    return value.requires_grad and torch.is_grad_enabled()


def find_marks(fsa: Fsa) -> np.ndarray:
    """For each arc, the first arc with the same attributes, or -1 if it has none to speak of."""
    count = fsa.num_arcs
    if any(map(needs_gradient, fsa._attributes.values())):
        return np.arange(count)
    marked, kinds = np.zeros(count, bool), np.zeros(count, np.int64)
    first = np.zeros(1, np.int64)
    for name in fsa._attributes if count else ():
        present, keys = _keys(fsa, name)
        marked |= present
        _, first, kinds = np.unique(kinds * (2 * count + 1) + keys, True, True)
    return np.where(marked, first[kinds], -1)


def _keys(fsa: Fsa, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Where an attribute says anything, and keys up to 2 * num_arcs that tell its values apart."""
    value, count = fsa._attributes[name].detach(), fsa.num_arcs
    if isinstance(value, RaggedTensor):
        splits = host(value.shape.row_splits(1))
        sizes = np.diff(splits)
        # Longer rows are rare enough to count as all different.
        keys = np.where(sizes == 0, 0, count + 1 + np.arange(count))
        if value.num_axes == 2:
            alone = value.values.cpu()[splits[:-1][sizes == 1]]
            keys[sizes == 1] = 1 + alone.unique(return_inverse=True)[1].numpy()
        return sizes > 0, keys
    rows = value.cpu().reshape(count, -1)
    filler = 0 if value.is_floating_point() else fsa.get_filler(name)
    if not value.is_floating_point():
        rows = rows.long().masked_fill((fsa._arcs[:, 2:] == -1) & (rows == -1), filler)
    distinct = rows.unique(return_inverse=True, dim=None if rows.shape[1] == 1 else 0)
    return (rows != filler).any(1).numpy(), distinct[1].flatten().numpy()
