"""A user's transducers as graphs for search and alignment."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from asrloss.engine._frames import Frames
from asrloss.engine._runtime import native
from asrloss.engine._score import Graphs
from asrloss.engine._search import SearchGraph
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.dense._graph_score import graphs_for


def marked_graphs(
    name: str, given: Any, frames: Frames, scores_of: Callable[[Fsa], torch.Tensor]
) -> SearchGraph:
    """Graphs whose labels are classes, and whose `aux_labels` above 0, if any, are tokens."""
    graphs = graphs_for(name, given, frames)
    if len(graphs) == 1 and (count := len(graphs[0]._num_states)) != 1:
        graphs = [graphs[0][n] for n in range(count)]
    parts, shared = [_one_token_an_arc(each, scores_of(each)) for each in graphs], len(graphs) == 1
    arcs = np.concatenate([np.zeros((0, 3)), *(part[0] for part in parts)]).astype(np.int32)
    weights, tokens = (np.concatenate([[], *(part[i] for part in parts)]) for i in (1, 2))
    splits = np.cumsum([0, *(len(part[0]) for part in parts)])
    batch = native.GraphBatch.from_fsas(
        arcs, splits, [part[3] for part in parts], 1, shared, torch.get_num_threads()
    )
    return SearchGraph(Graphs(batch, torch.from_numpy(weights)), tokens.astype(np.int32))


def _one_token_an_arc(
    graph: Fsa, scores: torch.Tensor
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Arcs, weights, tokens and the number of states. Label 0 takes no frame, and the rest rise.

    All but the last of an arc's tokens go on new arcs that lead up to it.
    """
    arcs, states = graph._arcs.numpy().copy(), int(graph._num_states[0])
    arcs[arcs[:, 2] >= 0, 2] += 1
    labels: Any = getattr(graph, "aux_labels", torch.zeros(len(arcs), device="cpu"))
    owners = np.arange(len(arcs))
    if not isinstance(labels, torch.Tensor):
        labels, owners = labels.values, labels.shape.row_ids(1).numpy(force=True)
    labels = labels.numpy(force=True)
    labels, owners = labels[labels > 0], owners[labels > 0]

    leads = np.flatnonzero(owners[:-1] == owners[1:])
    new_states = states - 1 + np.arange(len(leads))
    arcs[arcs[:, 2] == -1, 1] += len(leads)  # the final state must stay the last
    sources = arcs[owners, 0]
    sources[leads + 1] = new_states
    lead_arcs = np.stack([sources[leads], new_states, np.zeros_like(leads)], axis=1)
    lasts = np.setdiff1d(np.arange(len(owners)), leads)
    tokens = np.full(len(arcs), -1)
    arcs[owners[lasts], 0], tokens[owners[lasts]] = sources[lasts], labels[lasts]
    return (
        np.concatenate([arcs, lead_arcs]),
        np.concatenate([scores.cpu().double().numpy(force=True), np.zeros(len(leads))]),
        np.concatenate([tokens, labels[leads]]),
        states + len(leads),
    )
