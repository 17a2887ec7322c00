"""Weighted finite-state graphs, with the names and conventions of k2."""

import torch as _torch

from asrloss.fsa import fsa_properties, ragged
from asrloss.fsa._algorithms import (
    DeterminizeWeightPushingType,
    add_epsilon_self_loops,
    arc_sort,
    closure,
    compose,
    concat,
    connect,
    ctc_graph,
    ctc_topo,
    determinize,
    intersect,
    intersect_device,
    invert,
    linear_fsa,
    linear_fst,
    project,
    remove_epsilon,
    remove_epsilon_and_add_self_loops,
    remove_epsilon_self_loops,
    reverse,
    top_sort,
    union,
)
from asrloss.fsa._fsa import Fsa
from asrloss.fsa._functions import to_dot, to_str, to_str_simple, to_tensor
from asrloss.fsa._lattices import (
    CtcLoss,
    DenseFsaVec,
    ctc_loss,
    get_tot_scores,
    intersect_dense,
    intersect_dense_pruned,
    prune_on_arc_post,
    random_paths,
    shortest_path,
)
from asrloss.fsa._select import cat, create_fsa_vec, index, index_fsa, index_select
from asrloss.fsa._symbols import SymbolTable
from asrloss.fsa.ragged import RaggedShape, RaggedTensor

__all__ = [
    "CtcLoss",
    "DenseFsaVec",
    "DeterminizeWeightPushingType",
    "Fsa",
    "RaggedShape",
    "RaggedTensor",
    "SymbolTable",
    "add_epsilon_self_loops",
    "arc_sort",
    "cat",
    "closure",
    "compose",
    "concat",
    "connect",
    "create_fsa_vec",
    "ctc_graph",
    "ctc_loss",
    "ctc_topo",
    "determinize",
    "fsa_properties",
    "get_tot_scores",
    "index",
    "index_fsa",
    "index_select",
    "intersect",
    "intersect_dense",
    "intersect_dense_pruned",
    "intersect_device",
    "invert",
    "linear_fsa",
    "linear_fst",
    "project",
    "prune_on_arc_post",
    "ragged",
    "random_paths",
    "remove_epsilon",
    "remove_epsilon_and_add_self_loops",
    "remove_epsilon_self_loops",
    "reverse",
    "shortest_path",
    "to_dot",
    "to_str",
    "to_str_simple",
    "to_tensor",
    "top_sort",
    "union",
]

# Pickles must name each class and function by its public path, so that the private modules are
# free to move.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__

# `Fsa.as_dict` can hold these, and `torch.load` by default reads only classes that it was told of.
_torch.serialization.add_safe_globals([RaggedShape, RaggedTensor, SymbolTable])
