"""Gradient checking, and the self-check behind `asrloss check`."""
