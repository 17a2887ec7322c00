"""A convolution whose kernels are the CTC graphs of a lexicon's entries."""

import itertools
import math
from collections.abc import Sequence

import torch

from asrloss._arguments import choice, describe, integer
from asrloss._module import StoredModule, derived
from asrloss.engine._eager import eager
from asrloss.engine._frames import Frames
from asrloss.engine._runtime import native
from asrloss.engine._score import LOG, TROPICAL
from asrloss.engine._windows import Windows, window_totals

_SCALE_POWERS = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}


class ConvTransduce1d(StoredModule):
    """A layer from (N, T, C) scores of units to (N, ceil(T / stride), entries) scores of entries.

        output[t, e] = log sum over the CTC alignments a of entry e to window t of exp score(a)

    It is from Hannun et al., 2020. Time is padded with zeros, by half the kernel on each side.

    Args:
        lexicon: each entry's units, as input classes.
        kernel_size: the frames of a window; odd, and enough for every entry.
        stride: the frames from one window to the next.
        blank: the blank's class.
        blank_optional: if not, a blank must follow each unit.
        learn_params: give each arc a score in the parameter `kernel_params`, zero at first.
        scale: divide the totals by 1 ("none"), or by the kernel's size ("linear") or its root
            ("sqrt").
        normalize: "none"; "pre", for a `log_softmax` of the padded input and an `exp` of the
            output; or "post", for a softmax over the entries.
        viterbi: take the best path's score instead of the sum over paths.
        spike: let each unit last one frame only.

    Example:
        >>> layer = asrloss.ConvTransduce1d([[0], [0, 1], [2, 2]], kernel_size=5, stride=2, blank=3)
        >>> layer(torch.randn(8, 41, 4)).shape
        torch.Size([8, 21, 3])
    """

    kernel_params: torch.nn.Parameter | None

    def __init__(
        self,
        lexicon: Sequence[Sequence[int]],
        kernel_size: int,
        stride: int,
        blank: int,
        blank_optional: bool = True,
        learn_params: bool = False,
        scale: str = "none",
        normalize: str = "none",
        viterbi: bool = False,
        spike: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size = integer("kernel_size", kernel_size, least=1)
        self.stride = integer("stride", stride, least=1)
        self.scale, self.normalize = scale, normalize
        self.viterbi = bool(viterbi)
        self._blank = integer("blank", blank)
        self._blank_optional, self._spike = bool(blank_optional), bool(spike)
        self._learns = bool(learn_params)
        if isinstance(lexicon, str | bytes) or not isinstance(lexicon, Sequence):
            raise TypeError(f"lexicon must be a list of lists of classes, not {describe(lexicon)}")
        if not lexicon:
            raise ValueError("lexicon is empty")
        self._entries = [self._entry(i, units) for i, units in enumerate(lexicon)]
        self._check_options()
        self._columns = 1 + max(itertools.chain([self._blank], *self._entries))
        self.register_parameter("kernel_params", None)
        if learn_params:
            self.kernel_params = torch.nn.Parameter(torch.zeros(sum(self._kernels()[1])))

    def _entry(self, index: int, entry: Sequence[int]) -> list[int]:
        if not hasattr(entry, "__len__"):
            raise TypeError(f"lexicon[{index}] must be a list of classes, not {describe(entry)}")
        units = [integer(f"each unit of lexicon[{index}]", unit) for unit in entry]
        if self._blank in units:
            raise ValueError(f"lexicon[{index}] holds {self._blank}, which is the blank")
        return units

    def _check_options(self) -> None:
        """Each call checks too, since the attributes may have been set in between."""
        if integer("kernel_size", self.kernel_size, least=1) % 2 == 0:
            raise ValueError(f"kernel_size must be odd, not {self.kernel_size}")
        integer("stride", self.stride, least=1)
        choice("scale", self.scale, _SCALE_POWERS)
        choice("normalize", self.normalize, ("none", "pre", "post"))
        self._check_entries_fit(self.kernel_size)

    @derived
    def _check_entries_fit(self, kernel_size: int) -> None:
        for index, units in enumerate(self._entries):
            repeats = sum(a == b for a, b in itertools.pairwise(units))
            needed = len(units) + (repeats if self._blank_optional else len(units))
            if needed > kernel_size:
                raise ValueError(
                    f"kernel_size is {kernel_size}, but lexicon[{index}], {units}, needs "
                    f"{needed} frames"
                )

    @derived
    def _classes(self) -> list[int]:
        """Those that the entries read. The graphs are given no others."""
        return sorted({self._blank, *itertools.chain(*self._entries)})

    @derived
    def _kernels(self) -> tuple[list[native.GraphBatch], list[int]]:
        """The entries' graphs, and how many parameters each takes."""
        places = {each: place for place, each in enumerate(self._classes())}
        options = places[self._blank], self._blank_optional, self._spike, self._learns
        built = [native.window_graph([places[u] for u in each], *options) for each in self._entries]
        return [graph for graph, _ in built], [size for _, size in built]

    @eager
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """The result is float32, or float64 for float64 `inputs`."""
        if not isinstance(inputs, torch.Tensor) or not inputs.is_floating_point():
            raise TypeError(f"inputs must be a floating-point tensor, not {describe(inputs)}")
        if inputs.ndim != 3 or inputs.shape[2] < self._columns:
            raise ValueError(
                f"inputs must be (N, T, C) with C at least {self._columns}, "
                f"not of shape {tuple(inputs.shape)}"
            )
        self._check_options()
        dtype, half = torch.promote_types(inputs.dtype, torch.float32), self.kernel_size // 2
        padded = torch.nn.functional.pad(inputs.to(dtype), (0, 0, half, half))
        if self.normalize == "pre":
            padded = _log_softmax(padded)
        frames, semiring = Frames(padded, None, batch_first=True), TROPICAL if self.viterbi else LOG
        if len(classes := self._classes()) < frames.num_classes:
            narrow = frames.scores.index_select(2, frames.upload(classes, torch.int64))
            frames = frames.with_scores(narrow)
        windows = Windows(*self._kernels(), self.kernel_size, self.stride)
        outputs = window_totals(frames, windows, self.kernel_params, semiring)
        if self.scale != "none":
            outputs = outputs / self.kernel_size ** _SCALE_POWERS[self.scale]
        if self.normalize != "none":
            outputs = (outputs if self.normalize == "pre" else _log_softmax(outputs)).exp()
        return frames.deliver(outputs).contiguous()

    def extra_repr(self) -> str:
        return (
            f"{len(self._entries)} entries, kernel_size={self.kernel_size}, stride={self.stride}, "
            f"blank={self._blank}, scale={self.scale!r}, normalize={self.normalize!r}"
        )


def _log_softmax(values: torch.Tensor) -> torch.Tensor:
    """A row that is all -inf stays so, where torch would make it NaN."""
    masked = values.isneginf().all(2, keepdim=True)
    return values.masked_fill(masked, 0).log_softmax(2).masked_fill(masked, -math.inf)
