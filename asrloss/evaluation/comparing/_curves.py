"""Curves over the epochs, as images that an HTML page can hold in itself.

No name of a run enters a plot, where it would be read as mathematics: the page has the key.
"""

import base64
import io
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from asrloss.evaluation.comparing._runs import Epoch, Run

# Okabe and Ito's colours, which stay apart for colour-blind readers. Dashes and markers differ too,
# so that a curve which lies on another leaves it in sight.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ((), (5, 2), (1, 1.5), (5, 1.5, 1, 1.5), (2, 3), (8, 3))
_MARKERS = "osv^Dx"

_CURVES: dict[str, Callable[[Epoch], float | None]] = {
    "Dev token errors (%)": lambda epoch: epoch.dev.ter if epoch.dev else None,
    "Train objective per frame": lambda epoch: epoch.objective,
    "Dev objective per frame": lambda epoch: epoch.dev.objective if epoch.dev else None,
}


def styles() -> Iterator[tuple[str, tuple[float, ...], str]]:
    """The colour, the dashes and the marker of each run in turn."""
    return zip(cycle(_COLOURS), cycle(_DASHES), cycle(_MARKERS))


def curves(runs: Sequence[Run]) -> dict[str, str]:
    """By title, the data URL of each plot that has something to show."""
    images = {}
    for title, read in _CURVES.items():
        values = [[(epoch.epoch, read(epoch)) for epoch in run.epochs] for run in runs]
        lines = [{x: y for x, y in line if y is not None and math.isfinite(y)} for line in values]
        if any(lines):
            images[title] = _plot(lines)
    return images


def _plot(lines: list[dict[int, float]]) -> str:
    figure = Figure(figsize=(4, 3.2), layout="constrained")
    axes = figure.subplots()
    for line, (colour, dashes, marker) in zip(lines, styles(), strict=False):
        points = list(line), list(line.values())
        axes.plot(*points, color=colour, dashes=dashes, marker=marker, ms=3, mfc="none")
    values = [value for line in lines for value in line.values()]
    # Most of the fall comes in the first epochs; a log scale leaves room for the rest.
    if 0 < 3 * min(values) < max(values):
        axes.set_yscale("log")
        steps = (1, 2, 5) if max(values) < 1000 * min(values) else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=steps))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("epoch")
    axes.grid(color="#e4e4e4")
    axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "asrloss"}):  # The same runs, the same bytes.
        figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
