"""Totals, best paths, sampled paths and pruning, for acyclic graphs."""

from __future__ import annotations

import math

import numpy as np
import torch

from asrloss._arguments import integer, real
from asrloss.fsa import _totals
from asrloss.fsa._checks import checked
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.algorithms._arc_maps import derive
from asrloss.fsa.ragged import RaggedTensor, create_ragged_shape2


def get_tot_scores(
    fsas: Fsa,
    log_semiring: bool,
    use_float_scores: bool | None = None,
    *,
    use_double_scores: bool | None = None,
) -> torch.Tensor:
    """`Fsa.get_tot_scores` in k2's older form, where either argument gives the precision."""
    checked("fsas", fsas)
    if use_float_scores is not None:
        double = not _totals.flag("use_float_scores", use_float_scores)
        if use_double_scores not in (None, double):
            raise ValueError(f"{use_float_scores=} contradicts {use_double_scores=}")
        use_double_scores = double
    if use_double_scores is None:
        raise TypeError("get_tot_scores needs use_float_scores or use_double_scores")
    return fsas.get_tot_scores(use_double_scores, log_semiring)


def shortest_path(fsa: Fsa, use_double_scores: bool) -> Fsa:
    """A vector with each graph's highest-scoring path, or an empty graph where it has none.

    Scores and attributes follow the arcs. Paths are compared in float64 either way.
    """
    checked("fsa", fsa)
    _totals.flag("use_double_scores", use_double_scores)
    graph_splits, path_splits, arc_map = _find_paths(fsa, None)
    splits = path_splits[graph_splits]
    sizes = np.diff(splits)
    sources = np.arange(len(arc_map)) - np.repeat(splits[:-1], sizes)
    arcs = np.stack([sources, sources + 1, fsa._arcs.numpy()[arc_map, 2]], 1).astype(np.int32)
    return derive(fsa, arcs, splits, sizes + (sizes > 0), arc_map, is_vector=True)


def random_paths(fsas: Fsa, use_double_scores: bool, num_paths: int) -> RaggedTensor:
    """Arc indexes, [graph][path][arc], of paths that are as frequent as they are probable.

    They are evenly spaced in probability and need no seed: every call gives the same. A graph whose
    total is -inf gives no paths, and any other gives `num_paths`.
    """
    checked("fsas", fsas)
    _totals.flag("use_double_scores", use_double_scores)
    found = _find_paths(fsas, integer("num_paths", num_paths, least=1))
    graphs, paths, arcs = (torch.from_numpy(each).to(fsas.device, torch.int32) for each in found)
    return RaggedTensor(create_ragged_shape2(graphs).compose(create_ragged_shape2(paths)), arcs)


def prune_on_arc_post(fsas: Fsa, threshold_prob: float, use_double_scores: bool) -> Fsa:
    """The graphs without the arcs whose posterior is below `threshold_prob`. All states stay."""
    checked("fsas", fsas)
    if not 0 < real("threshold_prob", threshold_prob) < 1:
        raise ValueError(f"threshold_prob must lie between 0 and 1, not {threshold_prob}")
    with torch.no_grad():
        posteriors = _totals.get_arc_post(fsas, use_double_scores, True).numpy(force=True)
    # A graph with NaN keeps its arcs, so that the NaN is not hidden.
    kept = np.flatnonzero(~(posteriors < math.log(threshold_prob)))
    splits = np.searchsorted(kept, fsas._arc_splits.numpy())
    return derive(fsas, fsas._arcs.numpy()[kept], splits, fsas._num_states.numpy(), kept)


def _find_paths(fsa: Fsa, count: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    scores = fsa.scores.numpy(force=True)
    return _totals.dag(fsa).find_paths(scores, count, torch.get_num_threads())
