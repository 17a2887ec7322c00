"""The names of `asrloss.fsa` that score graphs, and that intersect them with frames."""

from asrloss.fsa._ctc_loss import CtcLoss, ctc_loss
from asrloss.fsa._dense import DenseFsaVec
from asrloss.fsa._intersect_dense import intersect_dense, intersect_dense_pruned
from asrloss.fsa._paths import get_tot_scores, prune_on_arc_post, random_paths, shortest_path

__all__ = [
    "CtcLoss",
    "DenseFsaVec",
    "ctc_loss",
    "get_tot_scores",
    "intersect_dense",
    "intersect_dense_pruned",
    "prune_on_arc_post",
    "random_paths",
    "shortest_path",
]
