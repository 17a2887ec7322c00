"""A transducer's totals from a `Joint`, whose logits are computed only where they matter.

A lattice starts with a ceiling in place of each weight, and its most occupied nodes then get their
true weights, round after round. Its total Z' is never below the true one, Z. If the nodes that
still have ceilings have the occupancy e in all, the paths that avoid them weigh at least
(1 - e) Z', and those have their true weights. So (1 - e) Z' <= Z <= Z'.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from asrloss.engine._derivative import learns, with_gradient, without_autocast
from asrloss.engine._score import check_readable
from asrloss.engine._tiles import TiledLayer
from asrloss.engine.transducers._ceilings import ceilings
from asrloss.engine.transducers._grids import BLANK, TOKEN, Grids, Sweep
from asrloss.engine.transducers._joint import Joint, Units
from asrloss.engine.transducers._logits import Scores

# The most occupancy, for each utterance, that the forward and the backward pass leave out.
FORWARD_SLACK, BACKWARD_SLACK = 1e-7, 1e-6
# What each round leaves, as a part of that. True weights are lower, so the rest gain occupancy.
_MARGINS = (1e-1, 1e-2, 1e-4, 1e-8)
_LEAST_POSITIONS = 6  # in a frame, on average. The ceilings cost as much as two.


def score_joint(grids: Grids, joint: Joint) -> Scores:
    inputs, noise = _tensors(grids, joint)
    form = joint._layer.dtype, joint.activation, joint.dropout
    wants = joint._layer.learns and learns(*inputs)
    skips = form[0] != torch.float64
    with torch.no_grad(), without_autocast(grids.device):
        lattice = _Lattice(grids, *_parts(*form, *inputs, *noise))
        frames = sum(bounds[3] for bounds in grids.bounds)
        if skips and grids.num_nodes > _LEAST_POSITIONS * frames:
            totals, codes, occupancies = lattice.sweep_enough()
        else:
            totals, codes, occupancies = grids.sweep(lattice.all_weights(), wants)
        if not wants:
            return Scores(totals, codes, lattice.computed, 0)
        visits = _visits(occupancies)
        nodes = _indexes(_all_but(visits, BACKWARD_SLACK) if skips else visits != 0)

    def gradients(scales: Tensor, needed: Sequence[bool], *saved: Any) -> list[Tensor | None]:
        *tensors, nodes, table = saved
        units, layer = _parts(*form, *tensors)

        def differentiate(tile: Tensor, logits: Tensor, out: Tensor) -> None:
            grids.differentiate(out, logits, tile, table, scales)

        of_hidden, of_layer = any(needed[:2]), any(needed[2:])
        found: list[Any] = units.start_gradients() if of_hidden else [None, None]
        found = [*found, *layer.backward(nodes, units.of_nodes, differentiate, of_hidden, of_layer)]
        return [
            g.to(x.dtype) if n else None for g, x, n in zip(found, tensors, needed, strict=False)
        ]

    kept = *noise, nodes, grids.emphasised(occupancies)
    totals = with_gradient(totals.clone(), gradients, inputs, kept)
    return Scores(totals, codes, lattice.computed, len(nodes))


@torch.no_grad()
def joint_weights(grids: Grids, joint: Joint) -> Tensor:
    """The true weights of all nodes."""
    inputs, noise = _tensors(grids, joint)
    form = joint._layer.dtype, joint.activation, joint.dropout
    with without_autocast(grids.device):
        return _Lattice(grids, *_parts(*form, *inputs, *noise)).all_weights()


def _tensors(grids: Grids, joint: Joint) -> tuple[list[Any], list[Any]]:
    given = joint.encoder_out, joint.predictor_out, *joint._layer[:2], *joint._noise
    for name, each in zip(("encoder_out", "predictor_out", "layer", "layer"), given, strict=False):
        if each is not None:
            check_readable(name, each)
    tensors = [each if each is None else each.to(grids.device) for each in given]
    return tensors[:4], tensors[4:]


def _parts(
    dtype: torch.dtype, activation: str, dropout: float, *tensors: Any
) -> tuple[Units, TiledLayer]:
    encoder, predictor, weight, bias, *noise = tensors
    units = Units(encoder, predictor, activation, dropout, tuple(noise))
    return units, TiledLayer(weight, bias, dtype)


class _Lattice:
    """Masks of nodes are (N, T * (U + 1))."""

    def __init__(self, grids: Grids, units: Units, layer: TiledLayer) -> None:
        self._grids, self._units, self._layer = grids, units, layer
        frames, positions = grids.masks()
        self._real = (frames[:, :, None] & positions[:, None]).flatten(1)
        self.computed = 0

    def all_weights(self) -> Tensor:
        weights = self._grids.empty_weights()
        self._compute(weights, self._real)
        return weights

    def sweep_enough(self) -> Sweep:
        """Each round waits once for the device."""
        weights, pending = ceilings(self._grids, self._units, self._layer), self._real.clone()
        for margin in (*_MARGINS, None):
            sweep = self._grids.sweep(weights, True)
            visits = _visits(sweep.occupancies).mul_(pending)
            # Ceilings prove nothing about NaN, and would hide it in an utterance with no path.
            is_odd = ~sweep.totals.isfinite()[:, None]
            wanted = pending & (visits.sum(1, keepdim=True) > FORWARD_SLACK)
            if margin is not None:
                wanted &= _all_but(visits, FORWARD_SLACK * margin)
            wanted |= pending & is_odd
            if not self._compute(weights, wanted):
                return sweep
            pending ^= wanted
        return self._grids.sweep(weights, True)

    def _compute(self, weights: Tensor, mask: Tensor) -> int:
        nodes = _indexes(mask)
        for tile, logits, _, _ in self._layer.tiles(nodes, self._units.of_nodes):
            self._grids.weigh(weights, logits, tile)
        self.computed += len(nodes)
        return len(nodes)


def _indexes(mask: Tensor) -> Tensor:
    return mask.flatten().nonzero()[:, 0].contiguous()


def _visits(occupancies: Tensor) -> Tensor:
    return (occupancies[..., BLANK] + occupancies[..., TOKEN]).flatten(1).float()


def _all_but(visits: Tensor, slack: float) -> Tensor:
    """Leaves out each utterance's least visited nodes, as long as they add up to `slack` at most.

    In place of a sort, nodes are counted by their leading bits, four bins to an octave, and each
    counts as the top of its bin. Zero is in the lowest bin, and NaN in the highest.
    """
    lowest, highest = (127 - 100) * 4, 127 * 4
    bins = (visits.view(torch.int32) & 0x7FFFFFFF) >> 21
    bins = bins.clamp_(lowest, highest).sub_(lowest).long()
    counts = bins.new_zeros(len(bins), highest - lowest + 1)
    counts.scatter_add_(1, bins, bins.new_ones(()).expand_as(bins))
    tops = torch.arange(lowest + 1, highest + 2, dtype=torch.int32, device=visits.device) << 21
    # A GPU has a deterministic running sum only for integers.
    parts = (counts * tops.view(torch.float32) / slack).clamp_(max=2).mul_(2**30).ceil_().long()
    return bins >= (parts.cumsum(1) <= 2**30).sum(1, keepdim=True)
