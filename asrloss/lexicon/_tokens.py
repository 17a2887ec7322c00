"""Which id each token has."""

import operator
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count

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


class TokenIds(dict[str, int]):
    """Each token's id, in order of the ids, and the id of the blank if a table names one."""

    blank: int | None = None


def number_tokens(used: Collection[str], fixed: TokenIds) -> TokenIds:
    """The fixed ids, less unused `#0`, `#1`, ...; or else the used tokens, sorted, from 1."""
    if not fixed:
        return TokenIds(zip(sorted(sorted(used), key=normalize), count(1)))
    for token in [t for t in fixed if is_reserved(t) and t not in used]:
        del fixed[token]
    return fixed


def find_ids(ids: Mapping[str, int], tokens: Iterable[str]) -> dict[str, int]:
    """The id of each of `tokens` that `ids` has, in that spelling or an equivalent one."""
    spelling = Spellings(ids)
    return {token: ids[spelling(token)] for token in tokens if spelling(token) in ids}


def fixed_ids(tokens: Tokens | None, encoding: str | None = None) -> TokenIds:
    """The ids that a `tokens` argument fixes, which are none for None."""
    if tokens is None:
        return TokenIds()
    if isinstance(tokens, str | os.PathLike):
        return _read_table(tokens, encoding)
    if not isinstance(tokens, Mapping | Sequence):
        raise TypeError(
            "tokens must be a mapping from token to id, a sequence of tokens or the path of a "
            f"symbol table, not {type(tokens).__name__}"
        )
    pairs = tokens.items() if isinstance(tokens, Mapping) else zip(tokens, count())
    return _one_to_one("tokens", [("tokens", token, i) for token, i in pairs])


def _read_table(path: StrPath, encoding: str | None) -> TokenIds:
    lines = read_table_lines(path, encoding)
    rows = [(f"{path}, line {n}", token, i) for n, token, i in read_symbols(lines, f"{path}, ")]
    for where, _, i in rows:
        if i > 2 * len(lines) + 100:
            raise ValueError(
                f"{where}: {i} is too large for an id in a table of {len(rows)} lines; "
                "if the column holds counts, pass the tokens as a list"
            )
    return _one_to_one(path, rows)


def _one_to_one(source: StrPath, rows: list[tuple[str, str, int]]) -> TokenIds:
    """Each row says where it is from, and has a token and its id."""
    ids: dict[str, int] = {}
    names: dict[int, str] = {}
    for where, token, value in rows:
        if not isinstance(token, str) or not hasattr(value, "__index__"):
            raise TypeError(f"{where}: expected a string and its id, not {token!r} and {value!r}")
        if not 0 <= (i := operator.index(value)) <= LARGEST_ID:
            raise ValueError(f"{where}: the id of {token!r} is {i}, outside 0 to {LARGEST_ID}")
        if token in RESERVED:
            continue
        if ids.setdefault(token, i) != i:
            raise ValueError(f"{where}: {token!r} has two ids, {ids[token]} and {i}")
        if names.setdefault(i, token) != token:
            raise ValueError(f"{where}: {names[i]!r} and {token!r} both have id {i}")
    if not ids:
        raise ValueError(f"{source}: the table has no tokens")
    fixed = TokenIds((names[i], i) for i in sorted(names))
    fixed.blank = next((operator.index(i) for _, token, i in rows if token in _BLANKS), None)
    return fixed
