"""The container for one graph or a vector of graphs."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from asrloss._text import StrPath, read_lines, split_lines
from asrloss.fsa import _formats
from asrloss.fsa._validate import check_arcs, state_limit

_STATE_VERSION = 1


class Fsa:
    """A weighted acceptor or transducer, or a vector of them.

    State 0 is the start. The last state is the only final one, and the arcs that enter it have
    label -1. Scores are log-probabilities. Arcs are stored in order of their source state, and
    otherwise in the order given; `labels`, `aux_labels` and `scores` follow that order.

    Args:
        arcs: int32 (num_arcs, 4), as k2 stores a graph: source, destination, label and the bits
            of the float32 score. `from_str` and `from_openfst` are the usual ways to make one.
        aux_labels: (num_arcs,) output labels, for a transducer.
    """

    # Without slots, a per-arc attribute set as in k2 would be accepted and then lost.
    __slots__ = (
        "__weakref__",
        "_arc_splits",
        "_arcs",
        "_aux_labels",
        "_derived",
        "_derived_version",
        "_is_vector",
        "_num_states",
        "_scores",
    )

    def __init__(self, arcs: torch.Tensor, aux_labels: torch.Tensor | None = None) -> None:
        if not isinstance(arcs, torch.Tensor) or arcs.dtype != torch.int32:
            raise TypeError(
                f"arcs must be an int32 tensor, not {_describe(arcs)}; for text use Fsa.from_str"
            )
        if arcs.ndim != 2 or arcs.shape[1] != 4:
            raise ValueError(f"arcs must have shape (num_arcs, 4), not {tuple(arcs.shape)}")
        table = arcs.cpu().numpy()
        num_states = 0
        if len(table):
            ends = table[table[:, 2] == -1, 1]
            num_states = int(ends[0]) + 1 if len(ends) else int(table[:, :2].max()) + 2
        if num_states - 1 > state_limit(len(table)):
            raise ValueError(f"state {num_states - 1} is too large for {len(table)} arcs")
        scores = arcs[:, 3].clone().view(torch.float32)
        self._assemble(table[:, :3].copy(), [0, len(table)], [num_states], scores, False)
        self._check()
        if aux_labels is not None:
            self.aux_labels = aux_labels

    @classmethod
    def from_str(
        cls,
        s: StrPath,
        acceptor: bool | None = None,
        num_aux_labels: int | None = None,
        *,
        openfst: bool = False,
    ) -> Fsa:
        """Read lines of `source destination label [aux_label] [score]`, then the final state.

        Args:
            s: the text, or a `pathlib.Path` to a file of it.
            acceptor: whether arcs have no aux label. By default the columns tell.
            num_aux_labels: 0 or 1; another way to say the same.
            openfst: read OpenFst's form, as `from_openfst` does.
        """
        if acceptor is not None:
            if not isinstance(acceptor, bool):
                raise TypeError(f"acceptor must be True, False or None, not {acceptor!r}")
            if num_aux_labels not in (None, int(not acceptor)):
                raise ValueError(f"{acceptor=} contradicts {num_aux_labels=}")
            num_aux_labels = int(not acceptor)
        if num_aux_labels not in (None, 0, 1):
            raise ValueError(f"num_aux_labels must be 0 or 1, not {num_aux_labels!r}")
        if isinstance(s, str):
            lines, prefix = split_lines(s), ""
        elif isinstance(s, os.PathLike):
            lines, prefix = read_lines(s), f"{os.fspath(s)}, "
        else:
            raise TypeError(f"s must be text or a pathlib.Path, not {_describe(s)}")
        graph = _formats.parse(lines, prefix, num_aux_labels, openfst)
        fsa = cls._from_arrays(graph.arcs, graph.num_states, graph.scores)
        if graph.aux_labels is not None:
            fsa.aux_labels = torch.from_numpy(graph.aux_labels)
        return fsa

    @classmethod
    def from_openfst(
        cls, s: StrPath, acceptor: bool | None = None, num_aux_labels: int | None = None
    ) -> Fsa:
        """Read lines of `source destination label [aux_label] [cost]` and `state [cost]`.

        Scores are the negated costs. The first line's state is the start and trades numbers with
        state 0. Each final state gets an arc with label -1 to one new last state. Four columns of
        whole numbers can be an acceptor or a transducer, so they need `acceptor`.
        """
        return cls.from_str(s, acceptor, num_aux_labels, openfst=True)

    @classmethod
    def from_fsas(cls, fsas: Iterable[Fsa]) -> Fsa:
        """Join single graphs into a vector, whose gradients flow back to their scores.

        Beside a transducer, an acceptor has its own labels as aux labels.
        """
        if isinstance(fsas, Fsa) or not isinstance(fsas, Iterable):
            raise TypeError(f"fsas must be a list of Fsa, not {_describe(fsas)}")
        members = list(fsas)
        for i, member in enumerate(members):
            if not isinstance(member, Fsa):
                raise TypeError(f"fsas[{i}] must be an Fsa, not {_describe(member)}")
            if member._is_vector:
                raise ValueError(f"fsas[{i}] is already a vector of graphs")
            if member.scores.device != members[0].scores.device:
                raise ValueError(
                    f"fsas[{i}] has its scores on {member.scores.device}, "
                    f"but fsas[0] on {members[0].scores.device}"
                )
        vector = cls.__new__(cls)
        vector._assemble(
            np.concatenate([np.zeros((0, 3), np.int32), *(m._arcs.numpy() for m in members)]),
            np.cumsum([0, *(m.num_arcs for m in members)]),
            [m.shape[0] for m in members],
            torch.cat([m.scores for m in members] or [torch.zeros(0, dtype=torch.float32)]),
            True,
        )
        vector._check()
        if any(m._aux_labels is not None for m in members):
            vector.aux_labels = torch.cat([getattr(m, "aux_labels", m.labels) for m in members])
        return vector

    @classmethod
    def _from_arrays(cls, arcs: Any, num_states: int, scores: Any) -> Fsa:
        """One graph from rows of (source, destination, label), in order of their source."""
        fsa = cls.__new__(cls)
        fsa._assemble(arcs, [0, len(arcs)], [num_states], scores, False)
        fsa._check()
        return fsa

    # Tensors made in inference mode have no version counter and could never be trained.
    @torch.inference_mode(False)
    def _assemble(
        self, arcs: Any, arc_splits: Any, num_states: Any, scores: Any, is_vector: bool
    ) -> None:
        self._arcs = torch.from_numpy(np.ascontiguousarray(arcs, np.int32).reshape(-1, 3))
        self._arc_splits = torch.from_numpy(np.array(arc_splits, np.int64))
        self._num_states = torch.from_numpy(np.array(num_states, np.int64))
        self._is_vector = is_vector
        self._aux_labels: torch.Tensor | None = None
        self._derived: dict[Any, Any] = {}
        self._derived_version = self._arcs._version
        self.scores = torch.as_tensor(scores)

    def _check(self, arcs: np.ndarray | None = None) -> None:
        arcs = self._arcs.numpy() if arcs is None else arcs
        graph = np.repeat(np.arange(len(self._num_states)), np.diff(self._arc_splits.numpy()))
        check_arcs(arcs, self._num_states.numpy()[graph] - 1, lambda i: f"arc {i}")
        unsorted = (arcs[1:, 0] < arcs[:-1, 0]) & (graph[1:] == graph[:-1])
        if unsorted.any():
            raise ValueError(f"arc {unsorted.argmax() + 1}: arcs must be in order of their source")

    @property
    def _cache(self) -> dict[Any, Any]:
        """What others derive from the arcs. It is emptied once `labels` has been written to."""
        if self._derived_version != self._arcs._version:
            self._check()
            self._derived, self._derived_version = {}, self._arcs._version
        return self._derived

    @property
    def shape(self) -> tuple[Any, ...]:
        """`(num_states, None)` for one graph and `(num_graphs, None, None)` for a vector."""
        if self._is_vector:
            return (len(self._num_states), None, None)
        return (int(self._num_states[0]), None)

    @property
    def num_arcs(self) -> int:
        """The number of arcs, of all its graphs in a vector."""
        return len(self._arcs)

    @property
    def labels(self) -> torch.Tensor:
        """int32 (num_arcs,). Assigning to it, or into it, relabels the graph."""
        return self._arcs[:, 2]

    @labels.setter
    def labels(self, value: torch.Tensor) -> None:
        labels = self._as_labels("labels", value)
        self._check(np.c_[self._arcs.numpy()[:, :2], labels.numpy()])
        self._arcs[:, 2] = labels.clone()

    @property
    def aux_labels(self) -> torch.Tensor:
        """int32 (num_arcs,) output labels. An acceptor has no such attribute until it is set."""
        if self._aux_labels is None:
            raise AttributeError("this Fsa is an acceptor: it has no aux_labels")
        return self._aux_labels

    @aux_labels.setter
    def aux_labels(self, value: torch.Tensor) -> None:
        self._aux_labels = self._as_labels("aux_labels", value)

    @property
    def scores(self) -> torch.Tensor:
        """float32 or float64 (num_arcs,). A tensor assigned is kept, with its autograd history."""
        return self._scores

    @scores.setter
    def scores(self, value: torch.Tensor) -> None:
        self._check_per_arc("scores", value, (torch.float32, torch.float64))
        self._scores = value

    @property
    def grad(self) -> torch.Tensor | None:
        """The gradient of `scores`."""
        return self._scores.grad

    @property
    def requires_grad(self) -> bool:
        """Whether autograd records operations on `scores`."""
        return self._scores.requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> Fsa:
        """Set whether autograd records operations on `scores`, and return this graph."""
        self._scores.requires_grad_(requires_grad)
        return self

    def _check_per_arc(self, name: str, value: Any, dtypes: tuple[torch.dtype, ...]) -> None:
        if not isinstance(value, torch.Tensor) or value.dtype not in dtypes:
            allowed = " or ".join(map(str, dtypes))
            raise TypeError(f"{name} must be a tensor of {allowed}, not {_describe(value)}")
        if value.shape != (self.num_arcs,):
            raise ValueError(
                f"{name} must have shape ({self.num_arcs},), one value for each arc, "
                f"not {tuple(value.shape)}"
            )

    def _as_labels(self, name: str, value: torch.Tensor) -> torch.Tensor:
        self._check_per_arc(name, value, (torch.int32, torch.int64))
        labels = value.to(torch.int32)
        if (labels != value).any():
            raise ValueError(f"{name} must fit int32, but one is {int(value[labels != value][0])}")
        return labels.cpu()

    def __getitem__(self, i: int) -> Fsa:
        """One graph of a vector, whose gradients flow back to the vector's scores."""
        if not self._is_vector:
            raise TypeError("only a vector of graphs can be indexed; this Fsa is a single graph")
        i, count = operator.index(i), len(self._num_states)
        if not -count <= i < count:
            raise IndexError(f"index {i} is out of range for a vector of {count} graphs")
        i %= count
        span = slice(*self._arc_splits[i : i + 2].tolist())
        fsa = self._from_arrays(
            self._arcs[span].clone(), int(self._num_states[i]), self._scores[span]
        )
        if self._aux_labels is not None:
            fsa.aux_labels = self._aux_labels[span].clone()
        return fsa

    def to_str(self, openfst: bool = False) -> str:
        """Text that `from_str` or `from_openfst` reads; for a vector, a listing of its graphs."""
        if self._is_vector:
            return "".join(f"FsaVec[{i}]:\n{self[i].to_str(openfst)}" for i in range(self.shape[0]))
        aux = None if self._aux_labels is None else self._aux_labels.numpy()
        scores = self._scores.detach().cpu().numpy()
        graph = _formats.Graph(self._arcs.numpy(), self.shape[0], scores, aux)
        return _formats.write(graph, openfst)

    def __str__(self) -> str:
        return self.to_str()

    def __repr__(self) -> str:
        return f"Fsa(shape={self.shape}, num_arcs={self.num_arcs})"

    def __getstate__(self) -> dict[str, Any]:
        scores = self._scores
        # A leaf is stored as it is, so that a parameter stays shared with its module in a copy.
        if not scores.is_leaf:
            scores = scores.detach().clone().requires_grad_()
        return {
            "version": _STATE_VERSION,
            "arcs": self._arcs.clone(),
            "arc_splits": self._arc_splits.tolist(),
            "num_states": self._num_states.tolist(),
            "is_vector": self._is_vector,
            "scores": scores,
            "aux_labels": self._aux_labels,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise ValueError(
                f"this Fsa was saved in format {state.get('version')}; upgrade asrloss to read it"
            )
        self._assemble(
            state["arcs"].cpu(),
            state["arc_splits"],
            state["num_states"],
            state["scores"],
            state["is_vector"],
        )
        self._check()
        if state["aux_labels"] is not None:
            self.aux_labels = state["aux_labels"]

    def __copy__(self) -> Fsa:
        fsa = type(self).__new__(type(self))
        fsa.__setstate__({**self.__getstate__(), "scores": self._scores})
        return fsa


def create_fsa_vec(fsas: Iterable[Fsa]) -> Fsa:
    """Join single graphs into a vector; the same as `Fsa.from_fsas`."""
    return Fsa.from_fsas(fsas)


def _describe(value: Any) -> str:
    return f"a tensor of {value.dtype}" if isinstance(value, torch.Tensor) else type(value).__name__
