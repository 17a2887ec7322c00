"""From the arguments that k2's transducer functions share to the engine's lattices, and back."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asrloss._arguments import choice, describe, integer, scale
from asrloss._transfer import to_host
from asrloss.engine._devices import find_gpu
from asrloss.engine.transducers._grids import BLANK, TOKEN, TOPOLOGIES, Bounds, Grids, Model


def check_integers(name: str, tensor: Any, *shape: int | None) -> Tensor:
    """None stands for any size."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must be a tensor of int64 or int32, not {describe(tensor)}")
    pairs = zip(shape, tensor.shape, strict=False)
    if tensor.ndim != len(shape) or any(wanted not in (None, size) for wanted, size in pairs):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have the shape ({sizes}), not {tuple(tensor.shape)}")
    return tensor


def read_boundary(boundary: Tensor | None, count: int, tokens: int, frames: int) -> list[Bounds]:
    if boundary is None:
        return [(0, 0, tokens, frames)] * count
    rows = check_integers("boundary", boundary, count, 4).tolist()
    for n, (first_token, first_frame, last_token, end_frame) in enumerate(rows):
        if not (
            0 <= first_token <= last_token <= tokens and 0 <= first_frame <= end_frame <= frames
        ):
            raise ValueError(
                f"boundary: utterance {n} has {rows[n]}, but [s_begin, t_begin, s_end, t_end] must "
                f"have 0 <= s_begin <= s_end <= {tokens} and 0 <= t_begin <= t_end <= {frames}"
            )
    return list(map(tuple, rows))


def make_grids(
    like: Tensor,
    tokens: int | None,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None,
    rnnt_type: str,
    delay_penalty: float = 0.0,
    hat: bool = False,
) -> Grids:
    """For scores that are (B, T, ..., C). A symbol in the padding that is no class becomes one."""
    count, frames, classes = *like.shape[:2], like.shape[-1]
    gpu = find_gpu(like.device)
    symbols, boundary = to_host(check_integers("symbols", symbols, count, tokens), boundary)
    bounds = read_boundary(boundary, count, symbols.shape[1], frames)
    if (blank := integer("termination_symbol", termination_symbol)) >= classes:
        raise ValueError(f"termination_symbol is {blank}, but there are only {classes} classes")
    padded = np.full((count, symbols.shape[1] + 1), blank, np.int64)
    padded[:, :-1] = symbols.numpy(force=True)
    places, ends = np.arange(padded.shape[1]), np.array(bounds).reshape(count, 4)
    is_real = (ends[:, :1] <= places) & (places < ends[:, 2:3])
    is_bad = (padded < 0) | (padded >= classes) | ((padded == blank) & hat)
    for n, s in np.argwhere(is_bad & is_real):
        raise ValueError(
            f"symbols: utterance {n} has {padded[n, s]}, which is not a token among "
            f"{classes} classes"
        )
    padded[is_bad] = blank
    model = Model(
        blank,
        choice("rnnt_type", rnnt_type, TOPOLOGIES),
        normaliser="hat" if hat else "softmax",
        delay_penalty=scale("delay_penalty", delay_penalty),
        # k2 lets a symbol be the blank, whose probability two arcs of a node then have.
        is_normalised=blank not in padded[is_real],
    )
    return Grids(model, bounds, frames, padded, like.dtype, gpu)


def by_position(column: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous (B, S + 1, T) copy of a table's column."""
    return column.mT.to(dtype, memory_format=torch.contiguous_format, copy=True)


def as_steps(
    grids: Grids, table: Tensor, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """A table of weights as the `px` and `py` of its topology."""
    px, py = by_position(table[:, :, :-1, TOKEN], dtype), by_position(table[..., BLANK], dtype)
    if grids.model.topology == "constrained":
        px = px + py[:, 1:]
    elif grids.model.topology == "regular":
        ends = grids.ends()[0][:, None].expand(-1, px.shape[1], 1)
        px = torch.nn.functional.pad(px, (0, 1), value=-math.inf).scatter_(2, ends, -math.inf)
    return px.to(device), py.to(device)


def with_paths(upstream: Tensor, totals: Tensor) -> Tensor:
    """No path means no gradient, whatever comes from upstream."""
    return upstream.where(totals != -math.inf, 0)
