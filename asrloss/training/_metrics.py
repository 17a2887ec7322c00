"""The objective and the token errors of a pass over some data."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import torch

from asrloss import Segments, Stats, Status
from asrloss.data._batches import Batch
from asrloss.decoding._error_rate import Errors, token_errors
from asrloss.decoding._result import Result
from asrloss.training._recogniser import Recogniser


def loss_result(ids: Sequence[str], stats: Stats) -> Result:
    """The criterion's stats, with the name of each dropped utterance."""
    dropped = []
    for key, status in zip(ids, stats.status, strict=True):
        if status is Status.NAN:
            raise FloatingPointError(
                f"the loss of utterance {key} is NaN; if training diverged, lower optimizer.lr"
            )
        if status is not Status.OK:
            dropped.append((key, status.name.lower()))
    counts = asdict(stats.totals)
    del counts["loss"]
    return Result(
        size=counts.pop("frames"),
        losses={"objective": stats.totals.per_frame},
        summaries={**counts, "dropped_ids": dropped},
    )


def loss_summary(result: Result) -> dict[str, Any]:
    """The fields that metrics and results give for joined `loss_result`s."""
    counts = result.summaries
    return {
        "objective": result.losses.get("objective", 0.0),
        "frames": result.size,
        **{name: counts.get(name, 0) for name in ("utterances", "dropped")},
        "dropped_ids": dict(sorted(counts.get("dropped_ids", []))),
        **{name: counts.get(name, 0) for name in ("oov", "clipped", "fallbacks")},
    }


def token_result(
    recogniser: Recogniser, batch: Batch, scores: torch.Tensor, segments: Segments
) -> Result:
    """Every utterance is decoded: one that the objective drops still counts in the error rate."""
    criterion, lexicon = recogniser.objective.criterion, recogniser.lexicon
    texts, errors = batch["supervisions"]["text"], []
    for text, heard in zip(texts, criterion.decode(scores, segments), strict=True):
        pronunciations = [[ids for ids, _ in word] for word in lexicon._spell(text)[0]]
        errors.append(token_errors(pronunciations, heard, lexicon._silence_id))
    stats = criterion(scores, texts, segments, return_stats=True)[1]
    return loss_result(batch["supervisions"]["id"], stats) + Result(outputs={"tokens": errors})


def token_summary(result: Result) -> dict[str, Any]:
    """The same as `loss_summary`, with the token errors, for joined `token_result`s."""
    errors = sum(result.outputs.get("tokens", []), Errors())
    rate = {"ter": errors.percent, "token_errors": errors.total, "tokens": errors.length}
    return rate | loss_summary(result)


@torch.no_grad()
def evaluate(recogniser: Recogniser, batches: Iterable[Batch]) -> dict[str, Any]:
    """The figures of all ranks' batches together. Every rank must call it."""
    recogniser.eval()
    results = (token_result(recogniser, batch, *recogniser(batch)) for batch in batches)
    return token_summary(Result.join(results).gather())
