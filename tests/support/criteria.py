"""Every criterion under test, built twice: as the product, and as the oracle's definition.

A `Case` listed in CASES inherits the contract suite, the property tests and the range tests.
Each file `cases_*.py` adds its own.
"""

import random
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from itertools import product
from pathlib import Path

import oracle
import torch
from oracle import END

import asrloss
from asrloss.losses.base._topology import _free_loop


def exact_randn(size, seed):
    """Normal draws that float32 and short decimal text hold exactly, as float64."""
    values = torch.randn(size, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return (values * 4096).round() / 4096


def to_fsa(graph, weights):
    """Its arcs are in the graph's order, provided that those are sorted by source."""
    lines = [f"{a} {b} {c} {float(w)!r}" for (a, b, c), w in zip(graph.arcs, weights, strict=True)]
    last = max(destination for _, destination, _ in graph.arcs)
    return asrloss.Fsa.from_str("\n".join([*lines, str(last)]))


def to_lexicon(words, tokens, **options):
    """Through a file, where duplicate lines can be written."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "lexicon.txt"
        path.write_text(
            "".join(f"{w} {p} {' '.join(f't{k}' for k in ids)}\n" for w, ids, p in words.lines)
        )
        return asrloss.Lexicon.from_file(
            path,
            tokens={f"t{k}": k for k in tokens},
            silence=None if words.silence is None else f"t{words.silence}",
            silence_prob=words.silence_prob,
            **options,
        )


@dataclass(frozen=True)
class Case:
    """A criterion over `size` tokens. Its parameter, if it has one, is drawn from `seed`."""

    size: int = 3
    seed: int = 0
    words: oracle.Words | None = None
    ids: tuple | None = None  # Token ids that a lexicon fixes, in place of the default ones.

    den_scale = None  # None where the loss has no denominator.
    learned = False
    never_negative = True  # At den_scale=1.
    penalized = False  # Whether a term grows with a mask that no path has to cross.
    second_column = 2  # What the second of the tokens [0, 1, 2] reads when it starts.
    reads_every_column = False  # Even with no denominator.
    size_argument = "num_tokens"

    @property
    def tokens(self):
        raise NotImplementedError

    @property
    def definition(self):
        raise NotImplementedError

    def construct(self, **options):
        raise NotImplementedError

    def values(self):
        """The parameter, or else the fixed weights."""
        return torch.zeros(0, dtype=torch.float64)

    def weights(self, values):
        """The definition's weights, as a differentiable function of `values()`."""
        return values.flatten()

    def terms(self, term, scores, weights, wanted):
        """The numerator, the denominator and a penalty to add; None for those that it lacks."""
        inputs = (self.definition, scores, weights)
        return term(*inputs, wanted), None if self.den_scale is None else term(*inputs), None

    @property
    def num_outputs(self):
        return max(self.definition.columns) + 1

    def build(self, **options):
        if self.words is None:
            options.setdefault(self.size_argument, self.size)
        elif "lexicon" not in options:
            options["lexicon"] = to_lexicon(self.words, self.tokens)
        criterion = self.construct(**options)
        if self.learned:
            (parameter,) = criterion.parameters()
            with torch.no_grad():
                parameter.copy_(self.values())
        return criterion

    def with_words(self, lines, silence=None, silence_prob=0.5):
        """With a lexicon whose lines and silence name tokens by their position."""
        lines = tuple((w, tuple(self.tokens[k] for k in ids), p) for w, ids, p in lines)
        silence = None if silence is None else self.tokens[silence]
        return replace(self, words=oracle.Words(lines, silence, silence_prob))


@dataclass(frozen=True)
class Ctc(Case):
    topology: str = "standard"
    blank: int = 0

    @property
    def tokens(self):
        return self.ids or tuple(k for k in range(self.size + 1) if k != self.blank)

    @property
    def definition(self):
        return oracle.Topology(self.topology, self.tokens, self.blank)

    def construct(self, **options):
        return asrloss.CTCLoss(self.blank, topology=self.topology, **options)


@dataclass(frozen=True)
class Mmi(Ctc):
    """With a learned bigram."""

    den_scale: float = 1.0
    learned = True

    def lm_graph(self):
        end = self.size + 1
        row = [(end, END), *enumerate(self.tokens, 1)]
        return oracle.Graph(tuple((state, *arc) for state in range(end) for arc in row))

    def lm(self):
        return None

    def values(self):
        return exact_randn((self.size + 1, self.size + 1), self.seed)

    def weights(self, values):
        return values.log_softmax(1).flatten() if self.learned else values

    @property
    def definition(self):
        return oracle.Topology(self.topology, self.tokens, self.blank, self.lm_graph())

    def construct(self, **options):
        return asrloss.LFMMILoss(
            options.pop("lm", None) or self.lm(),
            blank=self.blank,
            topology=self.topology,
            den_scale=self.den_scale,
            **options,
        )


@cache
def _estimated(tokens, order, seed):
    """An n-gram, and a graph with weights that give each sequence its `score`."""
    rng = random.Random(seed)
    text = [rng.choices(tokens, k=rng.randint(1, 6)) for _ in range(6)]
    ngram = asrloss.NGram.estimate(text, order, vocabulary=tokens)
    histories = [history for n in range(order) for history in product(tokens, repeat=n)]
    arcs, weights = [], []
    for state, history in enumerate(histories):
        # The differences telescope: each takes back the sentence end that the last one added.
        for token in tokens:
            longer = (*history, token)
            arcs.append((state, histories.index(longer[len(longer) == order :]), token))
            weights.append(ngram.score(longer) - ngram.score(history))
        arcs.append((state, len(histories), END))
        weights.append(ngram.score(()))
    return ngram, oracle.Graph(tuple(arcs)), torch.tensor(weights, dtype=torch.float64)


@dataclass(frozen=True)
class MmiNGram(Mmi):
    order: int = 3
    learned = False

    def lm(self):
        return _estimated(self.tokens, self.order, self.seed)[0]

    def lm_graph(self):
        return _estimated(self.tokens, self.order, self.seed)[1]

    def values(self):
        return _estimated(self.tokens, self.order, self.seed)[2].clone()


@dataclass(frozen=True)
class MmiFsa(Mmi):
    """With a random acceptor: nondeterministic, unnormalised, with epsilons where blank is 0."""

    complete: bool = True  # Whether it accepts every sequence.
    learned = False

    def lm_graph(self):
        rng = random.Random(self.seed)
        arcs = [(rng.randrange(3), rng.randrange(3), token) for token in self.tokens]
        arcs += [(0, 1, self.tokens[0]), (1, 2, self.tokens[-1]), (1, 3, END), (2, 3, END)]
        if self.complete:
            arcs += [(s, (s + k) % 2, t) for s in (0, 1) for k, t in enumerate(self.tokens)]
            arcs += [(0, 3, END)]
        if self.blank == 0:
            arcs += rng.sample([(2, 0, 0), (2, 1, 0), (0, 1, 0)], 2)
        arcs.sort(key=lambda arc: arc[0])
        return oracle.Graph(tuple(arcs), 0 if self.blank == 0 else None)

    def lm(self):
        return to_fsa(self.lm_graph(), self.values())

    def values(self):
        return exact_randn(len(self.lm_graph().arcs), self.seed)


@dataclass(frozen=True)
class Asg(Case):
    replabels: int = 0
    garbage: bool = False

    den_scale = 1.0
    learned = True

    @property
    def tokens(self):
        return self.ids or tuple(range(self.size))

    @property
    def second_column(self):
        return self.replabels + 1

    @property
    def definition(self):
        return oracle.Transitions(self.tokens, self.replabels, self.garbage)

    def values(self):
        return exact_randn((self.num_outputs + 1, self.num_outputs), self.seed)

    def construct(self, **options):
        return asrloss.ASGLoss(num_replabels=self.replabels, garbage=self.garbage, **options)


class AsgByMatrix(asrloss.ASGLoss):
    """Takes the kernel of large vocabularies for a small one."""

    def graphs(self, frames, targets):
        numerator, (sign, denominator) = super().graphs(frames, targets)
        return numerator, (sign, denominator._replace(batch=_free_loop(self._topology, True)))

    def search_graph(self, frames, purpose):
        graph = super().search_graph(frames, purpose)
        if purpose != "best path":
            return graph
        return graph._replace(graphs=graph.graphs._replace(batch=_free_loop(self._topology, True)))


@dataclass(frozen=True)
class AsgMatrix(Asg):
    def construct(self, **options):
        return AsgByMatrix(num_replabels=self.replabels, garbage=self.garbage, **options)


class BigramGraphs(torch.nn.Module):
    """The graphs of LF-MMI with a learned bigram, written with the toolkit."""

    def __init__(self, size):
        super().__init__()
        self.scores = torch.nn.Parameter(torch.zeros(size + 1, size + 1))
        self.bigram = to_fsa(Mmi(size).lm_graph(), self.scores.detach().flatten())
        self.topology = asrloss.fsa.ctc_topo(size)

    def language_model(self):
        lm, scores = self.bigram.clone(), self.scores.double()
        lm.scores = (scores - scores.logsumexp(1, keepdim=True)).flatten()
        return lm

    def numerator(self, target):
        if isinstance(target, list):
            target = asrloss.fsa.linear_fsa(target)
        return self.aligned(asrloss.fsa.intersect(self.language_model(), target))

    def forward(self):
        return self.aligned(self.language_model())

    def aligned(self, graph):
        return asrloss.fsa.compose(self.topology.to(graph.device), graph)


@dataclass(frozen=True)
class Graphs(Case):
    """`GraphLoss`, given graphs that make it `Mmi`."""

    never_negative = False
    den_scale = 1.0
    learned = True

    @property
    def tokens(self):
        return Mmi(self.size).tokens

    @property
    def definition(self):
        return Mmi(self.size).definition

    def values(self):
        return Mmi(self.size, self.seed).values()

    def weights(self, values):
        return Mmi(self.size).weights(values)

    def construct(self, **options):
        graphs = BigramGraphs(self.size)
        return asrloss.GraphLoss(graphs.numerator, graphs, **options)


CASES = {
    "ctc": Ctc(),
    "ctc-modified": Ctc(topology="modified"),
    "ctc-chain": Ctc(topology="chain"),
    "mmi": Mmi(),
    "mmi-modified": Mmi(topology="modified"),
    "mmi-chain": Mmi(topology="chain"),
    "mmi-ngram": MmiNGram(),
    "mmi-fsa": MmiFsa(),
    "asg": Asg(),
    "asg-replabels": Asg(replabels=2),
    "asg-garbage": Asg(replabels=1, garbage=True),
    "asg-matrix": AsgMatrix(replabels=1),
    "graphs": Graphs(),
}
CORE = list(CASES.values())

for _path in sorted(Path(__file__).parent.glob("cases_*.py")):
    import_module(_path.stem)
