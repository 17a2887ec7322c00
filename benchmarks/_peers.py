"""What a user would write without this library."""

import torch
from torch import Tensor

# Finite, because logaddexp(-inf, -inf) has a NaN gradient in torch.
_UNREACHED = -1e30


def asg_all_sequences(scores: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    """Log total (N,) over every label sequence, for scores (T, N, C) and transitions (C+1, C)."""
    frames, moves = scores.unbind(0), transitions[1:]
    alpha = transitions[0] + frames[0]
    for t in range(1, len(frames)):
        step = (alpha[:, None, :] + moves).logsumexp(2) + frames[t]
        alpha = torch.where((t < lengths)[:, None], step, alpha)
    return alpha.logsumexp(1)


def asg_transcripts(
    scores: Tensor, transitions: Tensor, targets: Tensor, lengths: Tensor, target_lengths: Tensor
) -> Tensor:
    """Log total (N,) over the alignments of padded targets (N, L) without equal neighbours."""
    frames = scores.gather(2, targets.expand(len(scores), -1, -1)).unbind(0)
    stay = transitions[1 + targets, targets]
    advance = transitions[1 + targets[:, 1:], targets[:, :-1]]
    unreached = torch.full_like(stay, _UNREACHED)
    alpha = torch.cat([transitions[0, targets[:, :1]], unreached[:, 1:]], 1) + frames[0]
    for t in range(1, len(frames)):
        entered = torch.cat([unreached[:, :1], alpha[:, :-1] + advance], 1)
        step = torch.logaddexp(alpha + stay, entered) + frames[t]
        alpha = torch.where((t < lengths)[:, None], step, alpha)
    return alpha.gather(1, target_lengths[:, None] - 1).squeeze(1)
