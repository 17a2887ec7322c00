"""Lexicons, language models, topologies and the transcript compiler."""
