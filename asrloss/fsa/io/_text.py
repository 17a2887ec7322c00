"""Which attributes of a graph are the columns of its text."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from asrloss._arguments import describe, integer
from asrloss._text import StrPath, iter_blocks, split_lines
from asrloss.fsa._storage import Storage
from asrloss.fsa.io import _formats
from asrloss.fsa.io._parse import LIST, Parser
from asrloss.fsa.io._symbols import Table, as_table
from asrloss.fsa.ragged._gather import splits_of
from asrloss.fsa.ragged._tensor import RaggedTensor

_MAX_AUX_LABELS = 1000


def read(
    s: StrPath,
    acceptor: bool | None,
    num_aux_labels: int | None,
    aux_label_names: Sequence[str] | None,
    ragged_label_names: Sequence[str],
    openfst: bool,
    given_tables: Mapping[str, Table | None],
    encoding: str | None,
) -> tuple[_formats.Graph, dict[str, Any]]:
    """The graph and its attributes, for the arguments of `Fsa.from_str`."""
    ragged = _names("ragged_label_names", ragged_label_names)
    plain = None if aux_label_names is None else _names("aux_label_names", aux_label_names)
    counts = {}
    if acceptor is not None:
        if not isinstance(acceptor, bool):
            raise TypeError(f"acceptor must be True, False or None, not {acceptor!r}")
        counts[f"{acceptor=}"] = int(not acceptor)
    if num_aux_labels is not None:
        counts[f"{num_aux_labels=}"] = integer("num_aux_labels", num_aux_labels)
        if num_aux_labels > _MAX_AUX_LABELS:
            raise ValueError(f"{num_aux_labels=} is above the limit of {_MAX_AUX_LABELS}")
    if plain is not None:
        counts[f"{aux_label_names=}"] = len(plain)
    if len(set(counts.values())) > 1:
        raise ValueError(" contradicts ".join(counts))
    if isinstance(s, str):
        text, prefix = "\n".join(split_lines(s)), ""
    elif isinstance(s, os.PathLike):
        text = "\n".join(block for _, block in iter_blocks(s, encoding))
        prefix = f"{os.fspath(s)}, "
    else:
        raise TypeError(f"s must be text or a pathlib.Path, not {type(s).__name__}")

    tables = {
        name: as_table(name, t, encoding) for name, t in given_tables.items() if t is not None
    }
    num_aux = next(iter(counts.values()), 1 if "aux_labels_sym" in tables else None)
    if num_aux == 0 and "aux_labels_sym" in tables:
        raise ValueError(f"{next(iter(counts))} contradicts aux_labels_sym")
    if num_aux is None and not ragged and not tables and LIST.search(text):
        ragged = ["aux_labels"]
    graph = Parser(text, prefix, openfst, len(ragged), tables).parse(num_aux)
    if plain is None:
        plain = [f"aux_labels{i + 1 if i else ''}" for i in range(graph.aux_labels.shape[1])]
    if len({"labels", "scores", *plain, *ragged}) != 2 + len(plain) + len(ragged):
        raise ValueError(
            f"{prefix}each column needs a name of its own, but they are {plain + ragged}; "
            "see aux_label_names and ragged_label_names"
        )
    with torch.inference_mode(False):
        values: list[Any] = [torch.from_numpy(column.copy()) for column in graph.aux_labels.T]
        for rows in graph.lists:
            flat = np.array([label for row in rows for label in row], np.int32)
            values.append(RaggedTensor._from_splits(splits_of([len(row) for row in rows]), flat))
    if "aux_labels_sym" in tables:
        tables[f"{plain[0]}_sym"] = tables.pop("aux_labels_sym")
    return graph, dict(zip(plain + ragged, values, strict=True)) | tables


def write(fsa: Storage, openfst: bool, simple: bool) -> str:
    arcs = fsa._arcs.numpy()
    columns, lists = [arcs[:, :0]], []
    for name, value in sorted(fsa._attributes.items()):
        if value.dtype != torch.int32 or (simple and name != "aux_labels"):
            continue
        if isinstance(value, torch.Tensor) and value.ndim == 1:
            columns.append(value.cpu().numpy()[:, None])
        elif isinstance(value, RaggedTensor) and value.num_axes == 2 and not simple:
            lists.append(value.tolist())
    scores = fsa.scores.detach().cpu().numpy()
    graph = _formats.Graph(arcs, fsa.shape[0], scores, np.hstack(columns), lists)
    return _formats.write(graph, openfst)


def _names(argument: str, names: Any) -> list[str]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a list of strings, not {describe(names)}")
    return list(names)
