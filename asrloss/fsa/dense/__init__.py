"""Graphs against a network's output: totals, lattices and k2's CTC loss."""
