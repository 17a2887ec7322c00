"""The meaning of the word-piece, duration, STC and OTC losses. Nothing here imports asrloss.

Each is stated twice: by `paths` or `get` for the enumeration of oracle.py, and by `moves` for the
recursion of recursion.py. test_oracle.py compares the two.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby, pairwise, product

import numpy as np
from oracle import END, Path, Words

STAR, WORD = "*", "|"


def divisions(columns, whole=()):
    """Each way to cut columns into (column, frames) segments. Runs of `whole` are never cut."""
    ways = [[]]
    for before, column in pairwise((None, *columns)):
        cut = [[*way, (column, 1)] for way in ways if column != before or column not in whole]
        ways = cut + [[*way[:-1], (column, way[-1][1] + 1)] for way in ways if column == before]
    return ways


class _OwnLabels:
    def to_labels(self, tokens):
        return tuple(tokens)

    def to_tokens(self, labels):
        return list(labels)


@dataclass(frozen=True)
class Pieces(_OwnLabels):
    """Piece i reads column i. The weights, if `bigram`, are a (C + 1, C + 1) table, flattened."""

    pieces: tuple
    blank: str = "none"
    repeats: bool = True
    bigram: bool = False

    @property
    def columns(self):
        return tuple(range(len(self.pieces) + (self.blank != "none")))

    def move(self, before, column):
        width = len(self.columns) + 1
        index = (0 if before is None else 1 + before) * width + column % width  # END is the last
        return (index,) if self.bigram else ()

    def paths(self, frames):
        blank = len(self.pieces)
        for columns in product(self.columns, repeat=frames):
            arcs = sum((self.move(*pair) for pair in pairwise((None, *columns, END))), ())
            for way in divisions(columns, (blank,) if self.repeats else self.columns):
                read = [column for column, _ in way]
                alternates = [k == blank for k in read] == [True, False] * (len(read) // 2) + [True]
                if self.blank != "forced" or alternates:
                    yield Path(columns, sum((self.pieces[k] for k in read if k != blank), ()), arcs)

    def moves(self, before, _):
        """For an optional blank and no repeats."""
        spellings = (*self.pieces, None)
        return [(END, None, None, self.move(before, END))] + [
            (k, None if k == before else spellings[k], (k, 0), self.move(before, k))
            for k in self.columns
        ]


@dataclass(frozen=True)
class Durations(_OwnLabels):
    """The weights are an (L + 1 + D + 1, L) table: transitions, durations and the extension."""

    tokens: tuple
    longest: int
    repeats: bool = True

    @property
    def columns(self):
        return tuple(range(len(self.tokens)))

    def move(self, before, column):
        return column if before is None else (1 + column) * len(self.tokens) + before

    def lasting(self, column, frames):
        """Row `longest + 1` is the extension."""
        return (len(self.tokens) + frames) * len(self.tokens) + column

    def paths(self, frames):
        for columns in product(self.columns, repeat=frames):
            for way in divisions(columns, () if self.repeats else self.columns):
                read = [column for column, _ in way]
                arcs = [self.move(*pair) for pair in pairwise((None, *read))]
                for column, length in way:
                    arcs.append(self.lasting(column, min(length, self.longest)))
                    arcs += [self.lasting(column, self.longest + 1)] * (length - self.longest)
                yield Path(columns, tuple(self.tokens[k] for k in read), tuple(arcs))

    def moves(self, before, length):
        closing = () if before is None else (self.lasting(before, length),)
        found = [(END, None, None, closing)] + [
            (k, token, (k, 1), (*closing, self.move(before, k)))
            for k, token in enumerate(self.tokens)
        ]
        if length == self.longest:
            found.append((before, None, (before, length), (self.lasting(before, length + 1),)))
        elif before is not None:
            found.append((before, None, (before, length + 1), ()))
        return found


@dataclass(frozen=True, eq=False)
class _Flawed:
    """A numerator. Its weights are `fixed`, and then the log weight of each wanted sequence."""

    tokens: tuple
    blank: int
    fixed: tuple
    wanted: tuple  # (sequence, log weight)

    @property
    def weights(self):
        return np.array([*self.fixed, *(weight for _, weight in self.wanted)])

    def within(self, frames):
        """Without the sequences that are too long, which would only slow the enumeration."""
        short = (each for each in self.wanted if len(each[0]) - each[0].count(WORD) <= frames)
        return replace(self, wanted=tuple(short))

    def get(self, labels, default):
        """What `oracle.term` asks of its `wanted`: the log weight of a path's labels."""
        return math.log(total) if (total := _odds(self, labels)) else default

    def moves(self, before, rest):
        """The state is what is left of a wanted sequence, or 0 before one is chosen."""
        if rest != 0:
            return [(k, None, state, arcs) for k, state, arcs in self.steps(before, rest)]
        return [
            (column, None, state, (*arcs, index))
            for index, (sequence, _) in enumerate(self.wanted, len(self.fixed))
            for column, state, arcs in self.steps(None, sequence)
        ]


@cache
def _odds(numerator, labels):
    return sum(math.exp(w) * numerator.odds(labels, each) for each, w in numerator.wanted)


class Insertions(_Flawed):
    """STC. `fixed` is (ln p,)."""

    def odds(self, labels, sequence):
        unread = iter(labels)
        contains = all(token in unread for token in sequence)
        return math.exp(self.fixed[0]) ** (len(labels) - len(sequence)) if contains else 0

    def steps(self, _, rest):
        yield self.blank, (None, rest), ()
        yield from ((k, (None, rest), (0,)) for k in self.tokens if (k,) != rest[:1])
        yield (rest[0], (None, rest[1:]), ()) if rest else (END, None, ())


class Stars(_Flawed):
    """OTC. `fixed` is the self-loop's weight, the bypass's, and -ln V.

    In a sequence, WORD stands for any number of stars, and a tuple for a choice of symbols.
    """

    def odds(self, labels, sequence):
        return _ways(labels, sequence, math.exp(self.fixed[0]), math.exp(self.fixed[1]))

    def steps(self, before, rest):
        yield self.blank, (None, rest), ()
        for symbol, left, arcs in [(before, rest, ()), *self._starts(before, rest)]:
            if symbol == STAR:
                yield from ((k, (STAR, left), (*arcs, 2)) for k in self.tokens)
            elif symbol is not None:
                yield symbol, (symbol, left), arcs

    def _starts(self, before, rest):
        if not rest:
            yield END, None, ()
        elif rest[0] == WORD:
            yield from [(STAR, rest, (0,))] * (before != STAR)
            yield from self._starts(before, rest[1:])
        else:
            yield from ((k, rest[1:], (1,) * (k == STAR)) for k in rest[0] if k != before)


def _ways(labels, sequence, loop, bypass):
    if not sequence:
        return 0 if labels else 1
    if sequence[0] == WORD:
        more = _ways(labels[1:], sequence, loop, bypass) if labels[:1] == (STAR,) else 0
        return loop * more + _ways(labels, sequence[1:], loop, bypass)
    if not labels or labels[0] not in sequence[0]:
        return 0
    return (bypass if labels[0] == STAR else 1) * _ways(labels[1:], sequence[1:], loop, bypass)


@dataclass(frozen=True)
class StarPaths:
    """CTC in which any frame of a token may count as the star's instead, at weight 2."""

    columns: tuple
    blank: int

    def paths(self, frames):
        for columns in product(self.columns, repeat=frames):
            for read in product(*({k, k if k == self.blank else STAR} for k in columns)):
                labels = tuple(k for k, _ in groupby(read) if k != self.blank)
                yield Path(columns, labels, (2,) * read.count(STAR))


@dataclass(frozen=True)
class MarkedWords(Words):
    """The derivations of OTC, as `Stars` reads them."""

    bypass: bool = True

    def derivations(self, text):
        lines = [(word, (WORD, *ids), p) for word, ids, p in self.lines]
        lines += [(word, (WORD, STAR), 1.0) for word in set(text.split()) if self.bypass]
        for symbols, p in Words(lines, self.silence, self.silence_prob).derivations(text):
            yield (*(k if k == WORD else (k,) for k in symbols), WORD), p


def edit_distance(one, other):
    if not one or not other:
        return len(one) + len(other)
    row = list(range(len(other) + 1))
    for i, a in enumerate(one, 1):
        above, row = row, [i]
        for j, b in enumerate(other, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (a != b)))
    return row[-1]
