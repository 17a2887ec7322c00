"""Each workload's time between its floor and its peer, as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks._floors import floor
from benchmarks._options import Skipped
from benchmarks._speed import Result

# On a clear background, so every colour must stand out from both white and black.
_GREY, _BLUE, _ORANGE, _GREEN = "#7b828c", "#2f81f7", "#d9730d", "#2da44e"
_STYLES: dict[str, dict[str, Any]] = {
    "floor": {"marker": "|", "color": _GREY, "s": 110, "linewidths": 2},
    "asrloss, random": {"marker": "o", "color": _BLUE, "s": 40},
    "asrloss, peaky": {"marker": "o", "facecolors": "none", "edgecolors": _BLUE, "s": 110},
    "target": {"marker": "|", "color": _GREEN, "s": 300, "linewidths": 2},
    "PyTorch": {"marker": "D", "color": _ORANGE, "s": 32},
}
_SETTINGS: dict[Any, str] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _GREY),
    "svg.fonttype": "none",
    "svg.hashsalt": "asrloss",  # Without one, the file's ids change with every drawing.
}


def _points(results: Sequence[Result]) -> dict[str, dict[str, float]]:
    """Seconds by series and workload. All but our own are those of a workload's first result."""
    series: dict[str, dict[str, float]] = {name: {} for name in _STYLES}
    for result in results:
        name, target, seconds = result.workload.name, result.workload.target, result.seconds
        series[f"asrloss, {result.kind}"][name] = seconds["asrloss"]
        series["floor"].setdefault(name, max(floor(result)))
        series["target"].setdefault(name, target.ratio * seconds[target.peer])
        for peer in seconds.keys() & {"torch", "PyTorch loop"}:
            series["PyTorch"].setdefault(name, seconds[peer])
    return series


def draw(results: Sequence[Result], path: Path) -> None:
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise Skipped("it needs matplotlib") from None

    series = _points(results)
    names = list(series["floor"])
    with matplotlib.rc_context(_SETTINGS):
        figure = Figure(figsize=(8, 1.2 + 0.3 * len(names)), layout="constrained")
        axes = figure.add_subplot(xscale="log", frameon=False)
        for label, times in series.items():
            rows = [names.index(name) for name in times]
            axes.scatter([1e3 * t for t in times.values()], rows, label=label, **_STYLES[label])
        axes.set_yticks(range(len(names)), names)
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.set_xlabel("Milliseconds for forward and backward, on a log scale")
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.tick_params(which="both", length=0)
        axes.grid(color=_GREY, alpha=0.25)
        axes.set_axisbelow(True)
        figure.legend(loc="outside upper center", ncols=len(series), frameon=False)
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
