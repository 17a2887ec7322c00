"""Skips a dictionary's comments, and refuses what may be a title, a remark or another column."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import accumulate, chain
from typing import NoReturn

from asrloss._arguments import quote
from asrloss._text import StrPath, split_fields

Row = tuple[int, str, tuple[str, ...]]  # the line number, the word and the other fields

_HEADER = re.compile(r"words?( (prob(ability)?|pron(unciations?)?|phone(me)?s|tokens|ipa))+", re.I)
_NOISE_WORD = re.compile(r"<.+>|\[.+\]|\{.+\}|[!+]\w.*|sil|unk", re.I)
_PAUSES = {"sil", "sp", "spn", "nsn", "SIL", "SP", "SPN", "NSN"}
_REMEDY = "delete it, or if it is a token, list all tokens in tokens= (or a directory's tokens.txt)"


def tokens_of(rows: Iterable[Row]) -> Iterable[str]:
    return chain.from_iterable(row[2] for row in rows)


def refuse(path: StrPath, row: Row, cause: str) -> NoReturn:
    raise ValueError(f"{path}, line {row[0]}: {quote(row[1])} {cause}")


def _kinds(text: str) -> set[str]:
    """Which it has of capitals, small letters, other letters and digits; ARPAbet's stress aside."""
    kinds = set(map(unicodedata.category, text)) & {"Lu", "Ll", "Lo", "Nd"}
    return kinds - {"Nd"} if "Lu" in kinds else kinds


def _length(token: str) -> int:
    return max(map(len, re.findall(r"[^\W\d_]+", token)), default=0)


class _Usual:
    """What the tokens of one dictionary look like."""

    def __init__(self, tokens: set[str], kinds: Iterable[str] = ()) -> None:
        self.tokens, self.kinds = tokens | _PAUSES, set(kinds).union(*map(_kinds, tokens - _PAUSES))
        self.longest = max(3, max(map(_length, tokens - _PAUSES), default=0) or math.inf)

    def prose(self, fields: Iterable[str]) -> list[str]:
        new = (field for field in fields if field not in self.tokens)
        return [f for f in new if _length(f) > (self.longest if _kinds(f) <= self.kinds else 2)]

    def resembles(self, fields: Collection[str]) -> bool:
        is_alike = any(not field[1:] or _kinds(field) <= self.kinds for field in fields)
        if any(_kinds(field) == {"Nd"} and field[0] != "#" for field in fields):
            is_alike = 1 < len(fields) == len("".join(fields))  # as X-SAMPA's digits are
        return is_alike or not self.tokens.isdisjoint(fields)


def without_comments(path: StrPath, rows: list[Row], table: Collection[str]) -> list[Row]:
    """`#` and `;;;` can be words and `#` a token, so what follows them decides."""
    comments = {}
    for place, (line, word, fields) in enumerate(rows):
        if word[0] in "#;" and re.fullmatch(r"#[-#=*]*|;;;.*", word):
            comments[place], rows[place] = (word, *fields), (line, "", ())
        elif "#" in fields and "#" not in table:
            cut = fields.index("#")
            comments[place], rows[place] = fields[cut:], (line, word, fields[:cut])
    usual = _Usual({*table, *tokens_of(rows)} if comments else set())
    for place, (mark, *rest) in comments.items():
        is_sure = table or mark != "#" or re.search("[-#=*]{3}", "".join(rest)) or usual.prose(rest)
        if usual.tokens.issuperset(rest) or (not is_sure and usual.resembles(rest)):
            if rows[place][1]:
                refuse(path, rows[place], f"has '#', a token or the start of a comment; {_REMEDY}")
            rows[place] = rows[place][0], mark if rest else "", tuple(rest)
    rows = [row for row in rows if row[1]]
    return rows[1:] if rows and _HEADER.fullmatch(" ".join([rows[0][1], *rows[0][2]])) else rows


def check_columns(path: StrPath, rows: list[Row], tabbed: dict[int, tuple[str, int]]) -> None:
    """`tabbed` holds the text of the lines with tabs, and how many fields lead their tokens."""
    tabs = []
    for row in rows if tabbed else ():
        text, lead = tabbed.get(row[0], ("", 0))
        if text and not text.endswith("\t" + " ".join(row[2])):
            ends = set(accumulate(len(split_fields(cell)) for cell in text.split("\t")))
            tabs += [(row, row[2][end - lead]) for end in ends if lead < end < lead + len(row[2])]
    if tabs and 2 * len(tabs) > sum(len(row[2]) - 1 for row in rows):
        # Tabs separate the tokens, so another column shows only by a last token that is new.
        widths = Counter(row for row, _ in tabs)
        usual = _Usual({t for row in rows for t in (row[2][:-1] if row in widths else row[2])})
        is_column, new = max(widths.values()) == 1, {t for _, t in tabs} - usual.tokens
        odd = {t for t in new if is_column or not _kinds(t) <= usual.kinds or usual.prose([t])}
        tabs = [(r, t) for r, t in tabs if t in (new if widths[r] + 1 < len(r[2]) else odd)]
    if tabs:
        cause = "as if in another column, or after a word that holds a space"
        refuse(path, tabs[0][0], f"has a tab before {quote(tabs[0][1])}, {cause}; {_REMEDY}")
    is_numbered = rows[1:] and all(row[2][1:] and row[2][-1].isdigit() for row in rows)
    if is_numbered and not any(token.isdigit() for row in rows for token in row[2][:-1]):
        refuse(path, rows[0], f"and all other lines end in a column of numbers; {_REMEDY}")


def check_tokens(path: StrPath, rows: list[Row]) -> None:
    """Real tokens come again and again, or at least look like those that do."""
    noises = {row[2] for row in rows if len(row[2]) == 1 and _NOISE_WORD.fullmatch(row[1])}
    counts = Counter(chain.from_iterable(map(set, {row[2] for row in rows} - noises)))
    new = {token for token, count in counts.items() if count == 1} - _PAUSES
    suspects = [row for row in rows if not new.isdisjoint(row[2]) and row[2] not in noises]
    kinds = Counter(chain.from_iterable(map(_kinds, counts.keys() - _PAUSES)))
    common = {kind for kind, count in kinds.items() if count >= min(3, max(kinds.values()))}
    plain = (row for row in suspects if any(_length(f) and _kinds(f) <= common for f in row[2]))
    plain = (row for row in plain if not any(map(str.isdigit, row[2])))
    short = {t for t in tokens_of(suspects if common == {"Nd"} else plain) if _length(t) < 3}
    usual = _Usual((counts.keys() - new) | short, common)
    is_large, repeats = counts.total() >= 10 * len(counts), Counter(row[2] for row in suspects)
    for row in suspects if len(rows) > 1 else ():
        _, word, fields = row
        spelled = "".join(field for field in fields if field not in _PAUSES)
        if re.sub(r"[\W_]", "", spelled).casefold() == re.sub(r"[\W_]", "", word).casefold():
            continue
        is_cased = "Lo" not in _kinds(word)  # Other scripts are often spelled in whole syllables.
        odd = usual.prose(fields) if is_cased else []
        must_share = (is_large and is_cased) or (not word.strip("#;%/") and repeats[fields] == 1)
        if odd or (new.issuperset(fields) and (must_share or not usual.resembles(fields))):
            cause = "which is unlike the other tokens, as a title or a remark would be"
            refuse(path, row, f"has {quote((odd or fields)[0])}, {cause}; {_REMEDY}")
