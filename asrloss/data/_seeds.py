"""Seeding the global generators, which masks and dropout draw from."""

import random

import numpy as np
import torch


def reseed(seed: int) -> None:
    """Cheap enough for every batch.

    `torch.manual_seed` is not: it formats a stack trace for each kind of device that is not in use.
    """
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
