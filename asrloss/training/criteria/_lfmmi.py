"""`criterion=lfmmi`, and the n-gram of its denominator."""

import math
import random
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from asrloss import CTCLoss, Fsa, Lexicon, NGram
from asrloss._section import Fraction, Location
from asrloss.lm._back_off import BackOffBigram
from asrloss.losses.base._topology import ctc_topology
from asrloss.training.criteria._base import OPTIONS, Context, CriterionConfig, Part

MAX_LM_TRANSCRIPTS = 50_000


class LFMMIConfig(CriterionConfig):
    lm: Literal["learned", "ngram"] = "ngram"
    lm_order: PositiveInt = 2
    ctc_weight: NonNegativeFloat = 0.0
    ctc_warm_start: Fraction = 0.0
    denominator: Location | None = None

    @model_validator(mode="after")
    def _leaves_ctc_its_outputs(self) -> "LFMMIConfig":
        for key in ("biphones", "xent_head"):
            if getattr(self, key) and (self.ctc_weight or self.ctc_warm_start):
                raise ValueError(
                    f"CTC cannot read the outputs of {key}=true; "
                    "set ctc_weight and ctc_warm_start to 0"
                )
        return self

    def build(self, context: Context, **more: Any) -> Any:
        argument = "lm" if self.denominator is None else "denominator"
        return super().build(context, **{argument: context.lm})

    def parts(self, context: Context) -> list[Part]:
        parts = super().parts(context)
        if self.ctc_weight or self.ctc_warm_start:
            ctc = CTCLoss(topology=self.arguments["topology"], lexicon=context.lexicon, **OPTIONS)
            start = [(0.0, 1.0)] if self.ctc_warm_start else []
            schedule = [*start, (self.ctc_warm_start, self.ctc_weight)]
            parts.append(Part("ctc", ctc, (schedule,)))
        return parts

    def estimate_lm(
        self, lexicon: Lexicon, texts: Iterable[str], seed: int, encoding: str | None
    ) -> Fsa | NGram | None:
        """The ready-made denominator or the token n-gram, if either is asked for.

        The checkpoint keeps it. It is a graph, but for a bigram that `LFMMILoss` can score by its
        back-off structure, without an arc for each pair of tokens.
        """
        if self.denominator is not None:
            return Fsa.from_openfst(self.denominator, acceptor=False, encoding=encoding)
        if self.lm != "ngram":
            return None
        rng = random.Random(seed)
        sequences = (_draw_tokens(lexicon, text, rng) for text in _sample(texts, seed))
        # Not all of the lexicon's: a table may have a name for the blank's id, such as <pad>.
        tokens = ctc_topology(self.arguments["topology"], 0, None, lexicon).tokens
        ngram = NGram.estimate(sequences, self.lm_order, vocabulary=tokens)
        is_compact = BackOffBigram.of(ngram, {token: token for token in tokens}) is not None
        return ngram if is_compact else ngram.to_fsa()


def _sample(texts: Iterable[str], seed: int) -> list[str]:
    """All of a small corpus, and of a large one a uniform sample, so that memory is bounded."""
    rng = random.Random(seed)
    sample: list[str] = []
    for seen, text in enumerate(texts):
        if seen < MAX_LM_TRANSCRIPTS:
            sample.append(text)
        elif (place := rng.randrange(seen + 1)) < MAX_LM_TRANSCRIPTS:
            sample[place] = text
    return sample


def _draw_tokens(lexicon: Lexicon, text: str, rng: random.Random) -> list[int]:
    """With no alignment to say which variants and silences were spoken, draw them by the odds."""

    def pause() -> list[int]:
        silence = lexicon._silence_id
        return [silence] if silence is not None and rng.random() < lexicon.silence_prob else []

    tokens = pause()
    for slot in lexicon._spell(text)[0]:
        [(ids, _)] = rng.choices(slot, [math.exp(score) for _, score in slot])
        tokens += [*ids, *pause()]
    return tokens
