"""What chance does to the (N, T, F) filter banks of a training batch."""

import torch
from lhotse.dataset import SpecAugment

from asrloss.data._config import AugmentConfig
from asrloss.data._extractors import LOG_ENERGY_SPREAD

MAX_MASKED_FRACTION = 0.15
_WARP_POINTS, _GAIN_POINTS = 3, 6
_DECIBELS = 4.343  # In one unit of a natural log energy.


def augment(inputs: torch.Tensor, config: AugmentConfig, time_ratio: float) -> torch.Tensor:
    """Each row gets another voice, another microphone, and masks."""
    filters = torch.arange(inputs.shape[2])
    if config.frequency_warp:
        sources = filters + config.frequency_warp * _curves(inputs, _WARP_POINTS)
        distances = sources.clamp(0, len(filters) - 1) - filters[:, None]
        inputs = inputs @ (1 - distances.abs()).relu()
    if config.frequency_gain:
        most = config.frequency_gain / _DECIBELS / LOG_ENERGY_SPREAD
        inputs = inputs + most * _curves(inputs, _GAIN_POINTS)
    return _mask(inputs, config, time_ratio)


def _curves(inputs: torch.Tensor, points: int) -> torch.Tensor:
    """(N, 1, F): straight lines between evenly spaced points, each uniform from -1 to 1."""
    heights = 2 * torch.rand(len(inputs), 1, points) - 1
    return torch.nn.functional.interpolate(
        heights, inputs.shape[2], mode="linear", align_corners=True
    )


def _mask(inputs: torch.Tensor, config: AugmentConfig, time_ratio: float) -> torch.Tensor:
    """lhotse's SpecAugment, which by itself fails on no time masks and on very short batches."""
    fraction = min(1, MAX_MASKED_FRACTION * time_ratio)
    if inputs.shape[1] * fraction < 1:
        return inputs
    return SpecAugment(
        time_warp_factor=None,
        num_feature_masks=config.frequency_masks,
        features_mask_size=config.frequency_mask_size,
        # Widths are drawn below the size, so one mask of size 1 masks nothing.
        num_frame_masks=round(config.time_masks * time_ratio) or 1,
        frames_mask_size=config.time_mask_size if config.time_masks else 1,
        max_frames_mask_fraction=fraction,
    )(inputs)
