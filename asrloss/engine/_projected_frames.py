"""The frames of a `Projected`, whose logits are made a tile at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from asrloss.engine._derivative import learns, with_gradient, without_autocast
from asrloss.engine._devices import upload
from asrloss.engine._frames import Frames, Lengths, Scores
from asrloss.engine._log_sums import LogSums, read_logits, write_gradient
from asrloss.engine._projected import Projected
from asrloss.engine._runtime import kernels
from asrloss.engine._score import check_readable
from asrloss.engine._tiles import Hidden, TiledLayer, sum_dtype

# Logits of up to this many bytes are kept for the backward pass, which spares it a product in four.
_KEPT_BYTES = 2**27


def frames_of(scores: Scores, input_lengths: Lengths, batch_first: bool) -> Frames:
    """Of any scores that a criterion takes."""
    if isinstance(scores, Projected):
        return ProjectedFrames(scores, input_lengths, batch_first)
    return Frames(scores, input_lengths, batch_first)


class ProjectedFrames(Frames):
    """Its `scores` are made if they are read. `log_sums` and `visit_tiles` do without them."""

    def __init__(self, projected: Projected, input_lengths: Lengths, batch_first: bool) -> None:
        projected._check_unchanged()
        self._layer, hidden = projected._layer, projected.hidden
        if hidden.ndim == 2:
            hidden = hidden.unsqueeze(0 if batch_first else 1)
        self._shape = torch.Size((*hidden.shape[:2], projected.shape[-1]))
        # The checks need only the scores' shape, type and device.
        zero = hidden.new_zeros((), dtype=sum_dtype(self._layer.dtype))
        super().__init__(zero.expand(projected.shape), input_lengths, batch_first)
        del self.scores
        self._inputs: list[Any] = [hidden, self._layer.weight, self._layer.bias]
        for name, each in zip(("hidden", "layer", "layer"), self._inputs, strict=True):
            if each is not None:
                check_readable(name, each)
        has_grad = self._layer.learns and torch.is_grad_enabled()
        self._inputs = [
            x if x is None else (x if has_grad else x.detach()).to(self.place) for x in self._inputs
        ]

    @functools.cached_property
    def scores(self) -> Tensor:  # type: ignore[override]
        # The mode of the first reader must not bind the others.
        with torch.inference_mode(False), torch.enable_grad(), without_autocast(self.place):
            inputs: list[Any] = [x if x is None else x.to(self._layer.dtype) for x in self._inputs]
            return nn.functional.linear(*inputs).log_softmax(2, dtype=self.dtype)

    @property
    def shape(self) -> torch.Size:
        return self._shape

    def with_scores(self, scores: Tensor) -> Frames:
        frames = object.__new__(Frames)
        vars(frames).update(vars(self))
        return frames.with_scores(scores)

    def visit_tiles(self, visit: Callable[[Tensor, Tensor], None], lasting: bool = False) -> None:
        """With the flat indexes of used frames, and their (frames, C) logits; outside autograd.

        `visit` may keep the logits if they are `lasting`.
        """
        hidden, weight, bias = self._inputs
        with torch.no_grad(), without_autocast(self.place):
            layer = TiledLayer(weight, bias, self._layer.dtype)
            for tile, logits, _, _ in layer.tiles(self._indexes(), _units(hidden), (), lasting):
                visit(tile, logits)

    def log_sums(self, classes: Tensor) -> LogSums:
        """As the function of that name would give for the logits."""
        (*size, _), dtype, rows = self.shape, self._layer.dtype, self._indexes()
        table, count, is_batch_first = classes.flatten(0, 1), size[1], self.batch_first

        def classes_of(tile: Tensor) -> Tensor:
            return table[tile // count if is_batch_first else tile % count, None]

        kinds = (table.shape[1], self.dtype), (1, self.dtype), (1, torch.float64)
        picked, peaks, rests = found = [table.new_zeros(*size, k, dtype=t) for k, t in kinds]
        is_small = len(rows) * self.num_classes * dtype.itemsize <= _KEPT_BYTES
        keeps, kept = is_small and not kernels.budget and learns(*self._inputs), []

        def read(tile: Tensor, logits: Tensor) -> None:
            if keeps:
                kept.append(logits)
            parts = read_logits(logits[:, None], classes_of(tile))
            for whole, part in zip(found, parts, strict=True):
                whole.flatten(0, 1).index_copy_(0, tile, part[:, 0])

        def gradients(upstream: Sequence[Tensor], needed: Sequence[bool], *saved: Any) -> list[Any]:
            of_picked, of_rests = (each.flatten(0, 1)[:, None] for each in upstream)
            hidden, weight, bias, *known = saved

            def differentiate(tile: Tensor, logits: Tensor, out: Tensor) -> None:
                its = classes_of(tile), of_picked[tile], of_rests[tile]
                write_gradient(out[:, None], logits[:, None], *its)

            of_hidden = hidden.new_zeros(hidden.shape) if needed[0] else None
            units = _units(hidden, of_hidden)
            of_layer = TiledLayer(weight, bias, dtype).backward(
                rows, units, differentiate, needed[0], any(needed[1:]), known
            )
            return [
                of_hidden,
                *(g if n else None for g, n in zip(of_layer, needed[1:], strict=True)),
            ]

        self.visit_tiles(read, keeps)
        picked, rests = with_gradient((picked, rests), gradients, self._inputs, kept)
        return LogSums(picked, peaks, rests)

    def _indexes(self) -> Tensor:
        return self.once(_used_indexes)


def _used_indexes(frames: Frames) -> Tensor:
    return upload(frames.used().flatten().nonzero()[:, 0], frames.place)


def _units(hidden: Tensor, gradient: Any = None) -> Hidden:
    frames = hidden.flatten(0, 1)

    def of_frames(tile: Tensor) -> tuple[Tensor, Callable[[Tensor], None]]:
        def pull(its: Tensor) -> None:
            gradient.flatten(0, 1).index_copy_(0, tile, its.to(gradient.dtype))

        return frames.index_select(0, tile), pull

    return of_frames
