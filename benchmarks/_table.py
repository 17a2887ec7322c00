"""Markdown tables that line up on a terminal although they are printed a row at a time."""

from collections.abc import Iterable


class Table:
    def __init__(self, widths: dict[str, int]) -> None:
        self._widths = {title: max(width, len(title)) for title, width in widths.items()}

    def header(self) -> str:
        rule = self.row(*("-" * width for width in self._widths.values()))
        return f"{self.row(*self._widths)}\n{rule}"

    def row(self, *cells: str) -> str:
        pairs = zip(cells, self._widths.values(), strict=True)
        return f"| {' | '.join(cell.ljust(width) for cell, width in pairs)} |"


def figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def figures(values: Iterable[float], style: str) -> str:
    return ", ".join(format(value, style) for value in values)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
