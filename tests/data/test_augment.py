"""Other voices and microphones, for filter banks."""

import math

import torch

from asrloss.data._augment import augment
from asrloss.data._config import AugmentConfig
from asrloss.data._extractors import LOG_ENERGY_SPREAD

RAMPS = torch.arange(40.0).expand(200, 9, 40)


def change(**settings):
    torch.manual_seed(0)
    config = AugmentConfig(frequency_masks=0, time_masks=0, **settings)
    changed = augment(RAMPS, config, 1) - RAMPS
    torch.testing.assert_close(changed, changed[:, :1].expand_as(changed))  # All frames alike.
    return changed[:, 0]


def test_by_default_there_are_only_masks():
    assert not change().any()


def test_a_warp_moves_each_row_by_up_to_so_many_filters_and_keeps_their_order():
    shifts = change(frequency_warp=2)
    assert -2 <= shifts.min() < -1.8 and 1.8 < shifts.max() <= 2
    assert shifts[:, 20].std() > 1 and (shifts.diff() >= -1).all()


def test_a_gain_is_in_decibels():
    decibels = change(frequency_gain=6) * LOG_ENERGY_SPREAD * 10 / math.log(10)
    assert -6.001 < decibels.min() < -5.8 and 5.8 < decibels.max() < 6.001
    assert decibels.std(1).mean() > 2
