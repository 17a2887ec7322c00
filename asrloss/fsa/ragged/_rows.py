"""Arithmetic within each innermost row of a ragged tensor, given as its splits and values."""

from __future__ import annotations

import math

import numpy as np
import torch

from asrloss.fsa.ragged._gather import add_up, rows_of, splits_of, take


def total(splits: np.ndarray, values: torch.Tensor) -> torch.Tensor:
    return add_up(values, rows_of(splits), len(splits) - 1)


def extreme(
    splits: np.ndarray, values: torch.Tensor, initial: float | None, largest: bool
) -> tuple[np.ndarray, float]:
    """Each row's last extreme element, or -1 if `initial` beats them all; and `initial`."""
    if initial is None and values.is_floating_point():
        initial = -math.inf if largest else math.inf
    elif initial is None:
        limits = torch.iinfo(values.dtype)
        initial = limits.min if largest else limits.max
    rows, plain = torch.from_numpy(rows_of(splits)), values.detach().cpu()
    best = plain.new_full((len(splits) - 1,), initial)
    best.scatter_reduce_(0, rows, plain, "amax" if largest else "amin")
    winners = ((plain == best[rows]) | plain.isnan()).nonzero()[:, 0]
    positions = rows.new_full(best.shape, -1).scatter_reduce_(0, rows[winners], winners, "amax")
    return positions.numpy(), initial


def _log_total(splits: np.ndarray, values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each row's peak, the log of its sum relative to that, and whether it has no mass."""
    peak = take(values.detach(), *extreme(splits, values, None, True))
    void = peak == -math.inf
    peak = peak.masked_fill(peak.isinf(), 0)
    mass = total(splits, (values - take(peak, rows_of(splits))).exp())
    # The logarithm of 0 would put NaN in the gradient.
    return peak, mass.masked_fill(void, 1).log(), void


def logsumexp(splits: np.ndarray, values: torch.Tensor, initial: float) -> torch.Tensor:
    peak, rest, void = _log_total(splits, values)
    result = (peak + rest).masked_fill(void, -math.inf)
    return result if initial == -math.inf else result.logaddexp(result.new_tensor(initial))


def normalize(splits: np.ndarray, values: torch.Tensor, use_log: bool) -> torch.Tensor:
    """Rows that sum to one. A row with no mass stays as it is, and has no gradient."""
    rows = rows_of(splits)
    if use_log:
        peak, rest, void = _log_total(splits, values)
        result = values - take(peak, rows) - take(rest, rows)
    else:
        mass = total(splits, values)
        void = mass == 0
        result = values / take(mass.masked_fill(void, 1), rows)
    return torch.where(take(void, rows), values.detach(), result)


def sorted_order(splits: np.ndarray, values: torch.Tensor, descending: bool) -> np.ndarray:
    """The stable order that sorts each row."""
    order = values.detach().cpu().argsort(descending=descending, stable=True).numpy()
    return order[np.argsort(rows_of(splits)[order], kind="stable")]


def padded_positions(splits: np.ndarray, replicate: bool) -> np.ndarray:
    """(rows, longest): the position of each element, then of the row's last one or -1."""
    sizes = np.diff(splits)[:, None]
    columns = np.arange(sizes.max(initial=0))
    padding = np.where(sizes > 0, splits[1:, None] - 1, -1) if replicate else -1
    return np.where(columns < sizes, splits[:-1, None] + columns, padding)


def distinct(
    groups: np.ndarray, splits: np.ndarray, values: torch.Tensor
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Within each group of rows, the first of each kind: their splits, rows and repeats."""
    items, bounds, group_of = values.tolist(), splits.tolist(), rows_of(groups)
    seen: dict[tuple[int, ...], int] = {}
    firsts = [
        seen.setdefault((group, *items[bounds[row] : bounds[row + 1]]), row)
        for row, group in enumerate(group_of.tolist())
    ]
    kept, repeats = np.unique(np.array(firsts, np.int64), return_counts=True)
    return splits_of(np.bincount(group_of[kept], minlength=len(groups) - 1)), kept, repeats
