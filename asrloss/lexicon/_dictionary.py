"""A pronunciation dictionary's entries, from a mapping, a file or a lang directory.

The files are those of Kaldi, icefall, CMU, Sphinx, the Montreal Forced Aligner and wav2letter.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from asrloss._arguments import quote
from asrloss._spellings import Spellings
from asrloss._text import StrPath, iter_blocks, iter_lines, split_fields
from asrloss.fsa.io._fields import Rows
from asrloss.lexicon import _layout as layout
from asrloss.lexicon._layout import Row, refuse, tokens_of
from asrloss.lexicon._tokens import DISAMBIGUATION, RESERVED

Entries = list[tuple[str, tuple[str, ...], float]]  # a word, a pronunciation and its probability
Table = Collection[str]  # the tokens that the caller has listed, which may be none

# In order of preference. The last has no probabilities, but it is all that Kaldi's data/lang has.
_LEXICONS = ("lexiconp.txt", "lexicon.txt", "phones/align_lexicon.txt")
# X-SAMPA has digits as tokens, so only a fraction or an exponent marks a number for certain.
_DECIMAL = re.compile(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\d+\.|\d+e[-+]\d+)|-\d+", re.ASCII | re.I)
_VARIANT = re.compile(r"(.+)\([0-9]+\)")
_JOINERS = re.compile("[\u200c\u200d]")  # invisible, but part of Persian and Indic spelling
_CSV = re.compile(r'"[^"]+"|\S+[,;]|\S+ [0-9.]+[,;][^0-9]')
# The digit after a vowel of ARPAbet, and the marks of IPA.
_STRESS = re.compile(r"(?i)^(A[AEHOWXY]|AXR|E[HRY]|I[HXY]|O[WY]|U[HWX])[012](?=$|_)|[\u02c8\u02cc]")


def check_entries(entries: Any) -> Entries:
    """The entries of the mapping that `Lexicon` takes."""
    if not isinstance(entries, Mapping):
        raise TypeError(
            f"entries must map words to pronunciations, not be {type(entries).__name__}; "
            "for a file use Lexicon.from_file"
        )
    if not entries:
        raise ValueError("entries is empty")
    checked: Entries = []
    for word, variants in entries.items():
        if not isinstance(word, str):
            raise TypeError(f"entries: a word must be a string, not {word!r}")
        if split_fields(word) != [word]:
            raise ValueError(f"entries: the word {word!r} is empty or holds a space")
        where, before = f"entries[{word!r}]", len(checked)
        for tokens in variants if isinstance(variants, Iterable) else [variants]:
            is_sequence = isinstance(tokens, Sequence) and not isinstance(tokens, str)
            if not is_sequence or not all(isinstance(token, str) for token in tokens):
                rule = "a list of pronunciations, each a list of token strings"
                raise TypeError(f"{where} must be {rule}, but holds {tokens!r}")
            if not tokens or not all(token and token not in RESERVED for token in tokens):
                raise ValueError(f"{where}: {tokens!r} is not a sequence of real tokens")
            p = variants[tokens] if isinstance(variants, Mapping) else 1.0
            if not isinstance(p, Real) or not 0 < float(p) <= 1:
                raise ValueError(f"{where}: probability {p!r} is not above 0 and at most 1")
            checked.append((word, tuple(tokens), float(p)))
        if len(checked) == before:
            raise ValueError(f"{where} has no pronunciation")
    return checked


def find_file(folder: StrPath, *names: str) -> Path | None:
    """The first of `names` that a lang directory has, plain or gzipped."""
    paths = (Path(folder, name + suffix) for name in names for suffix in ("", ".gz"))
    path = next(filter(Path.exists, paths), None)
    if path and Path(f"{path}.gz").exists():
        raise ValueError(f"{path} and {path.name}.gz both exist; remove one")
    return path


def read_symbol(path: Path | None, encoding: str | None) -> str | None:
    """What a file such as `oov.txt` names, if there is such a file."""
    symbols = split_fields(" ".join(iter_lines(path, encoding))) if path else []
    if len(symbols) > 1:
        raise ValueError(f"{path}: must hold one symbol, not {len(symbols)}")
    return symbols[0] if symbols else None


def read_lang(folder: StrPath, table: Table, remove_stress: bool, encoding: str | None) -> Entries:
    """The entries of the best dictionary that a lang directory has."""
    if not (path := find_file(folder, *_LEXICONS)):
        raise ValueError(f"{folder} has none of {', '.join(_LEXICONS)}")
    if not path.name.startswith("align_"):
        # With a table, a probability where none should be is an unknown token, and so an error.
        probabilities = path.name.startswith("lexiconp") or (False if table else None)
        return read_file(path, table, probabilities, remove_stress, encoding)
    rows = []
    for line, word, fields in Rows("\n".join(iter_lines(path, encoding))).split():
        if fields[:1] != (word,):
            raise ValueError(f"{path}, line {line}: each line must start with its word twice")
        if word != "<eps>":  # optional silence
            rows.append((line, word, fields[1:]))
    return _to_entries(path, table, rows, {}, remove_stress)


def read_file(
    path: StrPath, table: Table, weighted: bool | None, remove_stress: bool, encoding: str | None
) -> Entries:
    """The entries of a file. `weighted` is whether it has probabilities, or None to find out."""
    rows: list[Row] = []
    tabbed: dict[int, tuple[str, int]] = {}  # as `layout.check_columns` takes it
    for first, block in iter_blocks(path, encoding):
        rows += Rows(block, first).split()
        for line, text in enumerate(block.split("\n") if "\t" in block else (), first):
            if text[:1] == "\t" or text.rpartition("\t")[0].split()[1:]:
                tabbed[line] = text, 1
    rows = layout.without_comments(path, rows, table)
    if len(rows) > 1 and all(_CSV.match(" ".join([row[1], *row[2][:1]])) for row in rows):
        refuse(path, rows[0], "looks like CSV; separate the fields by spaces or tabs alone")

    distinct = set(tokens_of(rows))
    decimals = set(filter(_DECIMAL.fullmatch, distinct)) if weighted is not False else set()
    numbers = decimals | {field for field in distinct if field.isascii() and field.isdigit()}
    if weighted is None:
        weighted = bool(numbers) and _is_weighted(path, rows, decimals, numbers)
    hidden = {f for f in distinct if not _JOINERS.sub("", f).isprintable()}.difference(table)
    faults = dict.fromkeys(hidden, "partly invisible; use plain spaces, or list it in tokens=")
    faults |= dict.fromkeys(distinct.intersection(RESERVED), "which is not a real token")
    faults |= dict.fromkeys(decimals, "not in the 0, 1 or 4 numbers; see probabilities=False")

    probabilities, faulty = {}, set(faults)
    for place, row in enumerate(rows):
        line, word, fields = row
        if weighted and fields and fields[0] in numbers:
            count = _count_numbers(path, row, decimals, numbers)
            probabilities[line], fields = float(fields[0]), fields[count:]
            rows[place] = line, word, fields
            if line in tabbed:
                tabbed[line] = tabbed[line][0], 1 + count
        if word.split()[1:] and (not fields or _DECIMAL.fullmatch(word.split()[-1])):
            refuse(path, row, "is joined by a no-break or other unusual space; use a plain one")
        if not fields:
            refuse(path, row, "has no pronunciation")
        if faulty and not faulty.isdisjoint(fields):
            refuse(path, row, next(f"has {quote(f)}, {faults[f]}" for f in fields if f in faults))
        if fields[0][0] == "[" and fields[1:] and fields[0] in ("[]", f"[{word}]"):
            refuse(path, row, f"has an HTK output symbol, {fields[0]:.40}; remove that column")
        if word in distinct and tabbed.get(line, ("",))[0].startswith("\t"):
            refuse(path, row, "is a token, and there is no word before the tab; add the word")

    if marks := set(filter(DISAMBIGUATION.fullmatch, distinct)):
        rows = _unmarked(path, rows, marks, table)
    if not table:
        layout.check_columns(path, rows, tabbed)
        layout.check_tokens(path, rows)
    return _to_entries(path, table, rows, probabilities, remove_stress)


def _to_entries(
    path: StrPath,
    table: Table,
    rows: list[Row],
    probabilities: dict[int, float],
    remove_stress: bool,
) -> Entries:
    """The entries in the table's own tokens. `probabilities` is by line number."""
    if not rows:
        raise ValueError(f"{path}: the lexicon has no words")
    spelling, distinct = Spellings(table), set(tokens_of(rows) if table or remove_stress else ())
    names = {t: spelling(_STRESS.sub(r"\1", t) if remove_stress else t) for t in distinct}
    known, entries = set(table), []
    # Kaldi's phones.txt has AH_B, AH_I, AH_E and AH_S for the lexicon's AH, and SIL beside SIL_S.
    add_places = bool(table) and not known.issuperset(filter(None, names.values()))
    for row in rows:
        line, word, tokens = row
        if names and not (tokens := tuple(filter(None, map(names.get, tokens)))):
            refuse(path, row, "has no pronunciation")
        if add_places:
            placed = tuple(map(spelling, with_positions(tokens)))
            tokens = placed if known.issuperset(placed) else tokens
            if lacking := [token for token in tokens if token not in known]:
                token = next((t for t in lacking if f"{t}_I" not in known), lacking[0])
                refuse(path, row, f"has the token {quote(token)}, which is not in tokens")
        if word[-1] == ")" and (variant := _VARIANT.fullmatch(word)):
            word = variant[1]
        entries.append((word, tokens, probabilities.get(line, 1.0)))
    return entries


def with_positions(tokens: Sequence[str]) -> tuple[str, ...]:
    """Kaldi's names for a word's phones: at its beginning, inside it, at its end, or single."""
    places = "S" if len(tokens) == 1 else f"B{'I' * (len(tokens) - 2)}E"
    return tuple(f"{token}_{place}" for token, place in zip(tokens, places, strict=True))


def _is_weighted(path: StrPath, rows: list[Row], decimals: set[str], numbers: set[str]) -> bool:
    """Whether a number after a word is its probability, as opposed to its first token."""
    led = [row for row in rows if row[2] and row[2][0] in numbers]
    led = [row for row in led if row[2][1:] or row[2][0] not in decimals]
    whole = [row for row in led if decimals.isdisjoint(row[2][:2])]
    ones = [row for row in whole if row[2][0] == "1" and row[2][1:]]
    elsewhere = any(not numbers.isdisjoint(fields[1:]) for _, _, fields in rows)
    everywhere = len(led) == sum(bool(fields) for _, _, fields in rows)
    if not whole or (everywhere and (whole != led or (ones == led and not elsewhere))):
        return True
    as_tokens = elsewhere or not (everywhere or ones) or not any(row[2][1:] for row in whole)
    if whole != led or not as_tokens or 2 * len(ones) > len(rows):
        row, remedy = (ones or whole)[0], "pass probabilities=True or probabilities=False"
        refuse(path, row, f"has {quote(row[2][0])}, its probability or its first token; {remedy}")
    return False


def _count_numbers(path: StrPath, row: Row, decimals: set[str], numbers: set[str]) -> int:
    """1 for a probability alone, and 4 if three silence columns follow it."""
    first, silence, rest = row[2][0], row[2][1:4], row[2][4:]
    if "," in first or not 0 < float(first) <= 1:
        refuse(path, row, f"has probability {first:.40}; write one above 0 and up to 1, like 0.5")
    are_three, are_whole = silence[2:] and numbers.issuperset(silence), decimals.isdisjoint(silence)
    if are_three and are_whole and silence[0] in ("0", "1") and rest and numbers.isdisjoint(rest):
        refuse(path, row, "has numbers that can be tokens or silence columns; write those as 1.0")
    return 4 if are_three and not are_whole else 1


def _unmarked(path: StrPath, rows: list[Row], marks: set[str], table: Table) -> list[Row]:
    """Without Kaldi's `#1`, `#2`, ..., which only end lines, where they tell homophones apart."""
    is_listed = marks.issubset(table) and "#0" not in table
    if is_listed or "#0" in marks or any(not marks.isdisjoint(row[2][:-1]) for row in rows):
        return rows
    marked = {row[2]: row for row in reversed(rows) if row[2][-1] in marks}
    has_homophones = len({tokens[:-1] for tokens in marked}) < len(marked)
    if not (has_homophones or "#0" in table or "disambig" in Path(path).name):
        remedy = "delete it or name the file lexicon_disambig.txt; or list it in tokens="
        refuse(path, min(marked.values()), f"ends in a disambiguation symbol or a token; {remedy}")
    return [(*row[:2], row[2][:-1]) if row[2] in marked else row for row in rows]
