"""Acoustic models. Each maps features (N, T, F) and their lengths, on the CPU, to (N, T', C)."""
