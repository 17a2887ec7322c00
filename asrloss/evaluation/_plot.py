"""A picture of an alignment."""

from collections.abc import Collection, Iterator, Sequence
from itertools import cycle, pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from asrloss.evaluation._formats import Place, Timed

PAGE_SECONDS = 10.0
_INCHES_PER_SECOND = 2.4
_VISIBLE = 0.02
_COLOURS = ("C0", "C1", "C2", "C3", "C4", "C8", "C5", "C9", "C6")  # Grey is the blank's.


def plot_alignment(
    title: str,
    place: Place,
    features: np.ndarray,
    posteriors: np.ndarray,
    gaps: Collection[int],
    words: Sequence[Timed],
    tokens: Sequence[Timed],
) -> Iterator[Figure]:
    """Word boundaries over the spectrogram, and below it the posteriors; a figure for each page.

    `features` (frames, filters) span the utterance. `posteriors` is (output frames, classes), and
    the classes in `gaps`, such as the blank, are drawn in grey.
    """
    origin = place.origin
    feature_edges = np.linspace(origin.start, origin.end, len(features) + 1)
    frame_edges = place.first + place.shift * np.arange(len(posteriors) + 1)
    pages = max(1, int(np.ceil((origin.end - origin.start) / PAGE_SECONDS)))
    for start, end in pairwise(np.linspace(origin.start, origin.end, pages + 1)):
        width = max(6.0, 1 + _INCHES_PER_SECOND * (end - start))
        figure = Figure((width, 5), layout="constrained")
        upper, lower = figure.subplots(2, sharex=True, height_ratios=(3, 2))
        figure.suptitle(title, parse_math=False)
        spectrogram, edges = _page(features, feature_edges, start, end)
        extent = edges[0], edges[-1], 0, features.shape[1]
        upper.imshow(spectrogram.T, "magma", origin="lower", aspect="auto", extent=extent)
        upper.set_ylabel("mel filter")
        _curves(lower, *_page(posteriors, frame_edges, start, end), gaps)
        lower.set(xlim=(start, end), xlabel="seconds")
        for word in words:
            if word.start < end and word.end > start:
                upper.axvline(word.start, color="cyan", linewidth=1)
                upper.axvline(word.end, color="cyan", linewidth=1, linestyle=":")
                lower.axvspan(word.start, word.end, color="0.93", zorder=0)
        _label(upper, words, start, end, 10)
        _label(lower, tokens, start, end, 7)
        yield figure


def _page(
    values: np.ndarray, edges: np.ndarray, start: float, end: float
) -> tuple[np.ndarray, np.ndarray]:
    first, last = np.searchsorted(edges, [start, end])
    first = max(0, first - 1)
    return values[first:last], edges[first : last + 1]


def _curves(axes: Axes, posteriors: np.ndarray, edges: np.ndarray, gaps: Collection[int]) -> None:
    visible, colours = posteriors > _VISIBLE, cycle(_COLOURS)
    # In order of appearance, so that neighbours differ in colour.
    for output in dict.fromkeys(np.nonzero(visible)[1].tolist()):
        if output in gaps:
            axes.stairs(posteriors[:, output], edges, baseline=None, color="0.6", linewidth=0.6)
        else:
            axes.stairs(posteriors[:, output], edges, color=next(colours), fill=True, alpha=0.7)
    axes.set(ylim=(0, 1.03), ylabel="posterior")


def _label(axes: Axes, items: Sequence[Timed], start: float, end: float, size: int) -> None:
    """Above the axes, on two lines in turn, so that close neighbours stay legible."""
    for i, item in enumerate(items):
        if start <= (middle := (item.start + item.end) / 2) < end:
            axes.annotate(
                item.label,
                (middle, 1),
                (0, 3 + 1.1 * size * (i % 2)),
                xycoords=axes.get_xaxis_transform(),
                textcoords="offset points",
                ha="center",
                fontsize=size,
                parse_math=False,
            )
