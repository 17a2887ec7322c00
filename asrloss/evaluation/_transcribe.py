"""A pass of the word search over some batches."""

import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from asrloss import Hypothesis, Segments
from asrloss.data._batches import Batch
from asrloss.decoding._error_rate import Errors, count_errors
from asrloss.decoding._result import Result
from asrloss.evaluation._listing import as_file_name
from asrloss.evaluation._search import Search, reference_words
from asrloss.evaluation._system import System, own_frames
from asrloss.evaluation._timing import Place
from asrloss.training._evaluation import token_result


@dataclass(frozen=True)
class Request:
    """What a pass gives.

    Attributes:
        scored: whether the batches have transcripts to count errors against.
        rank: which hypothesis is the answer, from 1. A shorter list gives its last.
        nbest: how many hypotheses to list, if any.
        frames: whether to list each frame's best column.
    """

    scored: bool = True
    rank: int = 1
    nbest: int | None = None
    frames: bool = False


@torch.no_grad()
def transcribe(
    search: Search, batches: Iterable[Batch], request: Request, dump: zipfile.ZipFile | None = None
) -> Result:
    """All ranks' utterances. Their log-posteriors go straight to `dump`, as they may be large."""
    return Result.join(_transcribe(search, batch, request, dump) for batch in batches).gather()


def _transcribe(
    search: Search, batch: Batch, request: Request, dump: zipfile.ZipFile | None
) -> Result:
    system, ids = search.system, batch["supervisions"]["id"]
    scores, segments = system(batch)
    lists = search.decoder(scores, segments, nbest=max(request.rank, request.nbest or 1))
    chosen = [found[: request.rank][-1] if found else None for found in lists]
    places = system.places(batch, segments)
    outputs: dict[str, list] = {
        "id": list(ids),
        "place": places,
        "hypothesis": [each.words if each else [] for each in chosen],
        "timed": [
            place.timed(each.word_spans if each else [])
            for place, each in zip(places, chosen, strict=True)
        ],
    }
    if request.nbest is not None:
        outputs["nbest"] = [
            [_entry(each, place) for each in found[: request.nbest]]
            for place, found in zip(places, lists, strict=True)
        ]
    searched = own_frames(scores[..., : len(system.columns)], segments)
    if request.frames:
        outputs["frames"] = [
            [system.columns[column] for column in own.argmax(-1).tolist()] for own in searched
        ]
    if dump is not None:
        for key, own in zip(ids, searched, strict=True):
            with dump.open(f"{as_file_name(key)}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, own.log_softmax(-1).cpu().numpy())
    found_counts = list(zip(ids, map(len, lists), strict=True))
    result = Result(
        outputs=outputs,
        summaries={
            "no_path": [key for key, count in found_counts if count == 0],
            "short_of_rank": [key for key, count in found_counts if 0 < count < request.rank],
        },
    )
    if not request.scored:
        return result
    references = [reference_words(text) for text in batch["supervisions"]["text"]]
    word_errors = list(map(count_errors, references, outputs["hypothesis"]))
    tokens, token_errors = _score_tokens(system, batch, scores, segments)
    return tokens + result.with_outputs(
        reference=references, word_errors=word_errors, token_errors=token_errors
    )


def _score_tokens(
    system: System, batch: Batch, scores: torch.Tensor, segments: Segments
) -> tuple[Result, list[Errors]]:
    """A transcript that the lexicon cannot spell has no objective and no reference tokens."""
    ids = batch["supervisions"]["id"]
    spelled, its_segments, unspelled = system.spellable(batch, segments)
    result = token_result(system.first, spelled, scores, its_segments)
    errors = iter(result.outputs["token_errors"])
    return (
        Result(result.size, result.losses, {}, {**result.summaries, "unspelled": [*unspelled]}),
        [Errors() if key in unspelled else next(errors) for key in ids],
    )


def _entry(hypothesis: Hypothesis, place: Place) -> dict[str, Any]:
    return {
        "text": hypothesis.text,
        "score": hypothesis.score,
        "acoustic_score": hypothesis.acoustic_score,
        "lexicon_score": hypothesis.lexicon_score,
        "lm_score": hypothesis.lm_score,
        "words": [word._asdict() for word in place.timed(hypothesis.word_spans)],
    }
