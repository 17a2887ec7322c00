"""`fallbacks`: how many utterances of real models a fast kernel hands on to a wider arithmetic."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import nn

import asrloss
from benchmarks import _an4, _text, _wav2vec2
from benchmarks._options import Options, Skipped
from benchmarks._table import Table, verdict

RATE = 0.01
ORDERS = (2, 3, 4)
MOST_SENTENCES = 3000
_TABLE = Table({"Model": 12, "Criterion": 24, "Utterances": 0, "Fallbacks": 0, "Target": 10})


def _row(model: str, criterion: str, utterances: int, fallbacks: int) -> str:
    bar = f"{verdict(fallbacks < RATE * utterances)}: {RATE:.0%}"
    return _TABLE.row(model, criterion, f"{utterances:,}", str(fallbacks), bar)


def _an4_rows(options: Options) -> Iterator[str]:
    for criterion, model, epoch in _an4.epochs(options.an4_runs):
        yield _row(f"AN4, {model}", criterion, epoch.utterances, epoch.fallbacks)


def _asg_with_bigram(columns: int, text: list[list[int]]) -> asrloss.ASGLoss:
    """The blank is one more token. Staying, and moves into and out of the blank, are free."""
    source, destination = torch.tensor([pair for line in text for pair in pairwise(line)]).T
    counts = 1 + torch.bincount(destination * columns + source, minlength=columns**2)
    moves = counts.view(columns, columns).log().log_softmax(0).fill_diagonal_(0)
    moves[0, :] = moves[:, 0] = 0
    criterion = asrloss.ASGLoss(columns, num_replabels=0, batch_first=True)
    with torch.no_grad():
        criterion.transitions[1:] = moves
    return criterion


def _criteria(columns: int, text: list[list[int]]) -> Iterator[tuple[str, nn.Module]]:
    yield "CTC", asrloss.CTCLoss(batch_first=True)
    yield "ASG, zero transitions", asrloss.ASGLoss(columns, num_replabels=0, batch_first=True)
    yield "ASG, bigram transitions", _asg_with_bigram(columns, text)
    for order in ORDERS:
        lm = asrloss.NGram.estimate(text, order, vocabulary=range(1, columns))
        yield f"LF-MMI, {order}-gram", asrloss.LFMMILoss(lm, batch_first=True)


def _wav2vec2_rows(options: Options) -> Iterator[str]:
    sentences = _text.sentences(options.text_folder)
    tokens, utterances = _wav2vec2.model_outputs(options.speech_folder, options.model_outputs)

    def spell(words: list[str]) -> list[int]:
        return [tokens[letter] for letter in "|".join(words)]

    text = [spell(words) for words in sentences[:: 1 + len(sentences) // MOST_SENTENCES]]
    targets = [spell(each.reference.split()) for each in utterances]
    scores, lengths = _wav2vec2.batch(utterances)
    for name, criterion in _criteria(scores.shape[2], text):
        _, stats = criterion(scores.requires_grad_(), targets, lengths, return_stats=True)
        yield _row("wav2vec2", name, len(utterances), stats.fallbacks)


def report(options: Options) -> Iterator[str]:
    yield _TABLE.header()
    reasons = []
    for model, rows in (("AN4", _an4_rows), ("wav2vec2", _wav2vec2_rows)):
        try:
            yield from rows(options)
        except Skipped as reason:
            reasons.append(f"for {model}, {reason}")
    if reasons:
        raise Skipped("; ".join(reasons))
