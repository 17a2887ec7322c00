"""Methods of Fsa that k2 also has as functions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from asrloss.fsa._checks import checked
from asrloss.fsa._fsa import Fsa

if TYPE_CHECKING:
    import graphviz


def to_str(fsa: Fsa, openfst: bool = False) -> str:
    """The same as `fsa.to_str(openfst)`."""
    return checked("fsa", fsa).to_str(openfst)


def to_str_simple(fsa: Fsa, openfst: bool = False) -> str:
    """The same as `fsa.to_str_simple(openfst)`."""
    return checked("fsa", fsa).to_str_simple(openfst)


def to_tensor(fsa: Fsa) -> torch.Tensor:
    """The same as `fsa.arcs_as_tensor()`."""
    return checked("fsa", fsa).arcs_as_tensor()


def to_dot(fsa: Fsa, title: str | None = None) -> graphviz.Digraph:
    """The same as `fsa.draw(title=title)`."""
    return checked("fsa", fsa).draw(title=title)
