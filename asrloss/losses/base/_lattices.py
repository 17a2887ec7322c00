"""Targets in the one form that the builders of cpp/criteria read."""

from __future__ import annotations

import numpy as np

from asrloss.engine._runtime import native
from asrloss.losses.base._targets import PreparedTargets


def as_lattices(targets: PreparedTargets) -> PreparedTargets:
    """Token sequences, whose ids have been checked, as lattices with one path each."""
    if targets._weights is not None:
        return targets
    splits = targets._splits + np.arange(len(targets._splits))
    states = np.arange(splits[-1]) - np.repeat(splits[:-1], np.diff(splits))
    labels = np.insert(targets._labels, targets._splits[1:], -1)
    arcs = np.stack([states, states + 1, labels], 1).astype(np.int32)
    return PreparedTargets._of(arcs, np.zeros(len(arcs)), splits, targets._lengths, targets._oov)


def native_lattices(targets: PreparedTargets) -> native.Lattices:
    targets = as_lattices(targets)
    arrays = targets._labels, np.asarray(targets._weights), targets._splits
    return native.Lattices(*map(np.ascontiguousarray, arrays))
