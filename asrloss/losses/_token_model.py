"""The language models that LF-MMI takes, as graphs over a topology's tokens."""

import warnings
from typing import Any

import torch

from asrloss._arguments import integer
from asrloss.fsa import Fsa
from asrloss.lexicon._lexicon import Lexicon
from asrloss.lm._back_off import BackOffBigram
from asrloss.lm._bigram import LearnedBigram
from asrloss.lm._ngram import NGram
from asrloss.lm._symbols import require_tokens, spells
from asrloss.losses.base._topology import TokenGraph, Topology

TokenModel = NGram | LearnedBigram | Fsa


def count_tokens(lm: TokenModel, blank: int) -> int:
    if isinstance(lm, LearnedBigram):
        return lm.num_tokens
    labels = lm.labels.unique().tolist() if isinstance(lm, Fsa) else lm.vocabulary
    ids = [label for label in labels if not isinstance(label, str)]
    if len(ids) < len(labels):
        raise ValueError("lm is over strings, so LFMMILoss needs lexicon= to give them ids")
    return integer("the highest label of lm", max([blank, *ids]), least=1)


def ngram_graph(lm: NGram, topology: Topology, lexicon: Lexicon | None) -> TokenGraph:
    symbols = _symbols(lm, topology, lexicon)
    return BackOffBigram.of(lm, symbols) or lm.to_fsa(symbols=symbols)


def _symbols(lm: NGram, topology: Topology, lexicon: Lexicon | None) -> dict[Any, int]:
    """Checked first, or a token 0 that the criterion lacks would pass for epsilon."""
    tokens = set(topology.tokens)
    if lexicon is not None and lm._is_over_strings:
        symbols = {name: i for name, i in lexicon.tokens.items() if i in tokens}
        require_tokens(lm, symbols, spells(lexicon), "a model of words belongs to BeamDecoder")
        return symbols
    for word in lm.vocabulary:
        if word not in tokens:
            why = "is the blank" if word == topology.blank else "is not a token"
            raise ValueError(
                f"lm: label {word!r} {why}; see vocabulary= of NGram.estimate, and leave "
                "padding out of its sequences"
            )
    return {word: int(word) for word in lm.vocabulary}


def warn_of_missing_tokens(
    labels: torch.Tensor, topology: Topology, lexicon: Lexicon | None
) -> None:
    needed = topology.tokens if lexicon is None else lexicon._used_ids
    if missing := sorted(set(needed) - set(labels.unique().tolist())):
        name = missing[0] if lexicon is None else lexicon._names[missing[0]]
        warnings.warn(
            f"lm never allows {len(missing)} of the tokens, such as {name!r}, so a transcript "
            "that needs one has no path; see vocabulary= of NGram.estimate",
            stacklevel=3,
        )
