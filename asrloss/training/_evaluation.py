"""The objective and the token errors of a pass over some data."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from asrloss import Stats, Status, Totals
from asrloss.training._data import Batch
from asrloss.training._error_rate import TokenErrors, token_errors
from asrloss.training._recogniser import Recogniser
from asrloss.training._units import pronunciations, silence_id


@dataclass
class Tally:
    """The criterion's stats, summed over batches, with the name of each dropped utterance."""

    totals: Totals = field(default_factory=Totals)
    dropped: dict[str, str] = field(default_factory=dict)

    def add(self, batch: Batch, stats: Stats) -> None:
        self.totals += stats.totals
        for cut, status in zip(batch["supervisions"]["cut"], stats.status, strict=True):
            if status is Status.NAN:
                raise FloatingPointError(
                    f"the loss of utterance {cut.id} is NaN; if training diverged, "
                    "lower optimizer.lr"
                )
            if status is not Status.OK:
                self.dropped[cut.id] = status.name.lower()

    def summary(self) -> dict[str, Any]:
        totals = self.totals
        return {
            "objective": totals.per_frame,
            "frames": totals.frames,
            "utterances": totals.utterances,
            "dropped": totals.dropped,
            "dropped_ids": dict(sorted(self.dropped.items())),
            "oov": totals.oov,
            "clipped": totals.clipped,
            "fallbacks": totals.fallbacks,
        }


@torch.no_grad()
def evaluate(recogniser: Recogniser, batches: Iterable[Batch]) -> dict[str, Any]:
    """Decode every utterance: one that the objective drops still counts in the error rate."""
    recogniser.eval()
    criterion, lexicon = recogniser.objective.criterion, recogniser.lexicon
    tally, errors = Tally(), TokenErrors()
    for batch in batches:
        texts = batch["supervisions"]["text"]
        scores, segments = recogniser(batch)
        tally.add(batch, criterion(scores, texts, segments, return_stats=True)[1])
        for text, heard in zip(texts, criterion.decode(scores, segments), strict=True):
            errors += token_errors(pronunciations(lexicon, text), heard, silence_id(lexicon))
    return {
        "ter": errors.percent,
        "token_errors": errors.errors,
        "tokens": errors.tokens,
        **tally.summary(),
    }
