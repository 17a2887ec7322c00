"""Seeded inputs for each kind of workload, with the calls to time on them."""

import gzip
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import asrloss
from benchmarks import _denominators, _work
from benchmarks._draws import Draws, Shape
from benchmarks._peers import asg_all_sequences, asg_transcripts

SENTENCES_PER_PIECE = 4


@dataclass
class Problem:
    """A leaf of scores, and a module whose output on it is the summed loss."""

    module: nn.Module
    scores: Tensor
    arguments: tuple[Any, ...]
    work: _work.Work = field(default_factory=_work.Work)
    # Each peer maps the scores to the same loss.
    peers: dict[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    # Expected counts by parameter name, where they are far above 1 and so set the tolerance.
    counts: dict[str, Callable[[], Tensor]] = field(default_factory=dict)

    def loss(self, scores: Tensor) -> Tensor:
        return self.module(scores, *self.arguments)

    def prepared(self) -> "Problem":
        """With targets as they come from a loader's worker that has called `prepare`."""
        criterion: Any = self.module
        targets, lengths, *target_lengths = self.arguments
        sent = pickle.dumps(criterion.prepare(targets, *target_lengths))
        return replace(self, arguments=(pickle.loads(sent), lengths))

    def workspace_size(self) -> int:
        scorer = self.module.graph if isinstance(self.module, GraphTotal) else self.module
        return asrloss.workspace_size(scorer, self.scores, *self.arguments)

    def clear_gradients(self) -> None:
        self.scores.grad = None
        self.module.zero_grad()


class GraphTotal(nn.Module):
    """The sum of `graph_score` over a batch."""

    def __init__(self, graph: asrloss.Fsa) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, scores: Tensor, lengths: Tensor) -> Tensor:
        return asrloss.graph_score(self.graph, scores, lengths).sum()


class LayerTotal(nn.Module):
    """The sum of a batch-first layer's outputs."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, scores: Tensor) -> Tensor:
        return self.layer(scores).sum()


def _padded(transcripts: list[list[int]]) -> tuple[Tensor, Tensor]:
    rows = [torch.tensor(tokens) for tokens in transcripts]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.tensor([len(r) for r in rows])


def ctc(shape: Shape, peaky: bool) -> Problem:
    draws = Draws(shape, peaky)
    transcripts = [
        draws.tokens(min(draws.num_units(), 4 * frames // 10)) for frames in draws.lengths.tolist()
    ]
    targets, target_lengths = _padded(transcripts)
    arguments = (targets, draws.lengths, target_lengths)
    return Problem(
        asrloss.CTCLoss(reduction="sum"),
        draws.scores(draws.ctc_alignments(transcripts)),
        arguments,
        _work.ctc(transcripts, draws.lengths.tolist()),
        peers={"torch": lambda x: nn.functional.ctc_loss(x, *arguments, reduction="sum")},
    )


def delayed_ctc(shape: Shape, peaky: bool) -> Problem:
    """A delay penalty on `units` words with optional silence, of 4 letters if there is room."""
    draws = Draws(shape, peaky)
    letters = [chr(ord("\u4e00") + k) for k in range(shape.columns - 2)]
    ids = {token: k for k, token in enumerate([*letters, "SIL"], 1)}
    texts, spoken = [], []
    for frames in draws.lengths.tolist():
        count = draws.num_units()
        words = draws.rng.choice(letters, (count, min(4, frames // (2 * count + 1)))).tolist()
        texts.append(" ".join(map("".join, words)))
        pauses = draws.rng.integers(2, size=count).tolist()
        said = (word + ["SIL"] * pause for word, pause in zip(words, pauses, strict=True))
        spoken.append([ids[token] for word in said for token in word])
    lexicon = asrloss.Lexicon.from_characters(
        letters, tokens=ids, word_separator=None, silence="SIL"
    )
    criterion = asrloss.CTCLoss(reduction="sum", delay_penalty=0.01, lexicon=lexicon)
    return Problem(criterion, draws.scores(draws.ctc_alignments(spoken)), (texts, draws.lengths))


def asg(shape: Shape, peaky: bool) -> Problem:
    draws = Draws(shape, peaky)
    lengths = draws.lengths
    # Non-zero steps leave no equal neighbours, which would merge and shorten the transcript.
    transcripts = [
        (np.cumsum(draws.tokens(draws.num_units())) % shape.columns).tolist() for _ in lengths
    ]
    targets, target_lengths = _padded(transcripts)
    scores = draws.scores(
        [
            draws.stretch(tokens, [1] * len(tokens), frames)
            for tokens, frames in zip(transcripts, lengths.tolist(), strict=True)
        ]
    )
    criterion = asrloss.ASGLoss(shape.columns, num_replabels=0, reduction="sum")
    transitions = criterion.transitions
    with torch.no_grad():
        transitions.copy_(draws.normal(*transitions.shape))

    def loop(x: Tensor) -> Tensor:
        numerator = asg_transcripts(x, transitions, targets, lengths, target_lengths)
        return (asg_all_sequences(x, transitions, lengths) - numerator).sum()

    def counts() -> Tensor:
        weights = transitions.detach().double().requires_grad_()
        total = asg_all_sequences(scores.detach().double(), weights, lengths).sum()
        return torch.autograd.grad(total, weights)[0]

    rows = zip(transcripts, lengths.tolist(), strict=True)
    return Problem(
        criterion,
        scores,
        (targets, lengths, target_lengths),
        _work.transcripts((len(row), len({*row}), len(row), frames) for row, frames in rows)
        + _work.denominator(shape.columns**2, shape.columns, lengths.tolist(), learned=True),
        peers={"PyTorch loop": loop},
        counts={"transitions": counts},
    )


def _bigram_work(draws: Draws, transcripts: list[list[int]], *, learned: bool) -> _work.Work:
    columns, lengths = draws.shape.columns, draws.lengths.tolist()
    pairs = _work.denominator((columns - 1) ** 2, columns, lengths, learned=learned)
    return _work.ctc(transcripts, lengths) + pairs


def _full_bigram(draws: Draws, num_tokens: int) -> asrloss.Fsa:
    table = draws.normal(num_tokens + 1, num_tokens + 1).log_softmax(1).tolist()
    lines = []
    for state, row in enumerate(table):
        lines += [f"{state} {token} {token} {row[token]}" for token in range(1, num_tokens + 1)]
        lines.append(f"{state} {num_tokens + 1} -1 {row[0]}")
    return asrloss.Fsa.from_str("\n".join([*lines, str(num_tokens + 1)]))


def mmi_bigram(shape: Shape, peaky: bool) -> Problem:
    """1,000 words of 2 to 7 phones; one in three has a variant that differs in one phone."""
    draws = Draws(shape, peaky)
    rng = draws.rng
    phones = [f"P{k}" for k in range(1, shape.columns - 1)]
    ids = {phone: k for k, phone in enumerate([*phones, "SIL"], 1)}
    entries = {}
    for k in range(1000):
        spelling = rng.integers(len(phones), size=rng.integers(2, 8))
        variant = spelling.copy()
        changed = rng.integers(len(variant))
        variant[changed] = (variant[changed] + rng.integers(1, len(phones))) % len(phones)
        spellings = [spelling, variant] if k % 3 == 0 else [spelling]
        entries[f"W{k}"] = [[phones[p] for p in each] for each in spellings]

    texts, spoken = [], []
    for _ in range(shape.batch):
        words = [f"W{k}" for k in rng.integers(len(entries), size=draws.num_units())]
        said = ["SIL"] * int(rng.integers(2))
        for word in words:
            said += entries[word][rng.integers(len(entries[word]))] + ["SIL"] * int(rng.integers(2))
        texts.append(" ".join(words))
        spoken.append([ids[phone] for phone in said])

    criterion = asrloss.LFMMILoss(
        _full_bigram(draws, len(ids)),
        lexicon=asrloss.Lexicon(entries, tokens=ids, silence="SIL"),
        reduction="sum",
    )
    scores = draws.scores(draws.ctc_alignments(spoken))
    return Problem(
        criterion, scores, (texts, draws.lengths), _bigram_work(draws, spoken, learned=False)
    )


def mmi_learned(shape: Shape, peaky: bool) -> Problem:
    draws = Draws(shape, peaky)
    transcripts = [draws.tokens(draws.num_units()) for _ in range(shape.batch)]
    bigram = asrloss.LearnedBigram(shape.columns - 1)
    with torch.no_grad():
        bigram.scores.copy_(draws.normal(*bigram.scores.shape))
    return Problem(
        asrloss.LFMMILoss(bigram, reduction="sum"),
        draws.scores(draws.ctc_alignments(transcripts)),
        (transcripts, draws.lengths),
        _bigram_work(draws, transcripts, learned=True),
    )


def mmi_pieces(shape: Shape, peaky: bool) -> Problem:
    """A back-off bigram, estimated from other sentences that Zipf's law draws in the same way."""
    draws = Draws(shape, peaky)
    pieces = np.arange(1, shape.columns)
    count = shape.batch + SENTENCES_PER_PIECE * len(pieces)
    ends = np.cumsum([draws.num_units() for _ in range(count)])
    text = draws.rng.choice(pieces, ends[-1], p=1 / pieces / (1 / pieces).sum())
    sentences = [each.tolist() for each in np.split(text, ends[:-1])]
    transcripts = sentences[: shape.batch]
    lm = asrloss.NGram.estimate(sentences[shape.batch :], 2, vocabulary=pieces.tolist())
    return Problem(
        asrloss.LFMMILoss(lm, reduction="sum"),
        draws.scores(draws.ctc_alignments(transcripts)),
        (transcripts, draws.lengths),
    )


def word_pieces(shape: Shape, peaky: bool) -> Problem:
    """Texts of `units` letters, joined from pieces that Zipf's law draws in the file's order."""
    if shape.graph is None:
        raise ValueError("a word-piece workload needs the path of its pieces")
    draws = Draws(shape, peaky)
    pieces = shape.graph.read_text("utf-8").split()
    sizes = np.array([len(piece) for piece in pieces])
    texts, alignments, sizes_of_graphs = [], [], []
    for frames in draws.lengths.tolist():
        chosen, left = [], draws.num_units()
        while left:
            odds = (sizes <= left) / np.arange(1, len(pieces) + 1)
            chosen.append(int(draws.rng.choice(len(pieces), p=odds / odds.sum())))
            left -= sizes[chosen[-1]]
        texts.append("".join(pieces[k] for k in chosen))
        alignments.append(draws.stretch(chosen, [1] * len(chosen), frames))
        found = [count for piece in pieces if (count := texts[-1].count(piece))]
        sizes_of_graphs.append((sum(found), len(found), len(chosen), frames))
    criterion = asrloss.WordPieceLoss(pieces, "none", reduction="sum")
    return Problem(
        criterion,
        draws.scores(alignments),
        (texts, draws.lengths),
        _work.transcripts(sizes_of_graphs),
    )


def conv_transduce(shape: Shape, peaky: bool) -> Problem:
    """200 entries of `units` tokens, with a kernel of 7 and a stride of 4, on every frame."""
    draws = Draws(shape, peaky)
    draws.lengths.fill_(shape.frames)
    entries = [draws.tokens(draws.num_units()) for _ in range(200)]
    spoken = draws.rng.integers(len(entries), size=(shape.batch, shape.frames // 8))
    alignments = draws.ctc_alignments([[k for i in row for k in entries[i]] for row in spoken])
    scores = draws.scores(alignments).detach().transpose(0, 1).contiguous().requires_grad_()
    kernel, stride = 7, 4
    windows = shape.batch * -(-shape.frames // stride)
    operations = windows * _work.ctc(entries, [kernel] * len(entries)).operations
    layer = asrloss.ConvTransduce1d(entries, kernel, stride, blank=0)
    return Problem(LayerTotal(layer), scores, (), _work.Work(operations, scores.numel()))


def denominator(shape: Shape, peaky: bool) -> Problem:
    draws = Draws(shape, peaky)
    if shape.graph is None:
        text = _denominators.generate(shape.states, shape.arcs, shape.columns)
    else:
        text = gzip.decompress(shape.graph.read_bytes()).decode()
    graph = asrloss.Fsa.from_openfst(text, acceptor=False)
    labels = graph.labels[graph.labels >= 0]
    work = _work.denominator(len(labels), len(labels.unique()), draws.lengths.tolist())
    scores = draws.scores(_denominators.walks(text, draws.lengths.tolist(), draws.rng))
    return Problem(GraphTotal(graph), scores, (draws.lengths,), work)
