"""The objective that the trainer minimises: a criterion chosen by name, and any added to it."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from asrloss import CRCTCLoss, Criterion, CTCLoss, Fsa, Lexicon, NGram, Segments, Stats
from asrloss.training._config import Config
from asrloss.training.criteria._base import Context, Part
from asrloss.training.criteria._linear import LinearCTCLoss

# The fewest outputs at which CTC gets a `Projected`. With 250 it is slower, and with 500 even.
MANY_OUTPUTS = 1000


def estimate_lm(config: Config, lexicon: Lexicon, texts: Iterable[str]) -> Fsa | NGram | None:
    """The token n-gram of a run with LF-MMI in it, from the training transcripts."""
    if "lfmmi" not in config.names_in_use():
        return None
    return config.lfmmi.estimate_lm(lexicon, texts, config.seed, config.encoding)


class Objective(nn.Module):
    """A weighted sum of losses on the same outputs.

    Attributes:
        criterion: the one that is logged and that decodes.
        added: the others, such as the CTC term of a warm start.
        copies: how many differently masked copies of a training batch they score.
        prefers_projected: whether the output layer is best left to the criterion.
    """

    def __init__(self, config: Config, lexicon: Lexicon, lm: Fsa | NGram | None) -> None:
        super().__init__()
        self._lexicon = lexicon
        context = Context(lexicon, lm, config.section)
        self._parts = config.section(config.criterion).parts(context)
        self.criterion = self._parts[0].criterion
        self.added = nn.ModuleList(part.criterion for part in self._parts[1:])
        self.num_outputs = int(self.criterion.num_outputs)
        self.copies = 1 + any(isinstance(part.criterion, CRCTCLoss) for part in self._parts)
        is_ctc = type(self.criterion) in (CTCLoss, LinearCTCLoss) and not self.added
        # A prior would have the logits computed once more.
        self.prefers_projected = (
            is_ctc and not self.criterion.prior_scale and self.num_outputs >= MANY_OUTPUTS
        )

    def preparer(self) -> Callable[[Sequence[str]], dict[int, Any]]:
        """What turns transcripts into targets, in a loader's worker say.

        It holds a copy on the CPU, so that no worker touches a GPU. The two share the lexicon.
        """
        own = copy.deepcopy(self, {id(self._lexicon): self._lexicon}).cpu()
        for part in own._parts:
            if isinstance(part.criterion, Criterion):
                part.criterion._compiler()  # Forked workers then find an LM expanded already.
        return own._prepare

    def _prepare(self, texts: Sequence[str]) -> dict[int, Any]:
        """A batch's targets, by the place of each part. One without `prepare` gets the texts."""
        return {k: getattr(p.criterion, "prepare", list)(texts) for k, p in enumerate(self._parts)}

    def metrics(self, progress: float) -> dict[str, Any]:
        """The weights when the fraction `progress` of training is done."""
        weights = dict.fromkeys((part.name for part in self._parts), 0.0)
        for part in self._parts:
            weights[part.name] += part.weight(progress)
        added_ctc = [part.weight(progress) for part in self._parts[1:] if part.name == "ctc"]
        return {"ctc_weight": sum(added_ctc, 0.0), "weights": weights}

    def forward(
        self,
        scores: torch.Tensor,
        targets: Sequence[str] | dict[int, Any],
        segments: Segments,
        progress: float,
        scale: float = 1.0,
        copies: int = 1,
    ) -> tuple[torch.Tensor, Stats]:
        """`scale` times the weighted sum of the kept losses, and the stats of `criterion` alone.

        A sum, because only the trainer knows the frames of all ranks and accumulated batches.
        `scores` has the `copies` of each sequence in a row; criteria that need one take the first.
        """
        each = targets.values() if isinstance(targets, dict) else [targets] * len(self._parts)
        losses, stats = [], []
        views = scores.unflatten(0, (-1, copies)).unbind(1) if copies > 1 else (scores,)
        for part, its_targets in zip(self._parts, each, strict=True):
            if self._runs(part, progress):
                weight = part.weight(progress)
                own = views if copies > 1 and isinstance(part.criterion, CRCTCLoss) else views[0]
                loss, its_stats = part.criterion(own, its_targets, segments, return_stats=True)
                losses.append(loss * (scale * weight * its_stats._kept_frames))
                stats.append(its_stats)
        return sum(losses[1:], losses[0]), stats[0]

    def keep_up(self, scores: torch.Tensor, progress: float) -> None:
        """Stand in for a call that other ranks make, in which criteria pool their statistics."""
        for part in self._parts:
            pools = getattr(part.criterion, "_running_state", lambda: None)() is not None
            if pools and self._runs(part, progress):
                part.criterion(scores[:0], [], [])

    def _runs(self, part: Part, progress: float) -> bool:
        # At weight 0 a criterion with parameters still runs: DDP waits for their gradients.
        has_parameters = bool(list(part.criterion.parameters()))
        return bool(part.weight(progress)) or part is self._parts[0] or has_parameters
