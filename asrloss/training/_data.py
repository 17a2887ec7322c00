"""From a corpus folder to batches."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lhotse import CutSet
from lhotse.dataset import (
    DynamicBucketingSampler,
    K2SpeechRecognitionDataset,
    PrecomputedFeatures,
    SpecAugment,
)

from asrloss.training._config import AugmentConfig, Config
from asrloss.training._corpus import Split, read_split
from asrloss.training._features import cached_cuts

Batch = dict[str, Any]
MAX_MASKED_FRACTION = 0.15
LOG_ENERGY_SPREAD = 4.0


@dataclass(frozen=True)
class Data:
    """The cuts of a run, and a message for each utterance that `data.on_error=skip` left out."""

    train: CutSet
    dev: CutSet
    test: CutSet
    skipped: list[str]


def read_splits(config: Config) -> dict[str, Split]:
    """Every split that the config names. No audio is opened yet."""
    names = dict.fromkeys([*config.data.train, *config.data.dev, *config.data.test])
    splits = {name: read_split(config.corpus, name) for name in names}
    _check([problem for split in splits.values() for problem in split.problems], config)
    for pooled in (config.data.train, config.data.dev, config.data.test):
        counts = Counter(utterance.id for name in pooled for utterance in splits[name].utterances)
        if repeated := [key for key, count in counts.items() if count > 1]:
            raise ValueError(f"utterance {repeated[0]} is in more than one of {', '.join(pooled)}")
    return splits


def prepare_data(config: Config, splits: dict[str, Split]) -> Data:
    skipped = [problem for split in splits.values() for problem in split.problems]

    def join(names: Sequence[str], speeds: Sequence[float]) -> CutSet:
        joined = []
        for name in names:
            cuts, problems = cached_cuts(splits[name], config.features, speeds, config.cache)
            _check(problems, config)
            if len(cuts) == 0:
                raise ValueError(f"split '{name}' has no usable audio; first, {problems[0]}")
            skipped.extend(problems)
            joined.extend(cuts)
        return CutSet.from_cuts(joined)

    train = join(config.data.train, config.augment.speeds)
    dev, test = join(config.data.dev, [1.0]), join(config.data.test, [1.0])
    return Data(train, dev, test, list(dict.fromkeys(skipped)))


def _check(problems: Sequence[str], config: Config) -> None:
    if problems and config.data.on_error == "stop":
        raise ValueError(
            f"{problems[0]}\n"
            f"Unusable utterances so far: {len(problems)}. data.on_error=skip leaves them out."
        )


def normalise(features: torch.Tensor) -> torch.Tensor:
    """Remove an utterance's gain from its (T, F) log energies, and bring them near unit range.

    A mean for each band would, in an utterance of a word or two, remove the phones as well.
    """
    return (features - features.mean()) / LOG_ENERGY_SPREAD


class _NormalisedFeatures(PrecomputedFeatures):
    """Normalises each cut before padding, so that its values do not depend on its batch."""

    def __call__(self, cuts: CutSet, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
        features = [normalise(torch.from_numpy(cut.load_features())) for cut in cuts]
        lengths = torch.tensor([len(matrix) for matrix in features])
        return torch.nn.utils.rnn.pad_sequence(features, batch_first=True), lengths


def batches(cuts: CutSet, config: Config, epoch: int | None = None) -> Iterator[Batch]:
    """Every cut once, in batches of like duration: shuffled and masked if `epoch` is given.

    A batch is lhotse's: `inputs` (N, T, F), and `supervisions` with `text`, `cut`,
    `sequence_idx`, `start_frame` and `num_frames`, one row for each cut.
    """
    training = epoch is not None
    dataset = K2SpeechRecognitionDataset(
        return_cuts=True,
        input_strategy=_NormalisedFeatures(),
        input_transforms=[_Masks(config.augment)] if training else [],
    )
    sampler = DynamicBucketingSampler(
        list(cuts),
        max_duration=config.data.max_duration,
        duration_bins=_duration_bins(cuts, config.data.num_buckets),
        buffer_size=sys.maxsize,  # The cuts are in memory already, so shuffle among all of them.
        shuffle=training,
        seed=config.seed,
        sync_buckets=True,  # Otherwise lhotse 1.33 ends the epoch at the first empty bucket.
        world_size=1,
        rank=0,
    )
    sampler.set_epoch(epoch or 0)
    for batch_cuts in sampler:
        yield dataset[batch_cuts]


def _duration_bins(cuts: CutSet, num_buckets: int) -> list[float]:
    """Bounds of buckets that hold equal time. lhotse's estimate refuses a very small split."""
    durations = np.sort([cut.duration for cut in cuts])
    shares = np.arange(1, num_buckets) / num_buckets
    return durations[np.searchsorted(durations.cumsum(), shares * durations.sum())].tolist()


class _Masks(SpecAugment):
    """lhotse's SpecAugment, which by itself fails on no time masks and on very short batches."""

    def __init__(self, augment: AugmentConfig) -> None:
        super().__init__(
            time_warp_factor=None,
            num_feature_masks=augment.frequency_masks,
            features_mask_size=augment.frequency_mask_size,
            # Widths are drawn below the size, so one mask of size 1 masks nothing.
            num_frame_masks=augment.time_masks or 1,
            frames_mask_size=augment.time_mask_size if augment.time_masks else 1,
            max_frames_mask_fraction=MAX_MASKED_FRACTION,
        )

    def forward(self, features: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        too_short = features.shape[1] * MAX_MASKED_FRACTION < 1
        return features if too_short else super().forward(features)
