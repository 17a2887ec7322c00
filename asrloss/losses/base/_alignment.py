"""Forced alignment and posteriors, from any criterion's numerators."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from asrloss.engine._frames import Frames
from asrloss.engine._score import Status, posteriors
from asrloss.engine._search import Path, best_paths, utterances
from asrloss.lexicon._words import Reading, TokenTexts, Word, places_in_path, read_transcript
from asrloss.losses.base._spans import TimedPath
from asrloss.losses.base._targets import PreparedTargets, Targets

if TYPE_CHECKING:
    from asrloss.losses.base._criterion import BaseCriterion


@dataclasses.dataclass(frozen=True)
class Alignment(TimedPath):
    """The best path of one transcript, as `criterion.align` returns it.

    Attributes:
        labels: the column that each frame reads; int64, on the CPU.
        token_spans: a `Span` for each token, silences and word separators included.
        word_spans: a `Span` for each word, if the target was a string.
        score: the path's scores plus its weights in the numerator.
        status: unless it is OK there is no path: all is empty, and the score is -inf or NaN.
    """

    status: Status


def align(
    criterion: BaseCriterion, frames: Frames, prepared: PreparedTargets, targets: Targets
) -> list[Alignment]:
    derived, graph = criterion._transcript_graphs(criterion._read(frames), prepared)
    merged, pieces = graph.repeats == "merged", criterion._pieces()
    texts = None if pieces is None else TokenTexts.of_pieces(*pieces)
    given = targets if isinstance(targets, Sequence | np.ndarray) else [None] * len(prepared)

    def read(path: Path, n: int) -> tuple[Path, list[Word]]:
        tokens = path.tokens.tolist()
        if texts is not None:
            return path, texts.words(tokens)
        if criterion.lexicon is not None and isinstance(given[0], str):
            reading = read_transcript(criterion.lexicon, str(given[n]), tokens, merged)
        elif merged and prepared._weights is None:
            ids = prepared._labels[slice(*prepared._splits[n : n + 2])].tolist()
            reading = Reading(ids, places_in_path(ids, merged), [])
        else:
            return path, []
        starts = path.starts[reading.places]
        return path._replace(tokens=np.array(reading.tokens), starts=starts), reading.words

    alignments = []
    found = zip(best_paths(derived, graph), utterances(frames), strict=True)
    for n, ((path, status), scores) in enumerate(found):
        worded = read(criterion._tokens_of(path), n) if status is Status.OK else (path, [])
        alignments.append(Alignment(*criterion._timer(scores)(*worded), status))
    return alignments


def occupancies(criterion: BaseCriterion, frames: Frames, targets: PreparedTargets) -> torch.Tensor:
    """(utterances, longest, C). A derived column hands its share to those that it is made from."""
    padded = criterion._read(frames.padded())
    with torch.inference_mode(False), torch.enable_grad():
        leaf = padded.scores.detach().clone().requires_grad_()
        derived, graph = criterion._transcript_graphs(padded.with_scores(leaf), targets)
        shares = posteriors(derived, graph.term)
        if derived.scores is not leaf:
            (shares,) = torch.autograd.grad(derived.scores, leaf, shares)
    return shares.to(frames.device)
