"""Language models in ARPA form."""

import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from asrloss._text import StrPath, parse_number, read_lines, split_fields
from asrloss.graphs._trie import Trie

BEGIN, END = "<s>", "</s>"

_COUNT = re.compile(r"ngram ([0-9]{1,9}) ?= ?([0-9]{1,18})")
_HEADING = re.compile(r"\\([0-9]{1,9})-grams:")
# Some toolkits round a probability of one to a little more.
_ROUNDING = 1e-3


@dataclass
class _Section:
    """The n-grams of one length, with their values in log10."""

    declared: int
    words: array = field(default_factory=lambda: array("q"))
    log_prob: array = field(default_factory=lambda: array("d"))
    backoff: array = field(default_factory=lambda: array("d"))
    lines: array = field(default_factory=lambda: array("q"))


def read_arpa(path: StrPath) -> tuple[tuple[str, ...], Trie]:
    """The sorted vocabulary of an ARPA file, and its model in natural logarithms."""
    rows = ((i, f) for i, f in enumerate(map(split_fields, read_lines(path)), 1) if f)
    if not any(fields == ["\\data\\"] for _, fields in rows):
        raise ValueError(f"{path}: no line reads \\data\\, so this is not an ARPA file")
    index: dict[str, int] = {}
    sections = _read_sections(path, rows, index)
    for length, section in enumerate(sections, 1):
        if len(section.lines) != section.declared:
            raise ValueError(
                f"{path}: the header declares {section.declared} {length}-grams, "
                f"but there are {len(section.lines)}"
            )
    if END not in index:
        raise ValueError(f"{path}: the model has no {END}, so no sentence could end")
    vocabulary = tuple(sorted(index.keys() - {BEGIN, END}))
    symbols = {word: i for i, word in enumerate((*vocabulary, END, BEGIN))}
    renumber = np.array([symbols[word] for word in index])
    return vocabulary, _build(path, sections, renumber, len(symbols))


def _read_sections(
    path: StrPath, rows: Iterator[tuple[int, list[str]]], index: dict[str, int]
) -> list[_Section]:
    sections: list[_Section] = []
    length = number = 0
    for number, fields in rows:
        try:
            if fields == ["\\end\\"]:
                break
            if fields[0][0] == "\\" and (heading := _HEADING.fullmatch(" ".join(fields))):
                length = int(heading[1])
                if not 1 <= length <= len(sections):
                    raise ValueError(f"the header declares no {length}-grams")
            elif length:
                _read_ngram(fields, length, sections[length - 1], index)
                sections[length - 1].lines.append(number)
            else:
                count = _COUNT.fullmatch(" ".join(fields))
                if not count or int(count[1]) != len(sections) + 1:
                    raise ValueError(
                        f"expected 'ngram {len(sections) + 1}=COUNT' or '\\1-grams:', "
                        f"not {' '.join(fields)!r}"
                    )
                sections.append(_Section(int(count[2])))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    else:
        raise ValueError(f"{path}: there is no \\end\\ after line {number}; the file is cut short")
    for number, fields in rows:
        if fields == ["\\data\\"]:
            raise ValueError(f"{path}, line {number}: a second model starts here")
    return sections


def _read_ngram(fields: list[str], length: int, section: _Section, index: dict[str, int]) -> None:
    if len(fields) - length not in (1, 2):
        raise ValueError(
            f"a {length}-gram has a log probability, {length} word(s) and an optional back-off, "
            f"but this line has {len(fields)} field(s)"
        )
    log_prob = parse_number(fields[0])
    if log_prob is None or log_prob > _ROUNDING:
        raise ValueError(f"{fields[0]!r} is not a log probability")
    backoff = parse_number(fields[-1]) if len(fields) == length + 2 else 0.0
    if backoff is None or backoff == math.inf:
        raise ValueError(f"{fields[-1]!r} is not a back-off weight")
    for word in fields[1 : length + 1]:
        if word not in index:
            if length > 1 and parse_number(word) is not None:
                raise ValueError(f"{word!r} is not a word of the model; is a word missing here?")
            index[word] = len(index)
        section.words.append(index[word])
    section.log_prob.append(log_prob)
    section.backoff.append(backoff)


def _build(path: StrPath, sections: list[_Section], renumber: np.ndarray, width: int) -> Trie:
    grams = [renumber[np.array(s.words)].reshape(-1, n) for n, s in enumerate(sections, 1)]
    # For the n-grams of each length, the node of the prefix that has been read so far.
    nodes = [np.zeros(len(g), np.int64) for g in grams]
    keys, values = [np.array([-1])], [np.zeros((1, 2))]
    first = 1
    for depth, section in enumerate(sections):
        longer = [n for n in range(depth, len(sections)) if len(grams[n])]
        if not longer:
            break
        wanted = {n: nodes[n] * width + grams[n][:, depth] for n in longer}
        level = np.unique(np.concatenate(list(wanted.values()))) if depth else np.arange(width)
        for n in longer:
            nodes[n] = first + np.searchsorted(level, wanted[n])
        listed = np.c_[section.log_prob, section.backoff] * math.log(10)
        table = np.tile([np.nan, 0.0], (len(level), 1))
        table[nodes[depth] - first] = listed
        clash = (table[nodes[depth] - first] != listed).any(axis=1)
        if clash.any():
            raise ValueError(
                f"{path}, line {section.lines[clash.argmax()]}: this {depth + 1}-gram is listed "
                "again with other values"
            )
        keys.append(level)
        values.append(table)
        first += len(level)
    log_prob, backoff = np.concatenate(values).T.copy()
    return Trie(len(sections), width, np.concatenate(keys), log_prob, backoff)
