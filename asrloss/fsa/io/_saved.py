"""Saved graphs, which are trusted no more than text is."""

import contextlib
import os
import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from asrloss._arguments import describe
from asrloss._text import StrPath
from asrloss.fsa._validate import check_total_states
from asrloss.fsa.ragged._gather import integers
from asrloss.fsa.ragged._tensor import RaggedTensor

Graph = TypeVar("Graph")

_K2_CLASSES = [(RaggedTensor, "_k2.ragged.RaggedTensor")]


def load(path: StrPath, build: Callable[[Mapping[str, Any]], Graph]) -> Graph:
    """What `build` makes of the dict in a file."""
    with open(os.fspath(path), "rb") as file:
        # Before 2.6, torch's reader of its oldest format runs code in spite of weights_only.
        if file.read(4) != b"PK\x03\x04":
            raise ValueError(
                f"{path}: not a file of torch.save; for text use Fsa.from_str or Fsa.from_openfst, "
                "after fstprint if the graph is binary"
            )
        file.seek(0)
        try:
            with _k2_classes():
                state = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            raise ValueError(
                f"{path}: holds {named[1] if named else 'something'}, which is not loaded because "
                "that could run code; save fsa.as_dict(), with tensors and plain values only"
            ) from None
        except Exception as error:  # Damage can surface as nearly anything.
            raise ValueError(f"{path}: the file is damaged or cut short ({error})") from None
    try:
        return build(state)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _k2_classes() -> contextlib.AbstractContextManager[Any]:
    if torch.__version__ < "2.6":  # cannot load a class under another name
        return contextlib.nullcontext()
    return torch.serialization.safe_globals(_K2_CLASSES)  # type: ignore[arg-type]


def structure(state: Mapping[str, Any]) -> tuple[torch.Tensor, np.ndarray, np.ndarray]:
    """The arcs, their splits and the numbers of states in a pickle, if their sizes agree."""
    arcs = state["arcs"]
    if not isinstance(arcs, torch.Tensor) or arcs.dtype != torch.int32 or arcs.shape[1:] != (3,):
        raise ValueError(f"the saved arcs must be int32 rows of three, not {describe(arcs)}")
    splits, counts = (integers(name, state[name]) for name in ("arc_splits", "num_states"))
    if (
        len(splits) != len(counts) + 1
        or not (state["is_vector"] or len(counts) == 1)
        or (splits[0], splits[-1]) != (0, len(arcs))
        or (splits[1:] < splits[:-1]).any()
        or (counts < 0).any()
    ):
        raise ValueError("the saved arc_splits and num_states do not match the arcs")
    # No limit for each graph: an algorithm's result may keep many states that have lost their arcs.
    check_total_states(counts, len(arcs))
    return arcs.cpu(), splits, counts
