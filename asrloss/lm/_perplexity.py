"""How well a language model predicts some text."""

import math
from collections.abc import Iterable

import numpy as np

from asrloss._text import split_fields
from asrloss.lm._ngram import NGram


def perplexity(lm: NGram, texts: Iterable[str]) -> tuple[float, int]:
    """The perplexity over words and sentence ends, and the number of words that `lm` lacks.

    Those are left out, and the word after one has no history. What a model gives to `<unk>` depends
    on how it was made, so counting it would make models hard to compare.
    """
    trie, total, predicted, unknown = lm._trie, 0.0, 0, 0
    for text in texts:
        node = trie.start
        for symbol in [*map(lm._find, split_fields(text)), trie.end]:
            if symbol is None:
                node, unknown = 0, unknown + 1
                continue
            [log_prob], [ngram] = trie.step(np.array([node]), np.array([symbol]))
            node, total, predicted = int(trie.context[ngram]), total + log_prob, predicted + 1
    mean = -total / max(1, predicted)
    return math.exp(mean) if mean < math.log(np.finfo(float).max) else math.inf, unknown
