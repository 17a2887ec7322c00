"""Small inputs on which a criterion of this library has a path for every utterance."""

from typing import Any

import torch
from torch import Tensor

_FRAME_COUNTS = (9, 17, 33, 65, 129, 257, 513, 1025)


def make_up_inputs(
    criterion: Any, targets: Any, target_lengths: Any
) -> tuple[Tensor, tuple[Any, ...]]:
    """Returns unnormalised float64 scores and the other arguments of a call to `criterion`."""
    if not all(hasattr(criterion, name) for name in ("num_outputs", "prepare", "decode")):
        raise TypeError(
            f"scores: inputs can be made up only for a criterion of asrloss, not for "
            f"{type(criterion).__name__}; pass the scores, targets and lengths to call it with"
        )
    generator = torch.Generator().manual_seed(0)
    device = next((p.device for p in criterion.parameters()), torch.device("cpu"))
    # A multiple of two suits the chain topology too.
    columns = criterion.num_outputs or 2 * (getattr(criterion, "blank", 0) // 2 + 3)
    if targets is None and hasattr(criterion, "_example_targets"):
        targets = criterion._example_targets()
    batch = 2 if targets is None else len(targets if target_lengths is None else target_lengths)

    def draw(frames: int) -> Tensor:
        scores = torch.randn(frames, batch, columns, dtype=torch.float64, generator=generator)
        return (scores.transpose(0, 1) if criterion.batch_first else scores).to(device)

    for frames in _FRAME_COUNTS:
        transcripts = targets
        if targets is None:
            # What the criterion decodes, its graph allows, however sparse the language model.
            transcripts = criterion.decode(3 * draw(frames // 2 - 1))
            if not all(transcripts):
                continue
        arguments = (transcripts, [frames - n % 3 for n in range(batch)], target_lengths)
        scores = draw(frames)
        with torch.no_grad():
            _, stats = criterion(scores, *arguments, return_stats=True)
        if stats.totals.dropped == 0:
            return scores, arguments
    raise ValueError(
        f"targets: found no path through {type(criterion).__name__} in up to "
        f"{_FRAME_COUNTS[-1]} frames; pass scores and targets that have one"
    )
