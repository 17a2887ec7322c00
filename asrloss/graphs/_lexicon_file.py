"""Pronunciation dictionaries as Kaldi, CMU, Sphinx, MFA and wav2letter write them."""

import re
from collections.abc import Collection
from itertools import chain
from typing import NamedTuple

from asrloss._text import StrPath, read_lines, split_fields
from asrloss.graphs._tokens import DISAMBIGUATION, is_reserved

# word -> pronunciation -> probability
Entries = dict[str, dict[tuple[str, ...], float]]

_COMMENT_LINE = re.compile(r";;;.*|;;|##+")
_COMMENT_START = re.compile(r"#([^\W\d].*)?")
_CSV_START = re.compile(r'"[^"]+"|\S+[,;]|\S+ [0-9.]+[,;][^0-9]')
_VARIANT = re.compile(r"(.+)\([0-9]+\)")
# X-SAMPA has digits as tokens, so only a fraction or an exponent marks a number for certain.
_WHOLE = re.compile(r"[0-9]+")
_DECIMAL = re.compile(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\d+\.|\d+e[-+]\d+)|-\d+", re.ASCII | re.I)


class _Row(NamedTuple):
    number: int
    word: str
    fields: list[str]


def read_entries(path: StrPath, probabilities: bool | None, table: Collection[str]) -> Entries:
    """Read a lexicon. `table` holds the tokens that the caller has named, if any."""
    lines = read_lines(path)
    rows = [
        _Row(number, fields[0], fields[1:])
        for number, fields in enumerate(map(split_fields, lines), 1)
        if fields and not _COMMENT_LINE.fullmatch(fields[0])
    ]
    rows = _without_comments(path, rows, lines, table)
    _refuse_csv(path, rows)
    _refuse_spaces_in_words(path, rows, lines)

    # Classifying each distinct field once keeps the loop over lines cheap.
    distinct = set(chain.from_iterable(row.fields for row in rows))
    decimals = set(filter(_DECIMAL.fullmatch, distinct)) if probabilities is not False else set()
    numbers = decimals | set(filter(_WHOLE.fullmatch, distinct))
    special = decimals | {f for f in distinct if is_reserved(f) or _holds_space(f)}
    if probabilities is None:
        probabilities = _has_probabilities(path, rows, decimals, numbers)

    entries: Entries = {}
    for number, word, fields in rows:
        try:
            if not word.isascii() and _holds_space(word) and _DECIMAL.fullmatch(word.split()[-1]):
                raise ValueError("is joined to a number by a no-break or other unusual space")
            probability = 1.0
            if probabilities and fields and fields[0] in numbers:
                probability, fields = _take_numbers(fields, decimals, numbers)
            if not special.isdisjoint(fields):
                fields = _real_tokens(fields, decimals)
            if not fields:
                raise ValueError("has no pronunciation")
            if len(fields) > 1 and fields[0] in ("[]", f"[{word}]"):
                raise ValueError(f"has an HTK output symbol, {fields[0]}; remove that column")
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {word!r} {error}") from None
        if word.endswith(")") and (variant := _VARIANT.fullmatch(word)):
            word = variant[1]
        known, tokens = entries.setdefault(word, {}), tuple(fields)
        known[tokens] = max(probability, known.get(tokens, 0.0))
    if not entries:
        raise ValueError(f"{path}: the lexicon has no words")
    return entries


def _without_comments(
    path: StrPath, rows: list[_Row], lines: list[str], table: Collection[str]
) -> list[_Row]:
    """Drop what follows "#", which can also be a word or a token: the other lines tell."""
    marked = {row.number for row in rows if "#" in lines[row.number - 1]}
    if not marked:
        return rows

    def comment_start(fields: list[str]) -> int:
        starts = (i for i, f in enumerate(fields) if _COMMENT_START.fullmatch(f) and f not in table)
        return next(starts, len(fields))

    known = set(table)
    for number, word, fields in rows:
        if word != "#":
            known.update(fields[: comment_start(fields)] if number in marked else fields)
    kept = []
    for row in rows:
        if row.number in marked:
            spelling = [field for field in row.fields if not _DECIMAL.fullmatch(field)]
            if row.word == "#" and not (spelling and known.issuperset(spelling)):
                continue
            start = comment_start(row.fields)
            if start < len(row.fields) and known.issuperset(row.fields[start + 1 :]):
                raise ValueError(
                    f"{path}, line {row.number}: {row.fields[start]!r} can be a token or start a "
                    "comment; list it in tokens= if it is a token, or else delete the comment"
                )
            row = row._replace(fields=row.fields[:start])
        kept.append(row)
    return kept


def _refuse_csv(path: StrPath, rows: list[_Row]) -> None:
    """In `cat,K AE T`, "cat,K" must not become a word."""
    starts = (" ".join([row.word, *row.fields[:1]]) for row in rows)
    if len(rows) > 1 and all(map(_CSV_START.match, starts)):
        raise ValueError(
            f"{path}, line {rows[0].number}: the file looks like CSV; separate the fields by "
            "spaces or tabs, without commas, semicolons or quotes"
        )


def _refuse_spaces_in_words(path: StrPath, rows: list[_Row], lines: list[str]) -> None:
    """In `new york<TAB>n uw ...`, "york" must not become a token."""
    tabbed = [row for row in rows if "\t" in lines[row.number - 1].strip(" \t")]
    heads = {row.number: lines[row.number - 1].strip(" \t").partition("\t")[0] for row in tabbed}
    odd = {number for number, head in heads.items() if " " in head.rstrip(" ")}
    if not odd or 2 * (len(tabbed) - len(odd)) < len(rows):
        return
    known = set(chain.from_iterable(row.fields for row in rows if row.number not in odd))
    for number, _, fields in tabbed:
        if number in odd and fields and fields[0] not in known and not _is_number(fields[0]):
            raise ValueError(
                f"{path}, line {number}: the word {heads[number]!r} holds a space, at which "
                "transcripts are split; join its parts, for example with '_'"
            )


def _holds_space(field: str) -> bool:
    """Whether a no-break or other unusual space stands between the parts of a field."""
    return len(field.split()) > 1


def _is_number(field: str) -> bool:
    return bool(_DECIMAL.fullmatch(field) or _WHOLE.fullmatch(field))


def _has_probabilities(
    path: StrPath, rows: list[_Row], decimals: set[str], numbers: set[str]
) -> bool:
    """Whether a number after a word is its probability, as opposed to its first token."""
    led = [row for row in rows if row.fields and row.fields[0] in numbers]
    whole = [row for row in led if row.fields[0] not in decimals]
    every_line = len(led) == sum(bool(row.fields) for row in rows)
    if not whole:
        return True
    numeric_tokens = any(not numbers.isdisjoint(row.fields[1:]) for row in rows)
    ones = [row for row in whole if row.fields[0] == "1" and len(row.fields) > 1]
    if len(whole) < len(led):
        if every_line:
            return True
    elif every_line and not numeric_tokens and len(ones) == len(whole):
        return True
    elif all(len(row.fields) == 1 for row in whole):
        return False
    elif every_line:
        # A lexicon over numbered units; a column of counts has no numbers after it.
        if numeric_tokens and len(ones) < len(whole):
            return False
    elif numeric_tokens or not ones:
        return False
    row = (ones or whole)[0]
    raise ValueError(
        f"{path}, line {row.number}: {row.fields[0]!r} can be the probability of {row.word!r} or "
        "its first token; pass probabilities=True or probabilities=False"
    )


def _take_numbers(
    fields: list[str], decimals: set[str], numbers: set[str]
) -> tuple[float, list[str]]:
    """Split off a probability, and the three silence columns that may follow it."""
    if "," in fields[0] or not 0 < float(fields[0]) <= 1:
        raise ValueError(
            f"has probability {fields[0]}; it must be above 0, at most 1 and written like 0.5"
        )
    silence = fields[1:4]
    if len(silence) == 3 and numbers.issuperset(silence):
        if not decimals.isdisjoint(silence):
            return float(fields[0]), fields[4:]
        if silence[0] in ("0", "1") and len(fields) > 4 and numbers.isdisjoint(fields[4:]):
            raise ValueError(
                f"has {' '.join(silence)!r}, which can be tokens or silence columns; "
                "write such columns with a decimal point"
            )
    return float(fields[0]), fields[1:]


def _real_tokens(fields: list[str], decimals: set[str]) -> list[str]:
    tokens = [field for field in fields if not DISAMBIGUATION.fullmatch(field)]
    for token in tokens:
        if token in decimals:
            raise ValueError(
                f"has the number {token} among its tokens; a line has 0, 1 or 4 numbers after "
                "the word (pass probabilities=False if it is a token)"
            )
        if _holds_space(token):
            raise ValueError(f"has the token {token!r}; separate tokens by plain spaces or tabs")
        if is_reserved(token):
            raise ValueError(f"is spelled with {token}, which is not a real token")
    return tokens
