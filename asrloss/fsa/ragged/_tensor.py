"""Nested lists of unequal length, stored as one flat tensor and a shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from asrloss._arguments import check_format, choice, describe
from asrloss.fsa.ragged import _rows as rows
from asrloss.fsa.ragged._gather import checked_index, host, rows_of, splits_of, take
from asrloss.fsa.ragged._shape import Device, RaggedShape, flatten, from_row_splits, parse_nested

_STATE_VERSION = 1


class RaggedTensor:
    """Nested lists of numbers, with k2's interface. Gradients flow through `values`.

    `RaggedTensor(data, dtype=None, device=None)` takes nested lists, text such as
    `"[ [1 2] [3] ]"`, or a tensor of two or more axes. Whole numbers are int32 by default, and
    others float32. `RaggedTensor(shape, value)` keeps the 1-D tensor `value` itself as `values`.
    """

    def __init__(
        self,
        data: Any = None,
        dtype: torch.dtype | torch.Tensor | None = None,
        device: Device | None = None,
        *,
        shape: RaggedShape | None = None,
        value: torch.Tensor | None = None,
    ) -> None:
        if shape is not None or isinstance(data, RaggedShape):
            shape, values = data if shape is None else shape, dtype if value is None else value
            if not isinstance(shape, RaggedShape):
                raise TypeError(f"shape must be a RaggedShape, not {describe(shape)}")
            if not isinstance(values, torch.Tensor):
                raise TypeError(f"a shape needs a tensor of values, not {describe(values)}")
            if values.shape != (shape.numel(),):
                raise ValueError(
                    f"the values must have shape ({shape.numel()},), not {tuple(values.shape)}"
                )
            splits, values = shape._splits, values.to(device=device)
        elif dtype is not None and not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, not {describe(dtype)}")
        elif isinstance(data, torch.Tensor):
            if data.ndim < 2:
                raise ValueError(f"data must have at least two axes, but is {describe(data)}")
            splits = [
                np.arange(math.prod(data.shape[:axis]) + 1, dtype=np.int64) * data.shape[axis]
                for axis in range(1, data.ndim)
            ]
            values = data.reshape(-1).to(device=device, dtype=dtype)
        else:
            splits, items = flatten(parse_nested(data) if isinstance(data, str) else data)
            values = _numbers(items, dtype).to(device=device)
        self._shape, self._values = RaggedShape._make(splits, values.device), values

    @staticmethod
    def _from_splits(splits: Any, values: Any) -> RaggedTensor:
        """Two axes, from trusted row splits and a tensor or array."""
        tensor = values if torch.is_tensor(values) else torch.from_numpy(np.asarray(values))
        return RaggedTensor(RaggedShape._make([host(splits)]), tensor)

    @property
    def values(self) -> torch.Tensor:
        """All elements, in one axis. Writing into it changes this ragged tensor."""
        return self._values

    @property
    def shape(self) -> RaggedShape:
        return self._shape

    @property
    def dim0(self) -> int:
        return self._shape.dim0

    @property
    def num_axes(self) -> int:
        return self._shape.num_axes

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device

    @property
    def is_cuda(self) -> bool:
        return self._values.is_cuda

    @property
    def grad(self) -> torch.Tensor | None:
        return self._values.grad

    @property
    def requires_grad(self) -> bool:
        return self._values.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> RaggedTensor:
        self._values.requires_grad_(requires_grad)
        return self

    def numel(self) -> int:
        return len(self._values)

    def tot_size(self, axis: int) -> int:
        return self._shape.tot_size(axis)

    def tolist(self) -> list[Any]:
        return self._shape._nest(self._values.tolist())

    def to(
        self, device: Device | torch.dtype | None = None, dtype: torch.dtype | None = None
    ) -> RaggedTensor:
        """On another device or of another dtype; itself if nothing changes."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        values = self._values.to(device=device, dtype=dtype)
        return self if values is self._values else RaggedTensor(self._shape, values)

    def clone(self) -> RaggedTensor:
        return RaggedTensor(self._shape, self._values.clone())

    def detach(self) -> RaggedTensor:
        return RaggedTensor(self._shape, self._values.detach())

    def index(self, indexes: Any, axis: int = 0, need_value_indexes: bool = False) -> Any:
        """Choose items, as `RaggedShape.index` does; returns them and their old positions.

        Ragged `indexes` choose rows and group them as they are grouped themselves; then the
        result alone is returned.
        """
        if isinstance(indexes, RaggedTensor):
            chosen = self._rows(checked_index("indexes", indexes.values, self.dim0))
            return RaggedTensor(indexes.shape.compose(chosen.shape), chosen.values)
        shape, elements = self._shape._index(axis, indexes)
        result = RaggedTensor(shape, take(self._values, elements))
        return result, shape._tensor(elements) if need_value_indexes else None

    def _rows(self, chosen: np.ndarray) -> RaggedTensor:
        shape, elements = self._shape._select(0, chosen)
        return RaggedTensor(shape, take(self._values, elements))

    def arange(self, axis: int, begin: int, end: int) -> RaggedTensor:
        """Items `begin` to `end` of `axis`, as the rows of a tensor that shares these values."""
        size = self.tot_size(self._shape._axis(axis, 0, 1))
        if not 0 <= begin <= end <= size:
            raise ValueError(f"{begin=} and {end=} must be in order, from 0 to {size}")
        shape, elements = self._shape._range(axis, begin, end)
        return RaggedTensor(shape, self._values[elements])

    def remove_axis(self, axis: int) -> RaggedTensor:
        """Without `axis`, which cannot be the last: its lists are joined within their parents."""
        return RaggedTensor(self._shape.remove_axis(self._shape._axis(axis, 0, 1)), self._values)

    def remove_values_leq(self, cutoff: float) -> RaggedTensor:
        return self._without(self._values <= cutoff)

    def remove_values_eq(self, target: float) -> RaggedTensor:
        return self._without(self._values == target)

    def _without(self, dropped: torch.Tensor) -> RaggedTensor:
        kept = ~dropped.cpu().numpy()
        shape = RaggedShape._make([*self._shape._splits[:-1], splits_of(kept)[self._last]])
        return RaggedTensor(shape, take(self._values, np.flatnonzero(kept)))

    @property
    def _last(self) -> np.ndarray:
        return self._shape._splits[-1]

    def sum(self, initial_value: float = 0) -> torch.Tensor:
        """The sum of each innermost list."""
        return rows.total(self._last, self._values) + initial_value

    def logsumexp(self, initial_value: float = -math.inf) -> torch.Tensor:
        """The log-sum of each innermost list. Where it is -inf, its gradient is zero."""
        return rows.logsumexp(self._last, self._floats("logsumexp"), initial_value)

    def max(self, initial_value: float | None = None) -> torch.Tensor:
        """The largest of each innermost list and `initial_value`."""
        return take(self._values, *rows.extreme(self._last, self._values, initial_value, True))

    def min(self, initial_value: float | None = None) -> torch.Tensor:
        """The smallest of each innermost list and `initial_value`."""
        return take(self._values, *rows.extreme(self._last, self._values, initial_value, False))

    def argmax(self, initial_value: float | None = None) -> torch.Tensor:
        """Where in `values` each `max` last occurs; -1 if it is not in the list."""
        return self._shape._tensor(rows.extreme(self._last, self._values, initial_value, True)[0])

    def normalize(self, use_log: bool) -> RaggedTensor:
        """Each innermost list scaled to sum to one, or with `use_log` shifted to log-sum to 0."""
        values = rows.normalize(self._last, self._floats("normalize"), use_log)
        return RaggedTensor(self._shape, values)

    def _floats(self, action: str) -> torch.Tensor:
        if not self._values.is_floating_point():
            raise TypeError(f"{action} needs floating-point values, not {self.dtype}")
        return self._values

    def add(self, value: torch.Tensor, alpha: float = 1) -> RaggedTensor:
        """With `alpha * value[i]` added to each element of innermost list i."""
        count = len(self._last) - 1
        if not isinstance(value, torch.Tensor) or value.shape != (count,):
            raise ValueError(f"value must be a tensor of shape ({count},), not {describe(value)}")
        added = take(value.to(self.device), rows_of(self._last))
        return RaggedTensor(self._shape, self._values + alpha * added)

    def pad(self, mode: str, padding_value: float) -> torch.Tensor:
        """A matrix, padded with a "constant" or, in "replicate" mode, each row's last element."""
        replicate = choice("mode", mode, ("constant", "replicate")) == "replicate"
        if self.num_axes != 2:
            raise ValueError(f"pad needs two axes, not {self.num_axes}")
        positions = rows.padded_positions(self._last, replicate)
        return take(self._values, positions.ravel(), padding_value).reshape(positions.shape)

    def sort_(
        self, descending: bool = False, need_new2old_indexes: bool = False
    ) -> torch.Tensor | None:
        """Sort each innermost list, stably; on request, return each element's old position."""
        order = rows.sorted_order(self._last, self._values, descending)
        if self.requires_grad:
            self._values = take(self._values, order)
        else:
            self._values.copy_(take(self._values, order))
        return self._shape._tensor(order) if need_new2old_indexes else None

    def unique(
        self, need_num_repeats: bool = False, need_new2old_indexes: bool = False
    ) -> tuple[RaggedTensor, RaggedTensor | None, torch.Tensor | None]:
        """The first of each set of equal innermost lists that have the same parent.

        On request, also how often each occurred and which list it was.
        """
        if self.num_axes > 3:
            raise ValueError(f"unique needs two or three axes, not {self.num_axes}")
        groups = self._shape._splits[0] if self.num_axes == 3 else np.array([0, self.dim0])
        groups, kept, repeats = rows.distinct(groups, self._last, self._values)
        return (
            self.index(kept, self.num_axes - 2)[0],
            self._from_splits(groups, self._shape._tensor(repeats)) if need_num_repeats else None,
            self._shape._tensor(kept) if need_new2old_indexes else None,
        )

    @staticmethod
    def cat(srcs: Sequence[RaggedTensor], axis: int = 0) -> RaggedTensor:
        """Put the rows one after another (`axis=0`), or join those of equal number (`axis=1`)."""
        if axis not in (0, 1):
            raise ValueError(f"axis must be 0 or 1, not {axis!r}")
        if len(srcs) == 0:
            raise ValueError("srcs is empty")
        for i, src in enumerate(srcs):
            if not isinstance(src, RaggedTensor):
                raise TypeError(f"srcs[{i}] must be a RaggedTensor, not {describe(src)}")
            if src.num_axes != srcs[0].num_axes or (axis == 1 and src.dim0 != srcs[0].dim0):
                raise ValueError(
                    f"srcs[{i}] has {src.num_axes} axes and {src.dim0} rows, "
                    f"but srcs[0] has {srcs[0].num_axes} and {srcs[0].dim0}"
                )
        layers = zip(*(src._shape._splits for src in srcs), strict=True)
        splits = [splits_of(np.concatenate([np.diff(s) for s in layer])) for layer in layers]
        joined = RaggedTensor(RaggedShape._make(splits), torch.cat([src._values for src in srcs]))
        if axis == 0:
            return joined
        joined = joined._rows(np.arange(joined.dim0).reshape(len(srcs), -1).T.ravel())
        first, *rest = joined._shape._splits
        return RaggedTensor(RaggedShape._make([first[:: len(srcs)], *rest]), joined._values)

    def __getitem__(self, key: Any) -> Any:
        """One row, a slice of rows, or the rows that a tensor names."""
        if isinstance(key, slice):
            span = range(self.dim0)[key]
            if span.step == 1:
                return self.arange(0, span.start, span.start + len(span))
            return self._rows(host(span))
        if isinstance(key, list) or getattr(key, "ndim", 0) > 0:
            return self.index(key)[0]
        i = self._shape._row(key)
        row = self.arange(0, i, i + 1)
        return row._values if self.num_axes == 2 else row.remove_axis(0)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, RaggedTensor)
            and self._shape == other._shape
            and bool((self._values == other._values.to(self.device)).all())
        )

    def to_str_simple(self) -> str:
        """The same as `str`."""
        return repr(self)

    def __repr__(self) -> str:
        device = "" if self.device.type == "cpu" else f", device='{self.device}'"
        return f"RaggedTensor({self.tolist()}{device}, dtype={self.dtype})"

    def __getstate__(self) -> dict[str, Any]:
        splits = [self._shape.row_splits(axis) for axis in range(1, self.num_axes)]
        return {"version": _STATE_VERSION, "row_splits": splits, "values": storable(self._values)}

    def __setstate__(self, state: dict[str, Any] | tuple[Any, ...]) -> None:
        if isinstance(state, tuple):  # k2's: each axis's row splits and a name, then the values
            splits, values = state[:-1:2], state[-1]
        else:
            check_format("RaggedTensor", state, _STATE_VERSION)
            splits, values = state["row_splits"], state["values"]
        self.__dict__.update(RaggedTensor(from_row_splits(splits), values).__dict__)

    def __copy__(self) -> RaggedTensor:
        return RaggedTensor(self._shape, self._values)


def storable(value: Any) -> Any:
    """`value` without the history that cannot be copied.

    A leaf stays as it is, so that a parameter is still shared with its module in a copy.
    """
    if isinstance(value, torch.Tensor) and not value.is_leaf:
        return value.detach().clone().requires_grad_()
    return value


def _numbers(items: list[Any], dtype: torch.dtype | None) -> torch.Tensor:
    array = np.array(items) if items else np.zeros(0, np.int64)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"a ragged tensor holds numbers of up to 64 bits, not {describe(items)}")
    exact = torch.from_numpy(array)
    values = exact.to(dtype or (torch.float32 if exact.is_floating_point() else torch.int32))
    if not values.is_floating_point() and (values != exact).any():
        raise ValueError(f"{exact[values != exact][0].item()} does not fit {values.dtype}")
    return values
