"""Language models in ARPA form."""

import math
import re
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from asrloss._arguments import quote
from asrloss._text import StrPath, iter_blocks
from asrloss.fsa.io._fields import Rows
from asrloss.lm._trie import MAX_ORDER, Trie

BEGIN, END = "<s>", "</s>"

_COUNT = re.compile(r"ngram ([0-9]{1,9}) ?= ?([0-9]{1,18})")
_HEADING = re.compile(r"\\([0-9]{1,9})-grams:")
_IRSTLM = {
    "iARPA": "whose numbers are not yet interpolated; convert it with `compile-lm --text=yes`",
    "qARPA": "whose numbers are indexes into a code book; use the model that it was quantised from",
}
# Some toolkits round a probability of one to a little more.
_ROUNDING = 1e-3
# Sums of back-offs must stay finite in float32.
_MAX_BACKOFF = 1e30


@dataclass
class _Section:
    """The n-grams of one length, in pieces, with their values in log10."""

    declared: int
    header_line: int
    words: list[np.ndarray] = field(default_factory=list)
    values: list[np.ndarray] = field(default_factory=list)  # log probability and back-off
    lines: list[np.ndarray] = field(default_factory=list)


def read_arpa(path: StrPath, encoding: str | None) -> tuple[tuple[str, ...], Trie]:
    """The sorted vocabulary of an ARPA file, and its model in natural logarithms."""
    reader = _Reader(path)
    for number, block in iter_blocks(path, encoding):
        reader.read(Rows(block, number))
    reader.finish()
    vocabulary = tuple(sorted(reader.index.keys() - {BEGIN, END}))
    symbols = {word: i for i, word in enumerate((*vocabulary, END, BEGIN))}
    renumber = np.array([symbols[word] for word in reader.index], np.int32)
    return vocabulary, _build(path, reader.sections, renumber, len(symbols))


class _Reader:
    def __init__(self, path: StrPath) -> None:
        self.path = path
        self.index: dict[str, int] = {}
        self.sections: list[_Section] = []
        self.started = self.ended = False
        self.length = 0  # of the n-grams being read; 0 in the header
        self.last_line = 0

    def read(self, rows: Rows) -> None:
        """N-grams start with a number and are read in runs, and the few other lines one by one."""
        others = np.flatnonzero(np.isnan(rows.numbers[rows.ids[rows.starts]])).tolist()
        first = 0
        for row in [*others, len(rows)]:
            if first < row and self.started and not self.ended:
                self._read_ngrams(rows, slice(first, row))
            if row < len(rows):
                self._read_line(rows[row], int(rows.lines[row]))
            first = row + 1
        self.last_line = int(rows.lines.max(initial=self.last_line))

    def finish(self) -> None:
        if not self.started:
            raise ValueError(f"{self.path}: no line reads \\data\\, so this is not an ARPA file")
        if not self.ended:
            raise ValueError(
                f"{self.path}: there is no \\end\\ after line {self.last_line}; "
                "the file is cut short"
            )
        for length, section in enumerate(self.sections, 1):
            if (count := sum(map(len, section.lines))) != section.declared:
                self._fail(
                    section.header_line,
                    f"the header declares {section.declared} {length}-grams, but there are {count}",
                )
        if END not in self.index:
            raise ValueError(f"{self.path}: the model has no {END}, so no sentence could end")

    def _fail(self, line: int, cause: str) -> NoReturn:
        raise ValueError(f"{self.path}, line {line}: {cause}")

    def _read_line(self, fields: list[str], line: int) -> None:
        text = " ".join(fields)
        if not self.started:
            if fields[0] in _IRSTLM:
                self._fail(line, f"this is IRSTLM's {fields[0]}, {_IRSTLM[fields[0]]}")
            self.started = text == "\\data\\"
        elif self.ended:
            if text == "\\data\\":
                self._fail(line, "a second model starts here")
        elif text == "\\end\\":
            self.ended = True
        elif heading := _HEADING.fullmatch(text):
            self.length = int(heading[1])
            if not 1 <= self.length <= len(self.sections):
                self._fail(line, f"the header declares no {self.length}-grams")
        elif self.length:
            self._fail(line, f"{quote(fields[0])} is not a log probability")
        else:
            count, length = _COUNT.fullmatch(text), len(self.sections) + 1
            if not count or int(count[1]) != length:
                self._fail(
                    line, f"expected 'ngram {length}=COUNT' or '\\1-grams:', not {quote(text)}"
                )
            if length > MAX_ORDER:
                self._fail(line, f"the order is above the limit of {MAX_ORDER}")
            self.sections.append(_Section(int(count[2]), line))

    def _read_ngrams(self, rows: Rows, span: slice) -> None:
        length, starts, widths = self.length, rows.starts[span], rows.widths[span]
        if not length:
            self._read_line(rows[span.start], rows.lines[span.start])

        def refuse(broken: np.ndarray, fields: np.ndarray, cause: str) -> None:
            if broken.any():
                row = broken.argmax()
                self._fail(rows.lines[span][row], f"{quote(rows.names[fields[row]])} {cause}")

        if (wrong := (widths <= length) | (widths > length + 2)).any():
            self._fail(
                rows.lines[span][wrong.argmax()],
                f"a {length}-gram has a log probability, {length} word(s) and an optional "
                f"back-off, but this line has {widths[wrong.argmax()]} field(s)",
            )
        firsts, lasts = rows.ids[starts], rows.ids[starts + widths - 1]
        log_prob = rows.numbers[firsts]
        backoff = np.where(widths == length + 2, rows.numbers[lasts], 0.0)
        refuse(log_prob > _ROUNDING, firsts, "is not a log probability")
        refuse(~(backoff <= _MAX_BACKOFF), lasts, "is not a back-off weight")

        grams = rows.ids[starts[:, None] + np.arange(1, length + 1)]
        used, places = np.unique(grams, return_inverse=True)
        count, index = len(self.index), self.index
        numbered = [index.setdefault(rows.names[i], len(index)) for i in used.tolist()]
        words = np.array(numbered, np.int32)[places.reshape(grams.shape)]
        if length > 1 and len(index) > count:
            stray = (words >= count) & ~np.isnan(rows.numbers[grams])
            culprits = grams[np.arange(len(grams)), stray.argmax(axis=1)]
            refuse(stray.any(1), culprits, "is not a word of the model; is a word missing here?")
        section = self.sections[length - 1]
        section.words.append(words)
        section.values.append(np.c_[log_prob, backoff])
        section.lines.append(rows.lines[span])


def _build(path: StrPath, sections: list[_Section], renumber: np.ndarray, width: int) -> Trie:
    grams = [
        renumber[np.concatenate([np.zeros((0, n), np.int32), *section.words])]
        for n, section in enumerate(sections, 1)
    ]
    # For the n-grams of each length, the node of the prefix that has been read so far.
    nodes = [np.zeros(len(g), np.int64) for g in grams]
    keys, values = [np.array([-1])], [np.zeros((1, 2))]
    first = 1
    for depth, section in enumerate(sections):
        longer = [n for n in range(depth, len(sections)) if len(grams[n])]
        if not longer:
            break
        places = np.concatenate([nodes[n] * width + grams[n][:, depth] for n in longer])
        level, places = (
            np.unique(places, return_inverse=True) if depth else (np.arange(width), places)
        )
        ends = np.cumsum([len(grams[n]) for n in longer])
        for n, part in zip(longer, np.split(places, ends[:-1]), strict=True):
            nodes[n] = first + part
        with np.errstate(over="ignore"):  # to -inf, which it stands for
            listed = np.concatenate([np.zeros((0, 2)), *section.values]) * math.log(10)
        table = np.tile([np.nan, 0.0], (len(level), 1))
        own = nodes[depth] - first
        if not depth and (ends := np.flatnonzero(own == width - 2)).size:
            # Hugging Face's guide adds a second </s>. As in KenLM, the first one counts.
            listed[ends] = listed[ends[0]]
        table[own] = listed
        clash = (table[own] != listed).any(axis=1)
        if clash.any():
            raise ValueError(
                f"{path}, line {np.concatenate(section.lines)[clash.argmax()]}: this "
                f"{depth + 1}-gram is listed again with other values"
            )
        keys.append(level)
        values.append(table)
        first += len(level)
    log_prob, backoff = np.concatenate(values).T.copy()
    return Trie(len(sections), width, np.concatenate(keys), log_prob, backoff)
