"""Graphs as Graphviz drawings."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrloss._text import StrPath
from asrloss.fsa._attributes import OLDER_TABLES
from asrloss.fsa._storage import Storage

if TYPE_CHECKING:
    import graphviz

# A notebook draws any graph that ends a cell, and laying out a large one takes minutes.
_INLINE_ARCS = 300


def draw(fsa: Storage, filename: StrPath | None, title: str | None) -> graphviz.Digraph:
    try:
        import graphviz
    except ImportError as error:
        raise ImportError("drawing needs graphviz: pip install 'asrloss[draw]'") from error
    if fsa._is_vector:
        raise ValueError("a vector of graphs cannot be drawn; draw one of them, as in fsas[0]")

    def literal(text: object) -> str:
        # Graphviz would read <...> as HTML, &...; as an entity and a backslash as an escape.
        return graphviz.escape(str(text).replace("&", "&amp;"))

    drawing = graphviz.Digraph(graph_attr={"rankdir": "LR"}, node_attr={"shape": "circle"})
    if title is not None:
        drawing.attr(label=literal(title))
    arcs, last = fsa._arcs.tolist(), fsa.shape[0] - 1
    for state in sorted({0, last, *fsa._arcs[:, :2].flatten().tolist()}) if last >= 0 else ():
        shape = "doublecircle" if state == last else None
        drawing.node(str(state), shape=shape, style="bold" if state == 0 else None)
    outputs = fsa.aux_labels.tolist() if hasattr(fsa, "aux_labels") else [None] * len(arcs)
    symbols, aux_symbols = (
        fsa._notes.get(f"{side}_sym", fsa._notes.get(older)) for side, older in OLDER_TABLES.items()
    )
    for arc, output, score in zip(arcs, outputs, fsa.scores.tolist(), strict=True):
        text = _spell(arc[2], symbols)
        if output is not None:
            text += ":" + _spell(output, aux_symbols)
        drawing.edge(str(arc[0]), str(arc[1]), label=literal(f"{text}/{round(score, 2) + 0:g}"))

    if filename is not None:
        path = Path(filename)
        kind = path.suffix[1:].lower()
        if kind not in graphviz.FORMATS:
            raise ValueError(f"filename needs a suffix such as .svg, .png or .pdf, not {path}")
        path.write_bytes(drawing.source.encode() if kind == "gv" else drawing.pipe(format=kind))
    return drawing


def inline(fsa: Storage) -> str | None:
    """SVG for a notebook, or None where it should show the graph's `repr` instead."""
    if fsa._is_vector or fsa.num_arcs > _INLINE_ARCS:
        return None
    try:
        import graphviz
    except ImportError:
        return None
    try:
        return draw(fsa, None, None).pipe(format="svg", encoding="utf-8")
    except graphviz.ExecutableNotFound:
        return None


def _spell(label: int | list[int], symbols: Any) -> str:
    if isinstance(label, list):
        return " ".join(_spell(item, symbols) for item in label) or "ε"
    symbol = symbols[label] if symbols is not None and label in symbols else label
    return "ε" if symbol == "<eps>" else str(symbol)
