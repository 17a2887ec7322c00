"""The result of `intersect_dense`: scored by the fused kernel, and built only when looked at."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np
import torch

from asrloss.engine._eager import eager
from asrloss.engine._frames import Frames
from asrloss.engine._runtime import native
from asrloss.engine._score import Term, score
from asrloss.fsa import _totals
from asrloss.fsa._fsa import Fsa
from asrloss.fsa.dense._graph_score import lay_out
from asrloss.fsa.dense._search import Search, build_lattice
from asrloss.fsa.dense._vector import DenseFsaVec


class _Inputs(NamedTuple):
    """The arguments of the call, as they were then."""

    structure: tuple[np.ndarray, ...]  # the graphs' arcs, arc splits and numbers of states
    term: Term  # their layout and scores
    attributes: dict[str, Any]
    notes: dict[str, Any]
    dense: DenseFsaVec
    search: Search


class _Built(NamedTuple):
    """What tells whether the caller has changed the scores since."""

    given: torch.Tensor  # the tensor that became `scores`
    version: int
    original: torch.Tensor  # what it is a clone of


class LazyLattice(Fsa):
    """An `Fsa` whose state is missing until something reads or writes it."""

    _inputs: _Inputs
    _built: _Built | None

    def __init__(self, graphs: Fsa, frames: Frames, search: Search) -> None:
        if frames.scores.requires_grad and not torch.is_grad_enabled():
            frames = copy.copy(frames)
            frames.scores = frames.scores.detach()
        # Copies, which no later assignment or write reaches. Relabelling empties the cache.
        cache = graphs._cache
        if "structure" not in cache:
            parts = graphs._arcs, graphs._arc_splits, graphs._num_states
            cache["structure"] = tuple(part.numpy().copy() for part in parts)
        inputs = _Inputs(
            cache["structure"],
            Term(lay_out(graphs, len(frames.rows)), graphs.scores.clone()),
            {name: value.clone() for name, value in graphs._attributes.items()},
            dict(graphs._notes),
            DenseFsaVec._of(frames),
            search,
        )
        vars(self).update(_inputs=inputs, _built=None)

    @eager
    def _fill(self) -> None:
        if self._built is not None:
            return
        (arcs, splits, num_states), term, attributes, notes, dense, search = self._inputs
        # The mode of the call decided what has a gradient; that of the first look must not.
        with torch.inference_mode(False), torch.enable_grad():
            graphs = Fsa._build(arcs, splits, num_states, term.parameters, True)
            graphs._attributes, graphs._notes = attributes, notes
            lattice = build_lattice(graphs, dense._frames, search)
            original = lattice.scores
            lattice.scores = given = original.clone()
        vars(self).update(vars(lattice), _built=_Built(given, given._version, original))

    def __getattr__(self, name: str) -> Any:
        if self._built is None and not name.startswith("__"):
            self._fill()
            return getattr(self, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._fill()
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._fill()
        super().__delattr__(name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Copies and pickles are plain graphs."""
        return Fsa, (torch.zeros(0, 4, dtype=torch.int32, device="cpu"),), self.__getstate__()

    @property
    def shape(self) -> tuple[Any, ...]:
        return (self._inputs.dense.dim0(), None, None)

    @property
    def device(self) -> torch.device:
        return self._inputs.dense.device if self._built is None else self.scores.device

    @property
    def requires_grad(self) -> bool:
        if self._built is not None:
            return self.scores.requires_grad
        tensors = self._inputs.term.parameters, self._inputs.dense._checked.scores
        return any(tensor is not None and tensor.requires_grad for tensor in tensors)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.scores.requires_grad_(value)

    @eager
    def get_tot_scores(self, use_double_scores: bool, log_semiring: bool) -> torch.Tensor:
        """The kernel's exact totals, unless the caller has changed `scores`."""
        if self._is_edited():
            return super().get_tot_scores(use_double_scores, log_semiring)
        semiring = _totals.to_semiring(log_semiring)
        tropical = semiring == native.Semiring.tropical
        totals = score(self._inputs.dense._frames, [self._inputs.term], tropical).totals[0]
        if self._built is not None and self.requires_grad and torch.is_grad_enabled():
            # The caller may want the gradient of `scores` itself. This term gives it that, while
            # adding nothing to the totals, and to the inputs' gradients a difference that is zero.
            original = self._built.original
            zeros = torch.where(original.isfinite(), self.scores - original, 0)
            extra = _totals.totals(self, original.detach() + zeros, semiring)
            totals = totals + torch.where(extra.isfinite(), extra - extra.detach(), 0).to(totals)
        return _totals.deliver(totals, use_double_scores, self.device)

    def _is_edited(self) -> bool:
        if self._built is None:
            return False
        given, version, original = self._built
        return (
            self.scores is not given
            or given._version != version
            or given.requires_grad < original.requires_grad
            # A write through `.data` or numpy leaves the version as it was.
            or not torch.allclose(given, original, rtol=0, atol=0, equal_nan=True)
        )
