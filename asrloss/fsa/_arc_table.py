"""Arcs as k2 stores them: rows of source, destination, label and the bits of a float32 score."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from asrloss._arguments import describe
from asrloss.fsa._storage import Storage
from asrloss.fsa._validate import check_total_states, state_limit
from asrloss.fsa.ragged._gather import rows_of, splits_of
from asrloss.fsa.ragged._shape import RaggedShape


class Arcs:
    """What `fsa.arcs` is: a read-only view with the axes [graph][state][arc] or [state][arc]."""

    def __init__(self, fsa: Storage) -> None:
        self._fsa = fsa

    def values(self) -> torch.Tensor:
        """A new int32 (num_arcs, 4) tensor of all the arcs."""
        bits = self._fsa.scores.detach().float().contiguous().view(torch.int32)
        return torch.cat([self._fsa._arcs.to(bits.device), bits[:, None]], dim=1)

    def shape(self) -> RaggedShape:
        fsa = self._fsa
        first_state = splits_of(fsa._num_states.numpy())
        source = fsa._arcs.numpy()[:, 0] + first_state[rows_of(fsa._arc_splits.numpy())]
        first_arc = splits_of(np.bincount(source, minlength=first_state[-1]))
        splits = [first_state, first_arc] if fsa._is_vector else [first_arc]
        return RaggedShape._make(splits, fsa.device)

    def num_axes(self) -> int:
        return len(self._fsa.shape)

    def dim0(self) -> int:
        return self._fsa.shape[0]

    def num_elements(self) -> int:
        return self._fsa.num_arcs

    def tot_size(self, axis: int) -> int:
        return self.shape().tot_size(axis)

    def row_splits(self, axis: int) -> torch.Tensor:
        return self.shape().row_splits(axis)

    def row_ids(self, axis: int) -> torch.Tensor:
        return self.shape().row_ids(axis)


def pack(fsa: Storage) -> torch.Tensor:
    """One graph's rows; for a vector of n, flat: n, 0, its state splits, its arc splits, rows."""
    table = Arcs(fsa).values()
    if not fsa._is_vector:
        return table
    sizes = fsa._num_states.numpy()
    header = np.r_[len(sizes), 0, splits_of(sizes), fsa._arc_splits.numpy()].astype(np.int32)
    return torch.cat([torch.from_numpy(header).to(table.device), table.flatten()])


def unpack(packed: Any) -> tuple[Any, Any, Any, torch.Tensor, bool]:
    """The arguments of `Storage._assemble`, from what `pack` makes or from another's `arcs`."""
    if isinstance(packed, Arcs):
        fsa = packed._fsa
        scores = fsa.scores.detach().clone()
        return fsa._arcs, fsa._arc_splits, fsa._num_states, scores, fsa._is_vector
    if not isinstance(packed, torch.Tensor) or packed.dtype != torch.int32:
        raise TypeError(
            f"arcs must be an int32 tensor, not {describe(packed)}; for text use Fsa.from_str"
        )
    table = packed.cpu().numpy()
    if table.ndim == 1:
        table, arc_splits, num_states = _unpack_vector(table)
    elif table.shape[1:] == (4,):
        arc_splits, num_states = np.array([0, len(table)]), np.array([_count_states(table)])
    else:
        raise ValueError(f"arcs must have shape (num_arcs, 4), not {table.shape}")
    num_arcs = np.diff(arc_splits)
    for states, arcs in zip(num_states.tolist(), num_arcs.tolist(), strict=True):
        if states - 1 > state_limit(arcs):
            raise ValueError(f"state {states - 1} is too large for {arcs} arcs")
    check_total_states(num_states, len(table))
    with torch.inference_mode(False):
        scores = torch.from_numpy(table[:, 3].copy().view(np.float32)).to(packed.device)
    return table[:, :3], arc_splits, num_states, scores, packed.ndim == 1


def _count_states(table: np.ndarray) -> int:
    if len(table) == 0:
        return 0
    ends = table[table[:, 2] == -1, 1]
    return int(ends[0]) + 1 if len(ends) else int(table[:, :2].max()) + 2


def _unpack_vector(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    start = 2 * int(flat[0]) + 4 if len(flat) else 0
    if 4 <= start <= len(flat):
        splits = flat[2:start].astype(np.int64).reshape(2, -1)
        ordered = not splits[:, 0].any() and (np.diff(splits) >= 0).all()
        if ordered and 4 * splits[1, -1] == len(flat) - start:
            return flat[start:].reshape(-1, 4), splits[1], np.diff(splits[0])
    raise ValueError(
        f"arcs has shape {flat.shape}, but is not a vector of graphs as `as_dict` stores it; "
        "one graph has shape (num_arcs, 4)"
    )
