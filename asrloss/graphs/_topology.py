"""Topologies: which columns a token has, and how it may spread over frames."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from asrloss._arguments import choice
from asrloss.engine._runtime import native
from asrloss.fsa import Fsa
from asrloss.graphs._lexicon import Lexicon
from asrloss.graphs._targets import PreparedTargets

TOPOLOGIES = ("standard", "modified", "chain")


class Topology(NamedTuple):
    """One of `TOPOLOGIES`, or "asg", over a hashable, rising sequence of token ids."""

    name: str
    tokens: Sequence[int]
    blank: int | None = None
    num_replabels: int = 0
    garbage: bool = False

    @property
    def num_outputs(self) -> int:
        if self.blank is not None:
            return max([self.blank, *self.tokens[-1:]]) + 1
        if self.name == "chain":
            return 2 * len(self.tokens)
        return self.num_replabels + len(self.tokens) + self.garbage

    def numerators(self, targets: PreparedTargets, lm: Fsa | None = None) -> native.GraphBatch:
        """Each target's alignments. Their parameters are the arc scores of `lm`, if given."""
        grammar = None if lm is None else self._compose(lm)[0]
        rest = targets._splits, grammar, torch.get_num_threads()
        if targets._weights is None:
            return _native(self).compile_tokens(targets._labels, *rest)
        return _native(self).compile_lattices(targets._labels, targets._weights, *rest)

    def denominator(self, lm: Fsa | None = None) -> native.GraphBatch:
        """The alignments of all that `lm` accepts, or of every sequence."""
        return _free_loop(self) if lm is None else self._compose(lm)[1]

    def _compose(self, lm: Fsa) -> tuple[native.Grammar, native.GraphBatch]:
        cache = lm._cache
        if self not in cache:
            zero_is_epsilon = self.blank in (0, None) and 0 not in self.tokens[:1]
            try:
                grammar = native.Grammar(lm._arcs.numpy(), int(lm._num_states[0]), zero_is_epsilon)
                cache[self] = grammar, _native(self).denominator(grammar)
            except ValueError as error:
                raise ValueError(f"lm: {error}") from None
        return cache[self]


@functools.lru_cache(maxsize=32)
def _native(topology: Topology) -> native.Topology:
    return native.Topology(
        native.TopologyKind.__members__[topology.name],
        topology.tokens,
        -1 if topology.blank is None else topology.blank,
        topology.num_replabels,
        topology.num_outputs - 1 if topology.garbage else -1,
        topology.num_outputs,
    )


@functools.lru_cache(maxsize=4)
def _free_loop(topology: Topology) -> native.GraphBatch:
    return _native(topology).denominator(None)


def lexicon_tokens(
    lexicon: Lexicon, num_tokens: int | None, blank: int | None = None
) -> tuple[int, ...]:
    """The lexicon's token ids without the blank, checked against `num_tokens`."""
    if blank in lexicon._used_ids:
        token = next(name for name, i in lexicon.tokens.items() if i == blank)
        raise ValueError(f"blank is {blank}, but that is the id of the lexicon's token {token!r}")
    if blank is not None and lexicon._blank not in (None, blank):
        raise ValueError(
            f"blank is {blank}, but the lexicon's table has its blank at {lexicon._blank}; "
            f"pass blank={lexicon._blank}"
        )
    tokens = tuple(sorted(set(lexicon.tokens.values()) - {blank}))
    if num_tokens not in (None, len(tokens)):
        raise ValueError(f"num_tokens is {num_tokens}, but the lexicon has {len(tokens)} tokens")
    return tokens


@functools.lru_cache(maxsize=32)
def _numbered_tokens(num_tokens: int, blank: int) -> Sequence[int]:
    if blank > num_tokens:
        raise ValueError(
            f"blank is {blank}, but {num_tokens} tokens have only columns 0 to {num_tokens}"
        )
    if blank in (0, num_tokens):  # a range is quick to hash
        return range(1, num_tokens + 1) if blank == 0 else range(num_tokens)
    return (*range(blank), *range(blank + 1, num_tokens + 1))


def ctc_topology(
    name: str, blank: int, num_tokens: int | None, lexicon: Lexicon | None
) -> Topology:
    """One of `TOPOLOGIES` over the lexicon's tokens, or else over ids 0 to V but for the blank."""
    own_blank = None if choice("topology", name, TOPOLOGIES) == "chain" else blank
    if lexicon is not None:
        return Topology(name, lexicon_tokens(lexicon, num_tokens, own_blank), own_blank)
    return Topology(name, _numbered_tokens(num_tokens or 0, own_blank or 0), own_blank)
