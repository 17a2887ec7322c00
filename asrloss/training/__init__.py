"""The config of a run, its training loop and its checkpoints; needs the `recipes` extra."""
