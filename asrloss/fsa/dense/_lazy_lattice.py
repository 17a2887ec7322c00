"""The result of `intersect_dense`: scored by the fused kernel, and built only when looked at."""

from typing import Any

import torch

from asrloss._pickling import reduce_as
from asrloss.engine._eager import eager
from asrloss.engine._score import Graphs, totals
from asrloss.fsa._fsa import Fsa, to_semiring
from asrloss.fsa.dense._graph_score import lay_out
from asrloss.fsa.dense._search import Search, build_lattice
from asrloss.fsa.dense._vector import DenseFsaVec


class LazyLattice(Fsa):
    """An `Fsa` whose state is missing until something reads or writes it."""

    # The arguments of the call, as they were then.
    _graphs: Fsa
    _layout: Any
    _dense: DenseFsaVec
    _search: Search
    # Once it is built: the tensor that became `scores`, its version, and what it is a clone of.
    _built: tuple[torch.Tensor, int, torch.Tensor] | None

    def __init__(self, graphs: Fsa, dense: DenseFsaVec, search: Search) -> None:
        if dense._frames.scores.requires_grad and not torch.is_grad_enabled():
            dense = dense._with(scores=dense._frames.scores.detach())
        layout = lay_out(graphs, dense.dim0())  # before the copy, to cache it for later calls
        graphs = graphs.clone()
        vars(self).update(_graphs=graphs, _layout=layout, _dense=dense, _search=search, _built=None)

    @eager
    def _fill(self) -> None:
        if self._built is not None:
            return
        # The mode of the call decided what has a gradient; that of the first look must not.
        with torch.inference_mode(False), torch.enable_grad():
            lattice = build_lattice(self._graphs, self._dense._frames, self._search)
            original = lattice.scores
            lattice.scores = given = original.clone()
        vars(self).update(vars(lattice), _built=(given, given._version, original))

    def __getattr__(self, name: str) -> Any:
        if self._built is None and not name.startswith("__"):
            self._fill()
            return getattr(self, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._fill()
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Copies and pickles are plain graphs."""
        return reduce_as(Fsa, self.__getstate__())

    @property
    def shape(self) -> tuple[Any, ...]:
        return (self._dense.dim0(), None, None)

    @property
    def device(self) -> torch.device:
        return self._dense.device if self._built is None else self.scores.device

    @property
    def requires_grad(self) -> bool:
        if self._built is not None:
            return self.scores.requires_grad
        return self._graphs.requires_grad or self._dense._checked.scores.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.scores.requires_grad_(value)

    @eager
    def get_tot_scores(self, use_double_scores: bool, log_semiring: bool) -> torch.Tensor:
        """The kernel's exact totals, unless the caller has changed `scores`."""
        if self._is_edited():
            return super().get_tot_scores(use_double_scores, log_semiring)
        semiring = to_semiring(log_semiring)
        found = totals(self._dense._frames, [Graphs(self._layout, self._graphs.scores)], semiring)[
            0
        ]
        if self._built is not None and self.requires_grad and torch.is_grad_enabled():
            # The caller may want the gradient of `scores` itself. This term gives it that, while
            # adding nothing to the totals, and to the inputs' gradients a difference that is zero.
            *_, original = self._built
            zeros = torch.where(original.isfinite(), self.scores - original, 0)
            extra = self._totals(original.detach() + zeros, semiring)
            found = found + torch.where(extra.isfinite(), extra - extra.detach(), 0).to(found)
        return self._deliver(found, use_double_scores)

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
