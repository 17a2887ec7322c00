"""The graph algorithms. The engine finds structure and arc maps, and torch computes the scores."""

from asrloss.fsa._builders import ctc_graph, ctc_topo, linear_fsa, linear_fst
from asrloss.fsa._combine import closure, concat, union
from asrloss.fsa._compose import compose, intersect, intersect_device
from asrloss.fsa._determinize import DeterminizeWeightPushingType, determinize
from asrloss.fsa._epsilons import (
    add_epsilon_self_loops,
    remove_epsilon,
    remove_epsilon_and_add_self_loops,
    remove_epsilon_self_loops,
)
from asrloss.fsa._reorder import arc_sort, connect, reverse, top_sort
from asrloss.fsa._sides import invert, project

__all__ = [
    "DeterminizeWeightPushingType",
    "add_epsilon_self_loops",
    "arc_sort",
    "closure",
    "compose",
    "concat",
    "connect",
    "ctc_graph",
    "ctc_topo",
    "determinize",
    "intersect",
    "intersect_device",
    "invert",
    "linear_fsa",
    "linear_fst",
    "project",
    "remove_epsilon",
    "remove_epsilon_and_add_self_loops",
    "remove_epsilon_self_loops",
    "reverse",
    "top_sort",
    "union",
]
