"""Which id each token has."""

import itertools
import operator
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from asrloss._arguments import LARGEST_ID
from asrloss._spellings import Spellings
from asrloss._text import StrPath, normalize
from asrloss.fsa.io._symbols import read_symbols, read_table_lines

Tokens = Mapping[str, int] | Sequence[str] | StrPath

DISAMBIGUATION = re.compile(r"#[0-9]+")
_BLANKS = ("<blk>", "<blank>")
RESERVED = ("<eps>", *_BLANKS)  # which spell nothing


def is_reserved(symbol: str) -> bool:
    return symbol in RESERVED or bool(DISAMBIGUATION.fullmatch(symbol))


class FixedIds(dict[str, int]):
    """Tokens' ids, and that of the blank if the table names one."""

    blank: int | None = None


def number_tokens(used: Collection[str], fixed: FixedIds | None) -> FixedIds:
    """The fixed ids, less unused `#0`, `#1`, ...; or else the used tokens, sorted, from 1."""
    if fixed is None:
        return FixedIds(zip(sorted(sorted(used), key=normalize), itertools.count(1)))
    for token in [t for t in fixed if is_reserved(t) and t not in used]:
        del fixed[token]
    return fixed


def find_ids(ids: Mapping[str, int], tokens: Iterable[str]) -> dict[str, int]:
    """The id of each of `tokens` that `ids` has, in that spelling or an equivalent one."""
    spelling = Spellings(ids)
    return {token: ids[spelling(token)] for token in tokens if spelling(token) in ids}


def fixed_ids(tokens: Tokens | None, encoding: str | None = None) -> FixedIds | None:
    """The tokens of a `tokens` argument, in order of their ids."""
    if tokens is None:
        return None
    rows: list[tuple[str, str, int]]
    if isinstance(tokens, str | os.PathLike):
        rows = _read_table(tokens, encoding)
    elif isinstance(tokens, Mapping):
        rows = [("tokens", token, i) for token, i in tokens.items()]
    elif isinstance(tokens, Sequence):
        rows = [("tokens", token, i) for i, token in enumerate(tokens)]
    else:
        raise TypeError(
            "tokens must be a mapping from token to id, a sequence of tokens or the path of a "
            f"symbol table, not {type(tokens).__name__}"
        )
    ids: dict[str, int] = {}
    names: dict[int, str] = {}
    for where, token, value in rows:
        if not isinstance(token, str) or not hasattr(value, "__index__"):
            raise TypeError(f"{where}: expected a string and its id, not {token!r} and {value!r}")
        i = operator.index(value)
        if not 0 <= i <= LARGEST_ID:
            raise ValueError(f"{where}: the id of {token!r} is {i}, outside 0 to {LARGEST_ID}")
        if token in RESERVED:
            continue
        if ids.setdefault(token, i) != i:
            raise ValueError(f"{where}: {token!r} has two ids, {ids[token]} and {i}")
        if names.setdefault(i, token) != token:
            raise ValueError(f"{where}: {names[i]!r} and {token!r} both have id {i}")
    if not ids:
        source = tokens if isinstance(tokens, str | os.PathLike) else "tokens"
        raise ValueError(f"{source}: the table has no tokens")
    fixed = FixedIds((names[i], i) for i in sorted(names))
    fixed.blank = next((operator.index(i) for _, token, i in rows if token in _BLANKS), None)
    return fixed


def _read_table(path: StrPath, encoding: str | None) -> list[tuple[str, str, int]]:
    """The place, the token and the id of each line."""
    lines = read_table_lines(path, encoding)
    rows = [(f"{path}, line {n}", token, i) for n, token, i in read_symbols(lines, f"{path}, ")]
    for where, _, i in rows:
        if i > 2 * len(lines) + 100:
            raise ValueError(
                f"{where}: {i} is too large for an id in a table of {len(rows)} lines; "
                "if the column holds counts, pass the tokens as a list"
            )
    return rows
