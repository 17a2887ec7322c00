"""Batches whose scores one scale per frame cannot hold."""

import random

import oracle
import recursion
import torch
from harness import Batch

FLOAT32_MIN = torch.finfo(torch.float32).min


def _alignment(case, target, frames, seed):
    """Columns that spell the target, found by the recursion on scores that favour some path."""
    noise = torch.randn(frames, case.num_outputs, generator=torch.Generator().manual_seed(seed))
    wanted = oracle.wanted_labels(case.definition, target)
    weights = case.weights(case.values()).numpy()
    found = recursion.term(case.definition, 1000 * noise.double().numpy(), weights, wanted)
    return torch.from_numpy(found.score_counts.argmax(1))


def peaks_of(case, batch):
    """True along one valid alignment of each utterance."""
    peaks = torch.zeros(batch.scores.shape, dtype=torch.bool)
    for n, (target, frames) in enumerate(zip(batch.targets, batch.lengths, strict=True)):
        peaks[torch.arange(frames), n, _alignment(case, target, frames, n)] = True
    return peaks


def mostly_blank(subject):
    batch = subject.random_batch([1500, 400], [120, 60], torch.float32)
    batch.scores[:, :, 0] += 10
    return batch._replace(scores=batch.scores.log_softmax(2))


def confident_with_ten_extra_tokens(subject):
    scores, targets, lengths = batch = subject.random_batch([150, 120], [30, 20], torch.float32)
    extra = random.Random(1).choices(subject.case.tokens, k=10)
    targets = [targets[0][:15] + extra + targets[0][15:], extra + targets[1]]
    return Batch((scores + 30 * peaks_of(subject.case, batch)).log_softmax(2), targets, lengths)


def confident_and_right(subject):
    batch = subject.random_batch([600, 120], [100, 20], torch.float32)
    return batch._replace(scores=(batch.scores + 20 * peaks_of(subject.case, batch)).log_softmax(2))


def hundred_times_randn(subject):
    batch = subject.random_batch([200, 90, 30], [40, 30, 2], torch.float32)
    return batch._replace(scores=50 * batch.scores)


def far_from_zero(subject):
    batch = subject.random_batch([60, 60, 60], [12, 12, 12], torch.float32)
    return batch._replace(scores=batch.scores + torch.tensor([3e4, -3e4, -2e6])[:, None])


def masks_beside_a_path(subject):
    batch = subject.random_batch([60, 60, 60, 60], [12, 20, 12, 20], torch.float32)
    masked = (subject.scores(60, 4, seed=1) > 1) & ~peaks_of(subject.case, batch)
    masks = torch.tensor([-1e9, -1e9, FLOAT32_MIN, FLOAT32_MIN])[:, None]
    return batch._replace(scores=torch.where(masked, masks, batch.scores))


def masks_over_whole_frames(subject):
    batch = subject.random_batch([40, 40], [8, 8], torch.float32)
    batch.scores[30:, 0] = -1e9
    batch.scores[17, 1] = FLOAT32_MIN
    return batch
