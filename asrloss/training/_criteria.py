"""Criteria by name, and the objective that the trainer minimises with one."""

import math
import random
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from asrloss import ASGLoss, CTCLoss, Fsa, Lexicon, LFMMILoss, NGram, Segments, Stats
from asrloss.training._config import Config
from asrloss.training._units import silence_id

Criterion = CTCLoss | ASGLoss | LFMMILoss
_SHARED: dict[str, Any] = {"reduction": "frame", "zero_infinity": True, "batch_first": True}


def estimate_lm(config: Config, lexicon: Lexicon, texts: Iterable[str]) -> Fsa | None:
    """The token n-gram of an LF-MMI run that asks for one, from the training transcripts."""
    if config.criterion != "lfmmi" or config.lfmmi.lm != "ngram":
        return None
    rng = random.Random(config.seed)
    sequences = [_draw_tokens(lexicon, text, rng) for text in texts]
    vocabulary = list(lexicon.tokens.values())
    return NGram.estimate(sequences, config.lfmmi.lm_order, vocabulary=vocabulary).to_fsa()


def _draw_tokens(lexicon: Lexicon, text: str, rng: random.Random) -> list[int]:
    """With no alignment to say which variants and silences were spoken, draw them by the odds."""
    silence = silence_id(lexicon)

    def pause() -> list[int]:
        return [silence] if silence is not None and rng.random() < lexicon.silence_prob else []

    tokens = pause()
    for slot in lexicon._spell(text)[0]:
        [(ids, _)] = rng.choices(slot, [math.exp(score) for _, score in slot])
        tokens += [*ids, *pause()]
    return tokens


def build_criterion(config: Config, lexicon: Lexicon, lm: Fsa | None) -> Criterion:
    if config.criterion == "ctc":
        return CTCLoss(lexicon=lexicon, **config.ctc.model_dump(), **_SHARED)
    if config.criterion == "asg":
        return ASGLoss(lexicon=lexicon, **config.asg.model_dump(), **_SHARED)
    options = config.lfmmi.model_dump(include={"topology", "den_scale"})
    return LFMMILoss(lm, lexicon=lexicon, **options, **_SHARED)


class Objective(nn.Module):
    """The run's criterion, plus for LF-MMI any CTC term on the same outputs."""

    def __init__(self, config: Config, lexicon: Lexicon, lm: Fsa | None) -> None:
        super().__init__()
        self.config = config
        self.criterion = build_criterion(config, lexicon, lm)
        if config.criterion == "lfmmi":
            self.ctc = CTCLoss(lexicon=lexicon, topology=config.lfmmi.topology, **_SHARED)

    def ctc_weight(self, progress: float) -> float:
        """The weight of the added CTC term when the fraction `progress` of training is done."""
        if self.config.criterion != "lfmmi":
            return 0.0
        final, warm_start = self.config.lfmmi.ctc_weight, self.config.lfmmi.ctc_warm_start
        return final if progress >= warm_start else 1 + (final - 1) * progress / warm_start

    def forward(
        self, scores: torch.Tensor, texts: list[str], segments: Segments, progress: float
    ) -> tuple[torch.Tensor, Stats]:
        """The loss to differentiate, and the stats of the criterion alone."""
        loss, stats = self.criterion(scores, texts, segments, return_stats=True)
        if weight := self.ctc_weight(progress):
            loss = loss + weight * self.ctc(scores, texts, segments)
        return loss, stats
