"""The arcs' log weights when the joiner only adds, from a product of matrices.

With a and l the log softmax of `am` and of `lm`, and g the log of a unigram, class k weighs

    (1 - lm_scale - am_scale) (a[k] + l[k] - Z(l)) + lm_scale l[k] + am_scale (a[k] + g[k] - Z(g))

where Z(r) = log(exp(a) . exp(r)). If that product underflows in float32, or a log is too large for
float32 to hold its fraction, the call starts again in float64. The entries of Z that underflow
there too are computed in logs.

On the CPU, cpp/cpu/mixture.h does all that is in float32. The rest is in torch, where the backward
pass is written out, since autograd's would take twice as long.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from asrloss._arguments import real
from asrloss.engine._derivative import without_autocast
from asrloss.engine._score import check_readable
from asrloss.engine._tiles import add_columns, add_rows, sum_dtype, take, tile_elements
from asrloss.engine.transducers._grids import BLANK, TOKEN, Grids

_LOWEST_LOG = -100  # float32 rounds it by 4e-6


def dtype_of(lm: Tensor, am: Tensor) -> torch.dtype:
    """That of the results."""
    return sum_dtype(torch.promote_types(lm.dtype, am.dtype))


class Mixture:
    """Weighs the nodes of `grids`, or with `whole` their padding too. That waits for the device."""

    def __init__(self, grids: Grids, lm_scale: float, am_scale: float, whole: bool) -> None:
        self._grids, self._weighed = grids, grids.unbounded() if whole else grids
        self._lm_scale = real("lm_only_scale", lm_scale)
        self._am_scale = real("am_only_scale", am_scale)
        self._joined_scale = 1 - self._lm_scale - self._am_scale
        self._first = int(self._am_scale != 0)  # the row of position 0, after any unigram
        if min(self._lm_scale, self._am_scale, self._joined_scale) < 0:
            grids.model = grids.model._replace(is_normalised=False)

    def weights(
        self, lm: Tensor, am: Tensor, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """A table; the differentiable inputs that it came from; and what `gradients` also needs."""
        check_readable("am", am)
        check_readable("lm", lm)
        grids, dtype = self._grids, dtype or dtype_of(lm, am)
        table, tiny = grids.empty(*grids.shape), torch.finfo(dtype_of(lm, am)).tiny
        logits, rows = (each.to(grids.device).to(dtype) for each in (am, lm))
        is_native = self._is_native(logits)
        if self._am_scale or not is_native:
            with without_autocast(table.device):
                rows = self._rows(rows, tiny)
        if is_native:
            inputs = [each.resolve_neg().contiguous() for each in (logits, rows)]
            kept = [logits.new_empty(*logits.shape[:2], rows.shape[1])]
            if self._weighed.mix(table, self._fields(*inputs, *kept)):
                return table, inputs, kept
            return self.weights(lm, am, torch.float64)

        own, kept = self._own(rows), []
        is_padding = ~self._grids.masks()[0]
        for n, t, u in self._blocks(logits):
            with torch.no_grad(), without_autocast(table.device):
                parts = logits[n, :t], rows[n, : self._first + u], own[n, None, :u]
                found = self._weigh(table[n, :t, :u], n, is_padding[n, :t], *parts)
            if found is None:
                return self.weights(lm, am, torch.float64)
            kept += found
        return table, [logits, rows, own], kept

    def gradients(self, table: Tensor, scales: Tensor, *saved: Tensor) -> list[Tensor]:
        """The inputs', given that of the weights: `table` times (B,) `scales`."""
        if self._is_native(saved[0]):
            found = [each.new_empty(each.shape) for each in saved[:2]]
            table, *given = (each.contiguous() for each in (table, *saved))
            self._weighed.differentiate_mixture(self._fields(*given), [table, scales, *found])
            return found

        am, rows, own, *kept = saved
        found = [am.new_empty(am.shape), rows.new_zeros(rows.shape), own.new_zeros(own.shape)]
        scales = scales.to(am.dtype)[:, None, None]
        for k, (n, t, u) in enumerate(self._blocks(am)):
            blanks, tokens = (table[n, :t, :u, c].to(am.dtype) * scales[n] for c in (BLANK, TOKEN))
            found[2][n, :u, BLANK], found[2][n, :u, TOKEN] = blanks.sum(1), tokens.sum(1)
            to_am, to_rows = found[0][n, :t], found[1][n, : self._first + u]
            found[0][n, t:] = 0
            to_sums = (blanks + tokens).mul_(-self._joined_scale)
            of_frames = blanks.sum(2)
            if self._am_scale:
                to_unigram = -self._am_scale * (of_frames + tokens.sum(2))
                to_sums = torch.cat([to_unigram[:, :, None], to_sums], 2)
            of_am, of_rows, sums, low = kept[4 * k : 4 * k + 4]
            ratios = to_sums / sums
            # A constant added to a row of `am` changes no weight, so its softmax needs no term.
            torch.mul(ratios @ of_rows, of_am, out=to_am)
            torch.mul(ratios.mT @ of_am, of_rows, out=to_rows)
            add_columns(to_am, self._grids.tokens[n, :u], tokens.mul_(1 - self._lm_scale))
            to_am[:, :, self._grids.model.blank].add_(of_frames, alpha=1 - self._lm_scale)
            for (m, f, s), logits in _low_logits(am[n], rows[n], low):
                weights = to_sums[m, f, s, None]
                shares = (logits.softmax(1).nan_to_num_(0) * weights).where(weights != 0, 0)
                add_rows(found[0][n].flatten(0, 1), m * am.shape[1] + f, shares)
                add_rows(found[1][n].flatten(0, 1), m * rows.shape[1] + s, shares)
        return found

    def _is_native(self, am: Tensor) -> bool:
        return self._grids.is_on_host and am.dtype == torch.float32

    def _fields(self, am: Tensor, rows: Tensor, sums: Tensor) -> tuple[Any, ...]:
        bounds = _least_sum(am.dtype), _LOWEST_LOG
        return am.shape[2], am, rows, self._lm_scale, self._am_scale, *bounds, sums

    def _rows(self, lm: Tensor, tiny: float) -> Tensor:
        """Those of any g, and of l."""
        rows = lm.log_softmax(2)
        is_sound = ~rows[:, :, 0].isnan()
        if not is_sound.all():  # NaN in the padding would reach the gradients as 0 * NaN.
            is_real = self._grids.masks()[1][:, :, None]
            is_closed = _is_closed(lm) & is_real
            rows = lm.where((is_real & ~is_closed) | is_sound[:, :, None], 0).log_softmax(2)
            rows = rows.masked_fill(is_closed, -math.inf)
        if self._am_scale:
            shares = rows[is_sound].exp()
            unigram = (shares.sum(0) / max(1, len(shares)) + tiny).log().expand(len(rows), -1)
            if unigram.requires_grad:  # An utterance's NaN must not come back through it to all.
                unigram.register_hook(_without_nan_rows)
            rows = torch.cat([unigram[:, None], rows], 1)
        return rows

    def _own(self, rows: Tensor) -> Tensor:
        """Their (B, S + 1, 2) part of the weights."""
        tokens = self._grids.tokens
        classes = torch.stack([tokens[:, -1:].expand_as(tokens), tokens], 2)
        own = take(rows[:, self._first :].flatten(0, 1), classes.flatten(0, 1)).view_as(classes)
        own = _times(1 - self._am_scale, own)
        if self._am_scale:
            own = own + self._am_scale * take(rows[:, 0], classes.flatten(1)).view_as(classes)
        return own

    def _weigh(
        self, table: Tensor, n: slice, is_padding: Tensor, am: Tensor, rows: Tensor, own: Tensor
    ) -> list[Tensor] | None:
        """None if it needs float64."""
        logs, of_rows, blank = am.log_softmax(2), rows.exp(), self._grids.model.blank
        classes = self._grids.tokens[n, None, : table.shape[2]].expand(table.shape[:3])
        least = _least_sum(am.dtype)

        def read() -> tuple[Tensor, Tensor, Tensor, bool]:
            of_am, picked = logs.exp(), logs.gather(2, classes)
            sums = of_am @ of_rows.mT
            if not sums.numel():
                return of_am, picked, sums, True
            lowest = torch.stack([x.amin() for x in (picked, logs[:, :, blank], own)]).amin()
            return of_am, picked, sums, bool((sums.amin() >= least) & (lowest >= _LOWEST_LOG))

        of_am, picked, sums, is_plain = read()
        if not is_plain:
            is_unsound = logs[:, :, :1].isnan() & is_padding[:, :, None]
            logs.masked_fill_(_is_closed(am), -math.inf).masked_fill_(is_unsound, 0)
            of_am, picked, sums, is_plain = read()
        if not is_plain and am.dtype != torch.float64:
            return None
        low = classes.new_empty(0, 3) if is_plain else (sums < least).nonzero()
        normalisers = sums.log()
        for nodes, logits in _low_logits(am, rows, low):
            # Where no class is left, each arc has its -inf from a or l.
            normalisers[nodes], sums[nodes] = logits.logsumexp(1).nan_to_num_(neginf=0), math.inf

        shared = normalisers[:, :, self._first :].mul_(-self._joined_scale)
        if self._am_scale:
            shared.sub_(normalisers[:, :, :1], alpha=self._am_scale)
        scale = 1 - self._lm_scale
        own = own.movedim(3, 0).contiguous()
        table[..., TOKEN] = _times(scale, picked).add_(shared).add_(own[TOKEN])
        table[..., BLANK] = shared.add_(_times(scale, logs[:, :, blank, None])).add_(own[BLANK])
        return [of_am, of_rows, sums, low]

    def _blocks(self, am: Tensor) -> Iterator[tuple[slice, int, int]]:
        """Utterances, with their most frames and positions. Each block is about a tile."""
        count, frames, _, _ = self._grids.shape
        step = max(1, tile_elements(am.device) // max(1, frames * am.shape[2]))
        for first in range(0, count, step):
            its = self._weighed.bounds[first:][:step]
            yield slice(first, first + step), max(b[3] for b in its), max(b[2] for b in its) + 1


def _least_sum(dtype: torch.dtype) -> float:
    """Beside this, what a product loses to underflow is nothing."""
    return torch.finfo(dtype).tiny ** 0.7


def _times(scale: float, logs: Tensor) -> Tensor:
    """A scale of 0 must not meet -inf."""
    return scale * (logs if scale else logs.nan_to_num(math.nan))


def _is_closed(logits: Tensor) -> Tensor:
    """Which rows are all -inf, and so on no path."""
    return logits.detach().amax(-1, keepdim=True) == -math.inf


def _without_nan_rows(gradient: Tensor | None) -> Tensor | None:
    return gradient if gradient is None else gradient.masked_fill(gradient.isnan().any(1, True), 0)


def _low_logits(am: Tensor, rows: Tensor, low: Tensor) -> Iterator[tuple[Any, Tensor]]:
    """Tiles of the (n, t, row) in `low`, with their a + r."""
    for tile in low.split(math.ceil(tile_elements(am.device) / am.shape[2])) if len(low) else ():
        n, t, s = tile.T
        logs = am[n, t].log_softmax(1)  # NaN here is from a closed frame, or from the padding.
        yield (n, t, s), logs.masked_fill_(logs.isnan(), -math.inf) + rows[n, s]
