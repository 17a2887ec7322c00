"""Graphs and symbol tables as text, drawings and saved files."""
