"""Corpora, features, their cache, and batches."""
