"""A batch of transducer lattices, and the native steps on it.

cpp/fsa/transducer.h has the terms. A table is float64 and (N, T, U + 1, 2 + durations): the blank,
the next token, and each duration. Weights are two such tables, whose sum is left unevaluated.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from asrloss.engine._autograd import ELEMENTS
from asrloss.engine._gpu import Gpu, refuse_capture
from asrloss.engine._runtime import kernels, native

TOPOLOGIES = ("regular", "modified", "constrained")
BLANK, TOKEN, DURATIONS = range(3)  # a table's columns
_NORMALISERS = ("softmax", "hat", "none")
# Gradients from less would breed subnormal numbers in a float32 model's backward pass.
_NEGLIGIBLE = 2.0**-64

# The first token and frame, the last token, and one past the last frame; as k2's `boundary`.
Bounds = tuple[int, int, int, int]


class Model(NamedTuple):
    """How logits weigh a lattice's arcs, and what changes their gradient."""

    blank: int = 0
    topology: str = "regular"
    durations: tuple[int, ...] = ()
    normaliser: str = "softmax"
    sigma: float = 0.0
    delay_penalty: float = 0.0
    fastemit: float = 0.0
    clamp: float = math.inf
    is_normalised: bool = False  # whether, but for the penalty, a node's arcs sum to 1 at most

    def moves(self) -> list[tuple[int, int, int, bool]]:
        """Each kind of arc: its frames, its tokens, a second weight, and whether it may end."""
        if self.durations:
            steps = list(enumerate(self.durations, DURATIONS))
            blanks = [(frames, 0, column, True) for column, frames in steps if frames]
            return blanks + [(frames, 1, column, False) for column, frames in steps]
        if self.topology == "regular":
            return [(1, 0, 0, True), (0, 1, 0, False)]
        next_blank = 2  # one node further on
        return [(1, 0, 0, True), (1, 1, next_blank if self.topology == "constrained" else 0, True)]

    def is_short(self, frames: int, tokens: int) -> bool:
        """Whether every path needs more frames, if there is none."""
        if self.topology != "regular":
            return frames < tokens
        durations = self.durations or (0, 1)
        return frames < tokens * min(durations) + min(filter(None, durations))


class Sweep(NamedTuple):
    totals: Tensor  # (N,)
    codes: Tensor  # as in a `Partial`
    occupancies: Any  # a table, if it was asked for; zero with no path, and NaN with NaN


class _Integers(NamedTuple):
    """What `Gpu.send` can take."""

    values: np.ndarray

    def bytes(self) -> int:
        return self.values.nbytes

    def write(self, staging: int, device: int) -> None:
        ctypes.memmove(staging, self.values.ctypes.data, self.values.nbytes)


class Grids:
    """For scores of `dtype`, on `gpu` or else the CPU. `tokens` is (N, U + 1).

    Within the bounds, tokens and the blank must be classes of any logits: nothing checks that.
    """

    def __init__(
        self,
        model: Model,
        bounds: Sequence[Bounds],
        frames: int,
        tokens: np.ndarray,
        dtype: torch.dtype,
        gpu: Gpu | None,
    ) -> None:
        self.model, self.bounds, self._given = model, bounds, (frames, tokens, dtype, gpu)
        self._gpu, self.device = gpu, torch.device("cpu") if gpu is None else gpu.device
        self.is_on_host = gpu is None
        self._negligible = 0.0 if dtype == torch.float64 else _NEGLIGIBLE
        self.shape = len(bounds), frames, tokens.shape[1], DURATIONS + len(model.durations)
        self.num_nodes = sum((t1 - t0) * (u1 - u0 + 1) for u0, t0, u1, t1 in bounds)
        self._num_moves = len(moves := model.moves())
        rows = [(*b, model.is_short(b[3] - b[1], b[2] - b[0])) for b in bounds]
        head = [int(value) for row in (*rows, *moves) for value in row]
        plan: Any = _Integers(np.concatenate([head, tokens.ravel()], dtype=np.int64))
        self._plan = (
            torch.from_numpy(plan.values) if gpu is None else gpu.send(plan).view(torch.int64)
        )
        self.tokens = self._plan[len(head) :].view(tokens.shape)

    def unbounded(self) -> "Grids":
        """The same, with the padding as a part of every lattice."""
        count, frames, positions, _ = self.shape
        return Grids(self.model, [(0, 0, positions - 1, frames)] * count, *self._given)

    def ends(self) -> tuple[Tensor, Tensor]:
        """Each utterance's end frame and last token, as (N, 1)."""
        _, _, last_token, end_frame = self._sent_bounds()
        return end_frame, last_token

    def masks(self) -> tuple[Tensor, Tensor]:
        """The (N, T) frames and (N, U + 1) positions that lie within their utterance's bounds."""
        u0, t0, u1, t1 = self._sent_bounds()
        times, places = (torch.arange(size, device=self.device) for size in self.shape[1:3])
        return (t0 <= times) & (times < t1), (u0 <= places) & (places <= u1)

    def workspace(self) -> tuple[int, int]:
        """The bytes that last until the backward pass, and the most that the sweep adds to them."""
        table = 8 * math.prod(self.shape)
        if self._gpu is not None:
            return table, 2 * table + 8 * self._scratch_size()
        moves, longest = self._num_moves, max(self.model.durations, default=1)
        each = [
            8 * (u + 10) * (2 * (2 * min(longest, t) + 2 + moves) + moves * (t + 9))
            + 64 * (moves + 1) * t
            for _, _, u, t in self.bounds
        ]
        return table, 2 * table + sum(sorted(each)[-torch.get_num_threads() :])

    def empty(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        if self._gpu is None:
            return torch.empty(shape, dtype=dtype, device=self.device)
        return self._gpu.empty(*shape, dtype=dtype)

    def empty_weights(self) -> Tensor:
        return self.empty(2, *self.shape)

    def weigh(self, weights: Tensor, logits: Tensor, nodes: Tensor | None = None) -> None:
        """Writes the weights of the nodes that the rows of `logits` belong to.

        `nodes` has each row's flat index among (N, T, U + 1), or -1. Without it, that is its own.
        """
        self._run(native.weigh_nodes, _rows(logits, nodes), _halves(weights))

    def bound(self, weights: Tensor, joiner: Sequence[Any]) -> None:
        """Writes ceilings for all nodes. `joiner` has the fields of the engine's `Joiner`."""
        self._run(native.bound_nodes, _fields(joiner), _halves(weights))

    def mix(self, table: Tensor, mixture: Sequence[Any]) -> bool:
        """Writes the weights of the engine's `Mixture`, unless it declines. Only a CPU has it."""
        return self._run(native.weigh_mixture, _fields(mixture), table.data_ptr())

    def differentiate_mixture(self, mixture: Sequence[Any], gradient: Sequence[Tensor]) -> None:
        """`gradient` has the fields of the engine's `MixtureGradient`."""
        self._run(native.differentiate_mixture, _fields(mixture), _fields(gradient))

    def sweep(
        self, weights: Tensor, wants: bool, semiring: native.Semiring = native.Semiring.log
    ) -> Sweep:
        """`weights` may also be one table. `wants` asks for the occupancies."""
        results = self.empty(3, len(self.bounds))
        occupancies = self.empty(*self.shape) if wants else None
        # The allocator gives freed scratch only to later work on the same stream.
        scratch = None if self._gpu is None else self.empty(self._scratch_size())
        outputs = results.data_ptr(), _address(occupancies), self._negligible, _address(scratch)
        self._run(native.sweep_grids, (*_halves(weights), int(semiring), *outputs))
        totals = results[0]
        if self.model.is_normalised and not self.model.delay_penalty:
            totals.clamp_(max=0)  # Only rounding takes a probability above 1.
        return Sweep(totals, results[1:], occupancies)

    def emphasised(self, occupancies: Tensor) -> Tensor:
        """The occupancies as the gradient uses them, which FastEmit changes in place."""
        if self.model.fastemit:
            occupancies[..., TOKEN] *= 1 + self.model.fastemit
        return occupancies

    def differentiate(
        self, out: Tensor, logits: Tensor, nodes: Tensor | None, table: Tensor, scales: Tensor
    ) -> Tensor:
        """Writes the logits' gradient, given that of the weights: `table` times (N,) `scales`.

        `out` is contiguous and of their type and size, and may be `logits`.
        """
        table = table.contiguous()
        gradient = table.data_ptr(), scales.data_ptr(), self.model.clamp, out.data_ptr()
        self._run(native.differentiate_nodes, _rows(logits, nodes), gradient)
        return out

    def _sent_bounds(self) -> tuple[Tensor, ...]:
        return self._plan[: 5 * len(self.bounds)].view(-1, 5).split(1, 1)[:4]

    def _scratch_size(self) -> int:
        count, frames, positions, _ = self.shape
        return count * (frames + 1) * positions * (3 + self._num_moves)

    def _run(self, step: Any, *arguments: object) -> Any:
        model, plan = self.model, self._plan.data_ptr()
        moves = plan + 8 * 5 * len(self.bounds), self._num_moves
        classes = self.tokens.data_ptr(), model.blank, _NORMALISERS.index(model.normaliser)
        grids = *self.shape, plan, *moves, *classes, model.sigma, model.delay_penalty
        if self._gpu is None:
            return step((kernels.instruction_set, torch.get_num_threads()), grids, *arguments)
        refuse_capture()
        return step((self._gpu.module, self._gpu.stream()), grids, *arguments)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _fields(values: Sequence[Any]) -> tuple[float, ...]:
    return tuple(x if isinstance(x, int | float) else _address(x) for x in values)


def _halves(weights: Tensor) -> tuple[int, int]:
    return weights.data_ptr(), weights[1].data_ptr() if weights.ndim == 5 else 0


def _rows(logits: Tensor, nodes: Tensor | None) -> tuple[int, ...]:
    shape, strides = (1, 1, *logits.shape)[-4:], (0, 0, *logits.stride())[-4:]
    head = logits.data_ptr(), ELEMENTS[logits.dtype], math.prod(shape[:3])
    return *head, *shape[1:], *strides, _address(nodes)
