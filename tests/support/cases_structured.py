"""The contract cases of the word-piece, duration, minimum-risk, STC and OTC losses."""

import math
from dataclasses import dataclass, replace
from functools import cache

import definitions
import numpy as np
import oracle
import torch
from criteria import CASES, Case, Ctc, Mmi, exact_randn, to_lexicon
from definitions import STAR, WORD

import asrloss


@dataclass(frozen=True)
class WordPieces(Case):
    """Each token is a piece, and so is the second followed by the first."""

    den_scale = 1.0
    learned = True
    second_column = 1
    size_argument = "pieces"

    @property
    def tokens(self):
        return tuple(range(1, self.size + 1))

    @property
    def definition(self):
        pieces = (*((k,) for k in self.tokens), (self.tokens[1 % self.size], self.tokens[0]))
        return definitions.Pieces(pieces, "optional", repeats=False, bigram=True)

    def values(self):
        return exact_randn((self.num_outputs + 1,) * 2, self.seed)

    def construct(self, **options):
        if (pieces := options.pop("pieces", self.size)) == self.size:
            pieces = [[f"t{k}" for k in piece] for piece in self.definition.pieces]
        if "lexicon" not in options:
            options["lexicon"] = to_lexicon(oracle.Words((("b", self.tokens, 1.0),)), self.tokens)
        return asrloss.WordPieceLoss(pieces, "optional", False, 2, **options)


class OneTable(asrloss.DurationCRFLoss):
    """The suite follows one parameter, so the three are views of one."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        del self.transitions, self.durations, self.extension
        rows = self.num_labels + 1 + self.max_duration + 1
        self.table = torch.nn.Parameter(torch.zeros(rows, self.num_labels))

    def __getattr__(self, name):
        if name in ("transitions", "durations", "extension") and "table" in self._parameters:
            moves, lengths, extension = self.table.tensor_split([self.num_labels + 1, -1])
            return {"transitions": moves, "durations": lengths.T, "extension": extension[0]}[name]
        return super().__getattr__(name)


@dataclass(frozen=True)
class Duration(Case):
    longest: int = 2

    den_scale = 1.0
    learned = True
    second_column = 1
    size_argument = "num_labels"

    @property
    def tokens(self):
        return tuple(range(self.size))

    @property
    def definition(self):
        return definitions.Durations(self.tokens, self.longest)

    def values(self):
        return exact_randn((self.size + 1 + self.longest + 1, self.size), self.seed)

    def construct(self, **options):
        return OneTable(options.pop("num_labels", None), self.longest, **options)


@dataclass(frozen=True)
class Stock:
    """A decoder whose hypotheses ignore the scores."""

    hypotheses: tuple

    def __call__(self, scores, segments, nbest):
        return [self.hypotheses[:nbest]] * len(segments)


@dataclass(frozen=True)
class MinimumRisk(Mmi):
    """The risk is added to the loss of `Mmi`."""

    temperature = 2.0

    @property
    def hypotheses(self):
        first, last = self.tokens[0], self.tokens[-1]
        return (), (last,), (first, last), (last, last, first)

    def terms(self, term, scores, weights, wanted):
        numerator, denominator, _ = super().terms(term, scores, weights, wanted)
        level = scores - scores.max(1, keepdims=True).clip(-1e300)  # or a mask would drown the rest
        found = [term(self.definition, level, weights, {each: 0.0}) for each in self.hypotheses]
        totals = np.array([each.total for each in found])
        if numerator.total == -math.inf or totals.max() == -math.inf:
            return numerator._replace(total=-math.inf), denominator, None
        shares = np.exp((totals - totals.max()) / self.temperature)
        shares /= shares.sum()

        def spoken(tokens):
            return [k for k in tokens if self.words is None or k != self.words.silence]

        errors = [
            min(definitions.edit_distance(spoken(each), spoken(right)) for right in wanted)
            for each in self.hypotheses
        ]
        risk = shares @ errors
        slopes = shares * (errors - risk) / self.temperature
        counts = (np.tensordot(slopes, [each[k] for each in found], 1) for k in (1, 2))
        return numerator, denominator, oracle.Term(risk, *counts)

    def construct(self, reduction="mean", zero_infinity=False, **options):
        return asrloss.MinimumRiskLoss(
            super().construct(**options),
            decoder=Stock(self.hypotheses),
            temperature=self.temperature,
            criterion_weight=1.0,
            reduction=reduction,
            zero_infinity=zero_infinity,
        )


@cache
def _numerator(case, wanted, frames):
    return case.numerator(wanted).within(frames)


@dataclass(frozen=True)
class Flawed(Ctc):
    """`definition` is what decodes. The numerator is another, made for each transcript."""

    reads_every_column = True

    def terms(self, term, scores, weights, wanted):
        numerator = _numerator(self, tuple(wanted.items()), len(scores))
        if term is oracle.term:
            found = term(self.listed, scores, numerator.weights, numerator)
        else:
            found = term(numerator, scores, numerator.weights)
        return found._replace(weight_counts=weights), None, None


@dataclass(frozen=True)
class Stc(Flawed):
    topology: str = "minimal"

    @property
    def listed(self):
        return self.definition

    def numerator(self, wanted):
        return definitions.Insertions(self.tokens, self.blank, (math.log(0.25),), wanted)

    def construct(self, **options):
        return asrloss.STCLoss(0.25, blank=self.blank, **options)


@dataclass(frozen=True)
class Otc(Flawed):
    loop: float = -0.5
    bypass: float = -2.0

    @property
    def listed(self):
        return definitions.StarPaths(self.definition.columns, self.blank)

    def with_words(self, *arguments, **options):
        words = super().with_words(*arguments, **options).words
        return replace(
            self, words=definitions.MarkedWords(**vars(words), bypass=self.bypass > -math.inf)
        )

    def numerator(self, wanted):
        if WORD not in wanted[0][0]:  # ids, each of which is a word
            ((ids, weight),) = wanted
            wanted = (((WORD, *(each for k in ids for each in ((k, STAR), WORD))), weight),)
        fixed = self.loop, self.bypass, -math.log(len(self.tokens))
        return definitions.Stars(self.tokens, self.blank, fixed, wanted)

    def construct(self, **options):
        return asrloss.OTCLoss(self.loop, self.bypass, blank=self.blank, **options)


CASES.update(
    {
        "word-piece": WordPieces(),
        "duration": Duration(),
        "minimum-risk": MinimumRisk(),
        "stc": Stc(),
        # With a bypass the suite's too-short and masked transcripts would have paths; see
        # test_flawed.py for that.
        "otc": Otc(bypass=-math.inf),
    }
)
