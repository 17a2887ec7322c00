"""From cuts to batches. A batch depends on the seed, the epoch and its number, and no more."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from lhotse.cut import Cut
from lhotse.utils import supervision_to_frames
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from asrloss._distributed import is_main, rank, world_size
from asrloss.data._augment import augment
from asrloss.data._cache import Cuts
from asrloss.data._config import CorpusConfig
from asrloss.data._extractors import FRAME_SHIFT, Extractor, FilterBanks
from asrloss.data._features import load_features
from asrloss.data.corpora._manifests import utterance_ids

# `inputs` (N, T, F) and their `lengths`; and `supervisions`, as lhotse's: `id`, `text`, `cut`,
# `sequence_idx`, `start_frame` and `num_frames`, with a row for each utterance of each cut. The
# first two have `copies` rows for each cut, which `sequence_idx` counts as one.
Batch = dict[str, Any]


class Job(NamedTuple):
    """The numbers of a batch's cuts, and for training the seed of its masks."""

    cuts: np.ndarray
    seed: int | None = None


def plan_batches(
    cuts: Sequence[Cut], config: CorpusConfig, epoch: int | None = None
) -> list[np.ndarray]:
    """Every cut's number once, in batches of like duration; shuffled if `epoch` is given."""
    durations = cuts.durations if isinstance(cuts, Cuts) else np.array([c.duration for c in cuts])
    order = np.argsort(durations, kind="stable")
    limit = config.data.max_duration
    if epoch is None:
        return _fill(order, durations, limit)
    rng = np.random.default_rng([config.seed, epoch])
    elapsed = durations[order].cumsum(dtype=np.float64)
    shares = np.arange(1, config.data.num_buckets) / config.data.num_buckets
    buckets = np.split(order, np.searchsorted(elapsed, shares * elapsed[-1]))
    plan = [part for each in buckets for part in _fill(rng.permutation(each), durations, limit)]
    return [plan[number] for number in rng.permutation(len(plan))]


def _fill(order: np.ndarray, durations: np.ndarray, limit: float) -> list[np.ndarray]:
    """Batches that hold at most `limit` seconds with their padding, or else a single cut."""
    starts: list[int] = []
    longest = 0.0
    for position, duration in enumerate(durations[order]):
        longest = max(longest, duration)
        if not starts or (position - starts[-1] + 1) * longest > limit:
            starts.append(position)
            longest = duration
    return np.split(order, starts[1:]) if starts else []


def batches(
    cuts: Sequence[Cut], config: CorpusConfig, extractor: Extractor | None = None
) -> Iterable[Batch]:
    """This rank's share of the cuts, unmasked, to evaluate on. It can be gone through again."""
    share = plan_batches(cuts, config)[rank() :: world_size()]
    return Batches(cuts, config, extractor=extractor).load([Job(numbers) for numbers in share])


def progress(
    cuts: Sequence[Cut], config: CorpusConfig, extractor: Extractor, title: str
) -> Iterator[Batch]:
    """The same, once, with a bar on a terminal."""
    hidden = None if is_main() else True
    yield from tqdm(
        batches(cuts, config, extractor), title, unit="batch", leave=False, disable=hidden
    )


@dataclass
class Batches(Dataset[Batch]):
    """Makes batches, in worker processes if there are any. `prepare` compiles their `targets`.

    The inputs are filter banks, unless the model has an `extractor` of its own. Such a model also
    masks them itself, and knows where its frames end. A batch has `copies` of each cut, each with
    masks of its own, and `time_mask_ratio` times the usual time masks.
    """

    cuts: Sequence[Cut]
    config: CorpusConfig
    prepare: Callable[[list[str]], Any] | None = None
    extractor: Extractor | None = None
    copies: int = 1
    time_mask_ratio: float = 1

    def load(self, jobs: Sequence[Job], *, pin_memory: bool = False) -> Iterable[Batch]:
        return DataLoader(
            self,
            batch_size=None,
            sampler=jobs,
            num_workers=min(self.config.data.workers, len(jobs)),
            collate_fn=_as_it_is,
            pin_memory=pin_memory,
        )

    def __getitem__(self, job: Job) -> Batch:
        # Longest first, as a packed sequence wants them.
        cuts = sorted((self.cuts[number] for number in job.cuts), key=lambda cut: -cut.duration)
        # Each is normalised before padding, so that its values do not depend on its batch.
        extractor = self.extractor or FilterBanks(self.config.features)
        is_filter_banks = isinstance(extractor, FilterBanks)
        features = [load_features(cut, extractor) for cut in cuts]
        rows = [matrix for matrix in features for _ in range(self.copies)]
        inputs = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        if job.seed is not None and is_filter_banks:
            reseed(job.seed)
            inputs = augment(inputs, self.config.augment, self.time_mask_ratio)
        lengths = [len(matrix) for matrix in features]
        supervisions = _supervisions(cuts, lengths if is_filter_banks else None)
        batch = {
            "inputs": inputs,
            "lengths": torch.tensor([*map(len, rows)]),
            "copies": self.copies,
            "supervisions": supervisions,
        }
        if self.prepare is not None:
            batch["targets"] = self.prepare(supervisions["text"])
        return batch


def _as_it_is(batch: Any) -> Any:
    return batch


def _supervisions(cuts: list[Cut], lengths: list[int] | None) -> dict[str, Any]:
    rows = [(n, cut, each) for n, cut in enumerate(cuts) for each in cut.supervisions]
    spans = [
        supervision_to_frames(each, FRAME_SHIFT, cut.sampling_rate, lengths and lengths[n])
        for n, cut, each in rows
    ]
    return {
        "id": [key for cut in cuts for key in utterance_ids(cut)],
        "text": [each.text for _, _, each in rows],
        "cut": [cut for _, cut, _ in rows],
        "sequence_idx": torch.tensor([n for n, _, _ in rows]),
        "start_frame": torch.tensor([start for start, _ in spans]),
        "num_frames": torch.tensor([max(0, frames) for _, frames in spans]),
    }


def reseed(seed: int) -> None:
    """Cheap enough for every batch.

    `torch.manual_seed` is not: it formats a stack trace for each kind of device that is not in use.
    """
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
