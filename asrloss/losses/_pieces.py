"""Word pieces, and targets as the units that pieces are made of."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from asrloss._arguments import Integers, describe
from asrloss._spellings import Spellings
from asrloss._text import split_fields
from asrloss.engine._runtime import native
from asrloss.lexicon._lexicon import Lexicon
from asrloss.losses.base._targets import PreparedTargets, Targets, prepare
from asrloss.losses.base._topology import Topology, check_tokens, lexicon_tokens


class PieceSet:
    """A unit is a code point, or with a lexicon the id of one of its tokens.

    Attributes:
        names: each piece as a string, or with a lexicon as a tuple of its tokens.
    """

    def __init__(
        self, pieces: Any, blank: str, word_prefix: str | None, lexicon: Lexicon | None
    ) -> None:
        if isinstance(pieces, str | bytes | set | frozenset) or not isinstance(pieces, Iterable):
            raise TypeError(f"pieces must be a list of strings, not {describe(pieces)}")
        if word_prefix is not None and not (isinstance(word_prefix, str) and len(word_prefix) == 1):
            raise ValueError(f"word_prefix must be one character, not {describe(word_prefix)}")
        if word_prefix is not None and lexicon is not None:
            raise ValueError("word_prefix has no use with a lexicon, which spells the words itself")
        self._blank, self._lexicon, self._word_prefix = blank, lexicon, word_prefix
        self._ids = {} if lexicon is None else dict(lexicon.tokens)
        self._spelling = Spellings(self._ids)
        self.names = tuple(self._name(i, piece) for i, piece in enumerate(pieces))
        if not self.names:
            raise ValueError("pieces is empty")
        if lexicon is None:
            self._characters = set(itertools.chain(*self.names))
            self._spelling = Spellings(self._characters)
        unit = ord if lexicon is None else self._ids.__getitem__
        self._units = [tuple(map(unit, name)) for name in self.names]
        places: dict[tuple[int, ...], int] = {}
        for i, units in enumerate(self._units):
            if places.setdefault(units, i) != i:
                raise ValueError(f"pieces {places[units]} and {i} are both {self.names[i]!r}")
        self.native = native.Pieces(self._units, native.PieceBlank.__members__[blank])
        ids = range(len(self.names)) if lexicon is None else lexicon_tokens(lexicon, None)
        self._targets = Topology("asg", ids)

    def __repr__(self) -> str:
        """All that `native` is made of."""
        return f"PieceSet({self._units}, {self._blank!r})"

    def _name(self, index: int, piece: Any) -> Sequence[str]:
        if not isinstance(piece, str if self._lexicon is None else Sequence):
            raise TypeError(f"pieces: piece {index} must be a string, not {describe(piece)}")
        if not piece:
            raise ValueError(f"pieces: piece {index} is empty")
        if self._lexicon is None:
            return piece
        tokens = piece
        if isinstance(piece, str):
            tokens = (
                [piece] if self._spelling(piece) in self._ids else self._spelling.letters(piece)
            )
        for token in tokens:
            if not isinstance(token, str) or self._spelling(token) not in self._ids:
                raise ValueError(
                    f"pieces: {token!r} of piece {index}, {piece!r}, is no token of the lexicon"
                )
        return tuple(map(self._spelling, tokens))

    def units(self, ids: Sequence[int]) -> list[int]:
        """What a sequence of pieces spells."""
        return [unit for i in ids for unit in self._units[i]]

    def prepare(self, targets: Targets, target_lengths: Integers | None) -> PreparedTargets:
        """Lattices of units."""
        if isinstance(targets, np.ndarray) and targets.dtype.kind in "UO":
            targets = targets.tolist()
        is_text = isinstance(targets, list | tuple) and targets and isinstance(targets[0], str)
        if is_text and self._lexicon is None:
            prepared = self._from_texts(targets, target_lengths)
        else:
            prepared = prepare(targets, target_lengths, self._lexicon)
            if prepared._weights is None:
                prepared = self._from_ids(prepared)
        return prepared

    def numerators(
        self, targets: PreparedTargets, repeats: bool, grammar: Any, as_units: bool
    ) -> "native.GraphBatch":
        """Each lattice's alignments. One that cannot be split into pieces is an error."""
        options = repeats, grammar, as_units, torch.get_num_threads()
        graphs, stuck = self.native.numerators(targets._native(), *options)
        for n, state in enumerate(stuck):
            if state >= 0:
                raise ValueError(f"targets, utterance {n}: {self._explain(targets, n, state)}")
        return graphs

    def _from_texts(self, texts: Any, target_lengths: Integers | None) -> PreparedTargets:
        if target_lengths is not None:
            raise ValueError("target_lengths must be None with strings, which know their lengths")
        spelled = []
        for n, text in enumerate(texts):
            if not isinstance(text, str):
                raise TypeError(f"targets: utterance {n} must be a string, not {describe(text)}")
            words = split_fields(text)
            if not self._characters.issuperset("".join(words)):
                words = ["".join(self._spelling.letters(word)) for word in words]
            prefix = self._word_prefix
            spelled.append(" ".join(words) if prefix is None else prefix.join(["", *words]))
        units = np.frombuffer("".join(spelled).encode("utf-32-le", "surrogatepass"), "<i4")
        lengths = list(map(len, spelled))
        return PreparedTargets._of(units, None, np.cumsum([0, *lengths]), lengths, 0)._as_lattices()

    def _from_ids(self, targets: PreparedTargets) -> PreparedTargets:
        check_tokens(targets, self._targets)
        if self._lexicon is not None:
            return targets._as_lattices()
        lattices = prepare(list(map(self.units, targets._rows)), None, None)._as_lattices()
        lattices._lengths = targets._lengths
        return lattices

    def _explain(self, targets: PreparedTargets, n: int, state: int) -> str:
        arcs = targets._labels[targets._splits[n] : targets._splits[n + 1]]
        rest = arcs[(arcs[:, 0] >= state) & (arcs[:, 2] >= 0), 2].tolist()
        if self._lexicon is not None:
            token = self._lexicon._names.get(rest[0], rest[0])
            return f"no piece goes on from the token {token!r}"
        text = "".join(chr(min(unit, 0x10FFFF)) for unit in rest[:20])
        advice = "with no lexicon, the pieces must spell its very characters"
        if text.startswith(" "):
            advice = "if the pieces mark where words start, pass that mark as word_prefix"
        return f"no piece fits the start of {text!r}; {advice}"
