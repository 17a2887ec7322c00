"""An output layer on chosen rows, a tile at a time, so that its outputs never exist whole.

The products are torch's. The backward pass computes a tile again, and multiplies its gradient
straight into those of the layer and of the hidden units.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from asrloss._arguments import instance
from asrloss.engine._derivative import is_autocasting
from asrloss.engine._spares import borrow

# Of the widest tensor of a tile: it stays near a CPU's cache, and keeps a GPU busy.
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**19, 2**25
# Or reading the layer's weight would take much of the product's time. A tile has twice as many if
# its layer is at most so wide.
_LEAST_ROWS, _MODEST_WIDTH = 512, 8192
_HOOKS = {
    "_forward_hooks": "forward hooks",
    "_forward_pre_hooks": "forward pre-hooks",
    "_backward_hooks": "backward hooks",
    "_backward_pre_hooks": "backward pre-hooks",
}

# From the indexes of a tile's rows: their hidden units, and what takes the gradient of those.
# Both are valid until the next call, and the second may overwrite its argument.
Hidden = Callable[[Tensor], tuple[Tensor, Callable[[Tensor], None]]]


class Layer(NamedTuple):
    """A linear layer as a call would have found it, at the place where its outputs are named."""

    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # of the outputs
    learns: bool

    @classmethod
    def of(cls, layer: Any, hidden: torch.dtype) -> "Layer":
        """It must do nothing but multiply and add, since it will never be called."""
        instance("layer", layer, nn.Linear, "a torch.nn.Linear")
        for name, kind in _HOOKS.items():
            if getattr(layer, name):
                _refuse(kind)
        for name in ("forward", "__call__", "_call_impl"):
            if name in vars(layer) or getattr(type(layer), name) is not getattr(nn.Linear, name):
                _refuse(f"a {name} of its own")
        weight, bias = layer.weight, layer.bias
        # DistributedDataParallel finds a parameter in use only behind a field that is not a leaf.
        with torch.enable_grad():
            weight, bias = weight.view_as(weight), bias if bias is None else bias.view_as(bias)
        return cls(weight, bias, _product_dtype(hidden, weight), torch.is_grad_enabled())


def _refuse(extra: str) -> NoReturn:
    raise TypeError(
        f"layer has {extra}, but only its weight and bias would be read; pass a plain "
        "torch.nn.Linear, or else the logits"
    )


def _product_dtype(hidden: torch.dtype, weight: Tensor) -> torch.dtype:
    """The type in which the layer itself would multiply here."""
    if is_autocasting(weight.device) and torch.float64 not in (hidden, weight.dtype):
        return torch.get_autocast_dtype(weight.device.type)
    if hidden != weight.dtype:
        raise TypeError(f"the layer is {weight.dtype}, but its input is {hidden}")
    return hidden


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def tile_elements(device: torch.device) -> int:
    return _CPU_ELEMENTS if device.type == "cpu" else _GPU_ELEMENTS


def _scatters_in_order(tensor: Tensor) -> bool:
    """On the CPU, scatters add in a fixed order and `index_put_` does not. A GPU is the reverse."""
    return tensor.is_cpu


def add_rows(total: Tensor, index: Tensor, rows: Tensor) -> None:
    """total[index] += rows, in a fixed order."""
    if _scatters_in_order(total):
        total.index_add_(0, index, rows)
    else:
        total.index_put_((index,), rows, accumulate=True)


def add_columns(total: Tensor, index: Tensor, columns: Tensor) -> None:
    """total[n, :, index[n]] += columns[n] for each n, in a fixed order."""
    if _scatters_in_order(total):
        total.scatter_add_(2, index[:, None].expand_as(columns), columns)
    else:
        total.mT.index_put_(_with_batch(index), columns.mT, accumulate=True)


def take(values: Tensor, index: Tensor) -> Tensor:
    """values[n, index[n]] for each n. Its backward pass adds in a fixed order."""
    if not _scatters_in_order(values):
        return values[_with_batch(index)]
    rest = values.shape[2:]
    return values.gather(1, index.view(*index.shape, *[1] * len(rest)).expand(-1, -1, *rest))


def _with_batch(index: Tensor) -> tuple[Tensor, Tensor]:
    return torch.arange(len(index), device=index.device)[:, None], index


class Buffers:
    """Tensors that each tile uses again. Page faults in fresh ones would cost as much as a pass."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: dict[str, Tensor] = {}

    def __call__(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        size = torch.Size(shape).numel()
        if name not in self._held or len(self._held[name]) < size:
            self._held[name] = torch.empty(size, dtype=dtype, device=self._device)
        return self._held[name][:size].view(shape)


class TiledLayer:
    """For one pass, outside autograd and autocast."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight = weight.to(dtype)
        self.bias = self.weight.new_zeros(len(weight)) if bias is None else bias.to(dtype)
        width = max(weight.shape)
        least = _LEAST_ROWS * (2 if width <= _MODEST_WIDTH else 1)
        self._rows = max(least, tile_elements(weight.device) // width)
        self._buffers = Buffers(weight.device)

    def tiles(
        self, indexes: Tensor, hidden: Hidden, known: Sequence[Tensor] = (), lasting: bool = False
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Any]]:
        """Each tile's indexes, (rows, C) logits, hidden units, and what takes their gradient.

        `known` has the logits of the first tiles, from an earlier pass over the same indexes.
        Unless they are known or `lasting`, each tile's logits overwrite those before.
        """
        if not len(indexes):
            return
        for k, tile in enumerate(indexes.tensor_split(-(-len(indexes) // self._rows))):
            units, pull = hidden(tile)
            units = units.to(self.weight.dtype)
            if k < len(known):
                logits = known[k]
            else:
                logits = self._outputs(tile, lasting)
                torch.addmm(self.bias, units, self.weight.T, out=logits)
            yield tile, logits, units, pull

    def backward(
        self,
        indexes: Tensor,
        hidden: Hidden,
        differentiate: Callable[[Tensor, Tensor, Tensor], None],
        of_hidden: bool,
        of_layer: bool,
        known: Sequence[Tensor] = (),
    ) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The gradients of the weight and bias, summed in float32 or better.

        `differentiate(indexes, logits, out)` writes a tile's gradient. `out` may be the logits.
        """
        weight, wide = self.weight, sum_dtype(self.weight.dtype)
        if of_layer:
            of_weight = weight.new_zeros(weight.shape, dtype=wide)
            of_bias = weight.new_zeros(len(weight), dtype=torch.float64)
        for tile, logits, units, pull in self.tiles(indexes, hidden, known):
            differentiate(tile, logits, gradient := self._outputs(tile))
            if of_layer:
                of_bias += gradient.sum(0, dtype=wide)
                if wide == weight.dtype:
                    of_weight.addmm_(gradient.T, units)
                else:
                    of_weight += gradient.T @ units
            if of_hidden:
                pull(
                    torch.mm(gradient, weight, out=self._buffers("back", units.dtype, *units.shape))
                )
        return (of_weight, of_bias) if of_layer else (None, None)

    def _outputs(self, tile: Tensor, lasting: bool = False) -> Tensor:
        shape, weight = (len(tile), len(self.weight)), self.weight
        if not lasting:
            return self._buffers("outputs", weight.dtype, *shape)
        if weight.is_cpu:
            return borrow(shape, weight.dtype, self._rows * len(weight))
        return weight.new_empty(shape)
