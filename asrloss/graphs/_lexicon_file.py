"""Pronunciation dictionaries as Kaldi, CMU, Sphinx, MFA and wav2letter write them."""

import re
from collections.abc import Callable, Mapping

from asrloss._arguments import quote
from asrloss._text import StrPath
from asrloss.graphs._entries import Entries
from asrloss.graphs._lexicon_layout import DECIMAL, WHOLE, Row, read_rows, tokens_of
from asrloss.graphs._tokens import DISAMBIGUATION, by_normal_form, is_reserved

Fields = tuple[str, ...]

_VARIANT = re.compile(r"(.+)\([0-9]+\)")
# The digit after a vowel of ARPAbet, and the marks of IPA.
_STRESS = re.compile(
    r"^(A[AEHOWXY]|AXR|E[HRY]|I[HXY]|O[WY]|U[HWX])[012](?=$|_)|[\u02c8\u02cc]", re.I
)


def read_entries(
    path: StrPath,
    probabilities: bool | None,
    ids: Mapping[str, int] | None,
    remove_stress: bool,
    encoding: str | None,
) -> Entries:
    """Read a lexicon. `ids` holds the tokens that the caller has named, if any."""
    rows = read_rows(path, by_normal_form(ids or {}), encoding)
    return to_entries(path, rows, probabilities, ids, remove_stress)


def to_entries(
    path: StrPath,
    rows: list[Row],
    probabilities: bool | None,
    ids: Mapping[str, int] | None,
    remove_stress: bool,
) -> Entries:
    # Classifying each distinct field once keeps the loop over lines cheap.
    distinct = set(tokens_of(rows))
    decimals = set(filter(DECIMAL.fullmatch, distinct)) if probabilities is not False else set()
    numbers = decimals | set(filter(WHOLE.fullmatch, distinct))
    special = decimals | {f for f in distinct if is_reserved(f) or _holds_space(f)}
    if probabilities is None:
        probabilities = bool(numbers) and _has_probabilities(path, rows, decimals, numbers)
    plain = {f: _STRESS.sub(r"\1", f) for f in distinct} if remove_stress else None
    fit = None
    if ids is not None:
        table = set(by_normal_form(ids))
        tokens = distinct - special - (numbers - table if probabilities else set())
        spelled = {plain[token] for token in tokens} if plain else tokens
        fit = _fitter(table, add_places=not table.issuperset(spelled))

    entries: Entries = []
    for number, word, fields in rows:
        try:
            if not word.isascii() and _holds_space(word) and DECIMAL.fullmatch(word.split()[-1]):
                raise ValueError("is joined to a number by a no-break or other unusual space")
            probability = 1.0
            if probabilities and fields and fields[0] in numbers:
                probability, fields = _take_numbers(fields, decimals, numbers)
            if not special.isdisjoint(fields):
                fields = _real_tokens(fields, decimals)
            if plain:
                fields = tuple(filter(None, map(plain.__getitem__, fields)))
            if not fields:
                raise ValueError("has no pronunciation")
            if fields[0][0] == "[" and len(fields) > 1 and fields[0] in ("[]", f"[{word}]"):
                raise ValueError(f"has an HTK output symbol, {fields[0]:.40}; remove that column")
            if fit:
                fields = fit(fields)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {quote(word)} {error}") from None
        if word[-1] == ")" and (variant := _VARIANT.fullmatch(word)):
            word = variant[1]
        entries.append((word, fields, probability))
    if not entries:
        raise ValueError(f"{path}: the lexicon has no words")
    return entries


def _fitter(table: set[str], add_places: bool) -> Callable[[Fields], Fields]:
    """Checks tokens against a table, and can mark their place in the word where the table does.

    Kaldi's phones.txt has AH_B, AH_I, AH_E and AH_S for the lexicon's AH, and SIL beside SIL_S.
    """
    marked = {token: token for token in table if token.endswith(("_B", "_I", "_E", "_S"))}

    def fit(fields: Fields) -> Fields:
        if add_places and marked:
            places = "S" if len(fields) == 1 else f"B{'I' * (len(fields) - 2)}E"
            placed = [f"{field}_{place}" for field, place in zip(fields, places, strict=True)]
            if all(map(marked.__contains__, placed)):
                return tuple(map(marked.__getitem__, placed))
        if not table.issuperset(fields):
            lacking = [field for field in fields if field not in table]
            token = next((field for field in lacking if f"{field}_I" not in table), lacking[0])
            raise ValueError(f"has the token {quote(token)}, which is not in tokens")
        return fields

    return fit


def _holds_space(field: str) -> bool:
    """Whether a no-break or other unusual space stands between the parts of a field."""
    return len(field.split()) > 1


def _has_probabilities(
    path: StrPath, rows: list[Row], decimals: set[str], numbers: set[str]
) -> bool:
    """Whether a number after a word is its probability, as opposed to its first token."""
    led = [row for row in rows if row[2] and row[2][0] in numbers]
    whole = [row for row in led if decimals.isdisjoint(row[2][:2])]
    if not whole:
        return True
    every_line = len(led) == sum(bool(fields) for _, _, fields in rows)
    numeric_tokens = any(not numbers.isdisjoint(fields[1:]) for _, _, fields in rows)
    ones = [row for row in whole if row[2][0] == "1" and len(row[2]) > 1]
    if len(whole) < len(led):
        if every_line:
            return True
    elif every_line and not numeric_tokens and len(ones) == len(whole):
        return True
    elif all(len(fields) == 1 for _, _, fields in whole):
        return False
    elif every_line:
        # A lexicon over numbered units; a column of counts has no numbers after it.
        if numeric_tokens and len(ones) < len(whole):
            return False
    elif numeric_tokens or not ones:
        return False
    number, word, fields = (ones or whole)[0]
    raise ValueError(
        f"{path}, line {number}: {quote(fields[0])} can be the probability of {quote(word)} or "
        "its first token; pass probabilities=True or probabilities=False"
    )


def _take_numbers(fields: Fields, decimals: set[str], numbers: set[str]) -> tuple[float, Fields]:
    """Split off a probability, and the three silence columns that may follow it."""
    if "," in fields[0] or not 0 < float(fields[0]) <= 1:
        raise ValueError(
            f"has probability {fields[0]:.40}; it must be above 0, at most 1 and written like 0.5"
        )
    silence = fields[1:4]
    if len(silence) == 3 and numbers.issuperset(silence):
        if not decimals.isdisjoint(silence):
            return float(fields[0]), fields[4:]
        if silence[0] in ("0", "1") and len(fields) > 4 and numbers.isdisjoint(fields[4:]):
            raise ValueError(
                f"has {quote(' '.join(silence))}, which can be tokens or silence columns; "
                "write such columns with a decimal point"
            )
    return float(fields[0]), fields[1:]


def _real_tokens(fields: Fields, decimals: set[str]) -> Fields:
    tokens = tuple(field for field in fields if not DISAMBIGUATION.fullmatch(field))
    for token in tokens:
        if token in decimals:
            raise ValueError(
                f"has the number {token:.40} among its tokens; a line has 0, 1 or 4 numbers after "
                "the word (pass probabilities=False if it is a token)"
            )
        if _holds_space(token):
            raise ValueError(
                f"has the token {quote(token)}; separate tokens by plain spaces or tabs"
            )
        if is_reserved(token):
            raise ValueError(f"is spelled with {token}, which is not a real token")
    return tokens
