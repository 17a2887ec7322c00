"""Graphs made from labels. All their scores are 0, in float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from asrloss._arguments import describe, integer
from asrloss.engine._runtime import native
from asrloss.fsa._checks import name_arc
from asrloss.fsa._fsa import Fsa
from asrloss.fsa._validate import MAX_LABEL
from asrloss.fsa.algorithms._epsilons import add_epsilon_self_loops
from asrloss.fsa.algorithms._structure import Output, structure
from asrloss.fsa.ragged._gather import rows_of, splits_of
from asrloss.fsa.ragged._shape import Device
from asrloss.fsa.ragged._tensor import RaggedTensor

Labels = Sequence[int] | Sequence[Sequence[int]] | torch.Tensor | RaggedTensor


def linear_fsa(labels: Labels, device: Device | None = None) -> Fsa:
    """The acceptor of one sequence; for a list of them or a ragged tensor, a vector."""
    splits, values, is_vector = _rows("labels", labels, 0)
    return _graph(Output(*native.fsa_linear(splits, values)), is_vector, device, labels)


def linear_fsa_with_self_loops(fsas: Fsa) -> Fsa:
    """The acceptor of each linear graph's labels but 0, with an epsilon loop on each state."""
    arcs, splits, _, is_vector = structure(fsas, "fsas")
    place = np.arange(len(arcs)) - splits[rows_of(splits)]
    strays = (arcs[:, 0] != place) | (arcs[:, 1] != place + 1)
    if strays.any():
        arc = name_arc(fsas, int(strays.argmax()))
        raise ValueError(f"fsas: {arc} is not a step of a linear graph: arc i must go to i + 1")
    kept = arcs[:, 2] > 0
    output = Output(*native.fsa_linear(splits_of(kept)[splits], arcs[kept, 2]))
    return add_epsilon_self_loops(_graph(output, is_vector, fsas.device, None))


def linear_fst(labels: Labels, aux_labels: Labels) -> Fsa:
    """As `linear_fsa`, with an aux label for each label."""
    splits, values, is_vector = _rows("labels", labels, 0)
    aux_splits, aux_values, aux_is_vector = _rows("aux_labels", aux_labels, 0)
    if is_vector != aux_is_vector or len(splits) != len(aux_splits):
        raise ValueError("labels and aux_labels must be one sequence each, or equally many")
    sizes, aux_sizes = np.diff(splits), np.diff(aux_splits)
    if (sizes != aux_sizes).any():
        i = int((sizes != aux_sizes).argmax())
        row = f"[{i}]" if is_vector else ""
        raise ValueError(f"labels{row} has {sizes[i]} labels, but aux_labels{row} {aux_sizes[i]}")
    fsa = _graph(Output(*native.fsa_linear(splits, values)), is_vector, None, labels)
    fsa.aux_labels = torch.from_numpy(np.insert(aux_values, splits[1:], -1))
    return fsa


def ctc_graph(symbols: Labels, modified: bool = False, device: Device | None = None) -> Fsa:
    """A vector of transducers, each from the CTC alignments of a sequence of tokens to it.

    Label 0 is the blank. If `modified`, equal neighbours need no blank between them.
    """
    splits, values, is_vector = _rows("symbols", symbols, 1)
    if not is_vector and len(values):
        raise TypeError(f"symbols must be a list of lists of tokens, not {describe(symbols)}")
    output = Output(*native.fsa_ctc_graph(splits if is_vector else splits[:1], values, modified))
    fsa = _graph(output, True, device, symbols)
    fsa.aux_labels = torch.from_numpy(output.extra)
    return fsa


def ctc_topo(max_token: int, modified: bool = False, device: Device | None = None) -> Fsa:
    """The transducer from CTC alignments to tokens 1 to `max_token`.

    0 is the blank as a label, and epsilon as an aux label. The standard topology has about
    `max_token`² arcs. The `modified` one, where equal neighbours need no blank, has 4 a token.
    """
    output = Output(*native.fsa_ctc_topo(integer("max_token", max_token), modified))
    fsa = _graph(output, False, device, None)
    fsa.aux_labels = torch.from_numpy(output.extra)
    return fsa


def _graph(output: Output, is_vector: bool, device: Device | None, labels: Any) -> Fsa:
    if device is None:
        device = labels.device if isinstance(labels, torch.Tensor | RaggedTensor) else "cpu"
    scores = torch.zeros(len(output.arcs), dtype=torch.float32, device=device)
    return Fsa._build(*output[:3], scores, is_vector)


def _plain(value: Any) -> Any:
    arrays = torch.Tensor | np.ndarray | np.generic | RaggedTensor
    return value.tolist() if isinstance(value, arrays) else value


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _rows(name: str, labels: Any, least: int) -> tuple[np.ndarray, np.ndarray, bool]:
    """Row splits, int32 values, and whether `labels` is a list of sequences."""
    items = _plain(labels)
    if not _is_list(items):
        raise TypeError(f"{name} must be a list of integers or of lists, not {describe(labels)}")
    if items:
        is_vector = _is_list(_plain(items[0]))
    else:
        is_vector = isinstance(labels, RaggedTensor) or getattr(labels, "ndim", 1) > 1
    sizes, values = [], []
    for i, row in enumerate(map(_plain, items) if is_vector else [items]):
        where = f"{name}[{i}]" if is_vector else name
        if not _is_list(row):
            raise TypeError(f"{where} must be a list of integers, not {describe(row)}")
        sizes.append(len(row))
        for j, item in enumerate(row):
            label = item if type(item) is int else _plain(item)
            if isinstance(label, bool) or not isinstance(label, int):
                raise TypeError(f"{where}[{j}] must be an integer, not {describe(label)}")
            if not least <= label <= MAX_LABEL:
                raise ValueError(f"{where}[{j}] is {label}, but must be {least} to {MAX_LABEL}")
            values.append(label)
    return splits_of(sizes), np.array(values, np.int32), is_vector
