"""CTC and LF-MMI with their options. Three cases carry them all through the contract suite."""

from dataclasses import dataclass, replace

import numpy as np
import oracle
import recursion
from criteria import CASES, Ctc, Mmi, exact_randn, to_fsa


def log_sums(scores):
    """Each frame's logsumexp, and its softmax; -inf and zeros for a frame of -inf."""
    sums = np.logaddexp.reduce(scores, axis=1, keepdims=True)
    shifted = scores - np.nan_to_num(scores.max(1, keepdims=True), neginf=0)
    shares = np.exp(shifted)
    return sums, shares / np.maximum(shares.sum(1, keepdims=True), 1)


@dataclass(frozen=True)
class CtcOptions(Ctc):
    """Its prior is drawn from `seed`, and stays as it is."""

    delay: float = 0.0
    prior_scale: float = 0.0
    from_logits: bool = False

    @property
    def never_negative(self):
        return not (self.delay or self.prior_scale or self.topology == "modified")

    @property
    def den_scale(self):
        return 1.0 if self.from_logits else None

    @property
    def definition(self):
        return replace(super().definition, weighs_columns=True)

    def values(self):
        return -exact_randn(self.num_outputs, self.seed).abs()

    def weights(self, values):
        return -self.prior_scale * values

    def terms(self, term, scores, weights, wanted):
        numerator = term(self.definition, scores, weights, wanted, delay=self.delay)
        if not self.from_logits:
            return numerator, None, None
        sums, shares = log_sums(scores)
        return numerator, oracle.Term(sums.sum(), shares, 0 * weights), None

    def construct(self, **options):
        criterion = super().construct(
            delay_penalty=self.delay,
            prior_scale=self.prior_scale,
            prior_momentum=0,
            from_logits=self.from_logits,
            **options,
        )
        if self.prior_scale:
            criterion.log_prior.copy_(self.values())
        return criterion


@dataclass(frozen=True)
class MmiOptions(Mmi):
    biphones: bool = False
    leak: float = 0.0
    boost: float = 0.0
    xent: float = 0.0
    xent_head: bool = False
    l2: float = 0.0

    @property
    def never_negative(self):
        return not self.boost

    @property
    def penalized(self):
        return bool(self.xent or self.l2)

    @property
    def second_column(self):
        return self.definition.column(self.tokens[0], 2) if self.biphones else 2

    @property
    def definition(self):
        return oracle.Biphones(super().definition) if self.biphones else super().definition

    @property
    def num_outputs(self):
        return super().num_outputs * (1 + self.xent_head)

    def terms(self, term, scores, weights, wanted):
        numerator = term(self.definition, scores, weights, wanted)
        inputs = (self.definition, scores - self.boost * numerator.score_counts, weights)
        if self.leak:
            uniform = np.full_like(weights, -np.log(self.size + 1))
            leak = np.log(self.leak * recursion.occupancy(self.definition, uniform))
            denominator = recursion.term(*inputs, leak=leak)
        else:
            denominator = term(*inputs)
        if not self.penalized or numerator.total == -np.inf:
            return numerator, denominator, None
        return numerator, denominator, self._penalty(scores, numerator)

    def _penalty(self, scores, numerator):
        own = slice(super().num_outputs)
        head = slice(own.stop, None) if self.xent_head else own
        outputs, wanted = np.nan_to_num(scores[:, own], neginf=0), numerator.score_counts[:, own]
        sums, shares = log_sums(scores[:, head])
        entropy = (wanted * (sums - np.where(wanted > 0, scores[:, head], 0))).sum()
        gradient = np.zeros_like(scores)
        gradient[:, own] += self.l2 * outputs
        gradient[:, head] += self.xent * (shares - wanted)
        total = self.xent * entropy + self.l2 / 2 * (outputs**2).sum()
        return oracle.Term(total, gradient, 0 * numerator.weight_counts)

    def construct(self, **options):
        return super().construct(
            biphones=self.biphones,
            leaky_hmm=self.leak,
            boost=self.boost,
            xent_regularize=self.xent,
            xent_head=self.xent_head,
            l2_regularize=self.l2,
            **options,
        )


@dataclass(frozen=True)
class MmiReadyMade(MmiOptions):
    """With a fixed bigram, and the denominator spelled out state by state with Kaldi's labels."""

    learned = False

    def lm(self):
        return to_fsa(self.lm_graph(), self.values())

    def denominator(self):
        size, *arcs, _, _, user, used = recursion._spelled_out(self.definition, None)
        rows = zip(*arcs, strict=True)
        arcs = [(a, size, -1) if c == oracle.END else (a, b, c + 1) for a, b, c in rows]
        weights = np.bincount(user, self.values().numpy()[used], len(arcs))
        return to_fsa(oracle.Graph(tuple(arcs)), weights)

    def values(self):
        return super().values().flatten()

    def construct(self, **options):
        return super().construct(denominator=self.denominator(), label_offset=1, **options)


CASES.update(
    {
        "weighted-ctc": CtcOptions(delay=0.125, prior_scale=0.5, from_logits=True),
        "mmi-biphones-leaky": MmiOptions(topology="minimal", biphones=True, leak=0.125),
        "mmi-ready-made-regularized": MmiReadyMade(
            topology="selfless", boost=0.5, xent=0.25, l2=2**-7
        ),
    }
)
