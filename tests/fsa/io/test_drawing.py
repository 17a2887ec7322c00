"""Graphs drawn by Graphviz."""

import re
import shutil
import sys
from xml.etree import ElementTree

import graphviz
import pytest
from small_graphs import TRANSDUCER

import asrloss.fsa as k2
from asrloss.fsa import Fsa, SymbolTable


def test_drawing(tmp_path):
    fsa = Fsa.from_str("0 1 1 [ 1 9 ] 0.5\n0 1 0 [ ] -0.001\n1 2 -1 [ -1 ] -inf\n2")
    fsa.labels_sym, fsa.aux_labels_sym = SymbolTable.from_str("a 1"), SymbolTable.from_str("A 1")
    source = fsa.draw(tmp_path / "graph.gv", title="L").source
    assert source == k2.to_dot(fsa, "L").source == (tmp_path / "graph.gv").read_text("utf-8")
    edges = re.findall(r'(\d) -> (\d) \[label="(.*)"\]', source)
    assert edges == [("0", "1", "a:A 9/0.5"), ("0", "1", "ε:ε/0"), ("1", "2", "-1:-1/-inf")]
    assert "2 [shape=doublecircle]" in source
    with pytest.raises(ValueError, match="suffix"):
        fsa.draw(tmp_path / "graph")
    with pytest.raises(ValueError, match=r"fsas\[0\]"):
        k2.create_fsa_vec([fsa]).draw()


AWKWARD = {"<b>": "<b>", 'a"b': r"a\"b", "\\N\\": r"\\N\\", '\\"': r"\\\"", "&lt;": "&amp;lt;"}


def drawn_with(text):
    fsa = Fsa.from_str("0 1 1 0\n2")
    fsa.labels_sym = SymbolTable.from_str(f"{text} 1")
    return fsa.draw(title=text)


@pytest.mark.parametrize("text", AWKWARD)
def test_symbols_and_titles_are_quoted(text):
    source = drawn_with(text).source
    assert f'label="{AWKWARD[text]}"\n' in source
    assert f'[label="{AWKWARD[text]}/0"]' in source


@pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz's programs are absent")
@pytest.mark.parametrize("text", AWKWARD)
def test_symbols_and_titles_are_shown_as_written(text):
    picture = ElementTree.fromstring(drawn_with(text).pipe(format="svg"))
    shown = {element.text for element in picture.findall(".//{*}text")}
    assert shown == {text, f"{text}/0", "0", "1", "2"}


def test_notebooks(monkeypatch):
    fsa = Fsa.from_str(TRANSDUCER)
    monkeypatch.setenv("PATH", "")
    assert fsa._repr_svg_() is None
    monkeypatch.setattr(graphviz.Digraph, "pipe", lambda self, format, encoding: format)
    assert fsa._repr_svg_() == "svg"
    assert Fsa.from_str("0 1 -1\n" * 301 + "1")._repr_svg_() is None
    monkeypatch.setitem(sys.modules, "graphviz", None)
    assert fsa._repr_svg_() is None
    with pytest.raises(ImportError, match=r"asrloss\[draw\]"):
        fsa.draw()
