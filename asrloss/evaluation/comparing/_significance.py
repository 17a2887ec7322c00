"""Whether two runs' errors on one test set differ by more than chance."""

from collections.abc import Sequence

import numpy as np

LEVEL = 0.05


def paired_p_value(first: Sequence[int], second: Sequence[int]) -> float:
    """The exact two-sided permutation test on each utterance's errors.

    If the runs are equally good, each utterance's difference is as likely to have either sign. This
    is the chance that the totals then lie at least as far apart as they do.
    """
    differences = np.subtract(first, second)
    sizes = np.abs(differences[differences != 0])
    # chance[k]: that the differences which get a plus sign add up to k.
    chance = np.ones(1)
    for size in sizes:
        chance = (np.pad(chance, (0, size)) + np.pad(chance, (size, 0))) / 2
    gaps = np.abs(2 * np.arange(len(chance)) - sizes.sum())
    return min(1.0, float(chance[gaps >= abs(differences.sum())].sum()))
