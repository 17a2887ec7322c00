"""Weighted finite-state graphs, with the names and conventions of k2."""

from asrloss.fsa._fsa import Fsa, create_fsa_vec

__all__ = ["Fsa", "create_fsa_vec"]
