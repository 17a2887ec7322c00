"""Exact, fast, gradient-checked sequence losses for speech recognition."""
