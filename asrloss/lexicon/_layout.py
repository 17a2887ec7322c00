"""Skips a dictionary's comments, and refuses what may be a title, a remark or another column.

Any line of two fields could be an entry, so without a list of tokens a line is judged by whether
its fields look like those of the other lines. docs/lexicons.md states each rule, with examples.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import accumulate, chain
from typing import NoReturn

from asrloss._arguments import quote
from asrloss._text import StrPath, split_fields

Row = tuple[int, str, tuple[str, ...]]  # the line number, the word and the other fields

_OFTEN = 10
_HEADER = re.compile(r"words?( (prob(ability)?|pron(unciations?)?|phone(me)?s|tokens|ipa))+", re.I)
_NOISE_WORD = re.compile(r"<.+>|\[.+\]|\{.+\}|[!+]\w.*|sil|unk", re.I)
_PAUSES = {"sil", "sp", "spn", "nsn", "SIL", "SP", "SPN", "NSN"}
_REMARK = re.compile(r";$|//|\(\w")
_TITLE = re.compile(r"\S+ \d+|[A-Z][a-z]+:? \S+")
_REMEDY = "delete it, or if it is a token, list all tokens in tokens= (or a directory's tokens.txt)"


def tokens_of(rows: Iterable[Row]) -> Iterable[str]:
    return chain.from_iterable(row[2] for row in rows)


def refuse(path: StrPath, row: Row, cause: str) -> NoReturn:
    raise ValueError(f"{path}, line {row[0]}: {quote(row[1])} {cause}")


def _kinds(*tokens: str) -> set[str]:
    """What they are made of. Unicode's Lu, Ll and Lo are capital, small and caseless letters."""
    kinds = set()
    for token in set(tokens) - _PAUSES:
        # Unicode gives IPA's glottal stop no case.
        kinds |= set(map(unicodedata.category, token.replace("\u0294", ""))) & {"Lu", "Ll", "Lo"}
        if re.fullmatch(r"\d[\d\W]*", token):
            kinds |= {"number", "long number"} if re.search(r"\d\d", token) else {"number"}
        if re.search(r"[^\W\d_]{4}", token) and not re.search(r"[\d\u2581]", token):
            kinds.add("word")
    return kinds


def _usual_kinds(rows: list[Row], counts: Counter[str]) -> set[str]:
    """Those of frequent tokens, and those that most lines have."""
    usual = _kinds(*(token for token, count in counts.items() if count >= _OFTEN))
    for kind in _kinds(*counts) - usual:
        tokens = {token for token in counts if kind in _kinds(token)}
        if 2 * sum(not tokens.isdisjoint(row[2]) for row in rows) > len(rows):
            usual.add(kind)
    return usual | {"long number"} if usual == {"number"} else usual  # The tokens are ids.


def without_comments(path: StrPath, rows: list[Row], table: Collection[str]) -> list[Row]:
    """`#` and `;;;` can be words and `#` a token, so what follows them decides."""
    comments = {}
    for place, (line, word, fields) in enumerate(rows):
        if word[0] in "#;" and re.fullmatch(r"#[-#=*]*|;;;.*", word):
            comments[place], rows[place] = (word, *fields), (line, "", ())
        elif "#" in fields and "#" not in table:
            cut = fields.index("#")
            comments[place], rows[place] = fields[cut:], (line, word, fields[:cut])
    counts = Counter(tokens_of(rows) if comments else ())
    usual = _usual_kinds([row for row in rows if row[2]], counts)
    for place, (mark, *rest) in comments.items():
        line, word, _ = rows[place]
        new = [f for f in rest if not (f in counts or f in table or re.fullmatch(r"\d\.\d+", f))]
        is_text = not _kinds(*new) <= usual or any(re.match(r"[\d\W]{3}", field) for field in new)
        if not (new or word):
            rows[place] = line, mark if rest else "", tuple(rest)
        elif not new or not (is_text or table or mark != "#"):
            cause = "is a word, a token or the start of a comment (start comment lines with ';;;')"
            refuse(path, (line, mark, ()), f"{cause}; {_REMEDY}")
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
        known = {t for row in rows for t in (row[2][:-1] if row in widths else row[2])} | _PAUSES
        is_column, usual = max(widths.values()) == 1, _kinds(*known)
        new = [(r, t, widths[r] + 1 < len(r[2])) for r, t in tabs if t not in known]
        tabs = [(r, t) for r, t, has_spaces in new if has_spaces or is_column or _kinds(t) - usual]
    if tabs:
        cause = "as if in another column, or after a word that holds a space"
        refuse(path, tabs[0][0], f"has a tab before {quote(tabs[0][1])}, {cause}; {_REMEDY}")
    if rows[1:] and all(row[2][1:] for row in rows):
        last = set.intersection(*map(_kinds, {row[2][-1] for row in rows}))
        if last - _kinds(*{token for row in rows for token in row[2][:-1]}):
            refuse(path, rows[0], f"and all other lines seem to end in another column; {_REMEDY}")


def check_tokens(path: StrPath, rows: list[Row]) -> None:
    """Real tokens come again and again, or at least look like those of most lines."""
    rows = [row for row in rows if row[2][1:] or not _NOISE_WORD.fullmatch(row[1])]
    counts = Counter(tokens_of(rows))
    usual, is_large = _usual_kinds(rows, counts), counts.total() >= _OFTEN * len(counts)
    shared = {token for token, count in counts.items() if count > 2} | _PAUSES
    plain = {token for token in shared if _kinds(token) <= usual and not _REMARK.match(token)}
    titles = {row for row in rows if not row[2][1:] and _TITLE.fullmatch(f"{row[1]} {row[2][0]}")}
    titles = titles if 2 * len(titles) <= len(rows) else set()
    for row in (row for row in rows if not plain.issuperset(row[2]) or row in titles):
        _, word, fields = row
        spelled = "".join(field for field in fields if field not in _PAUSES)
        if re.sub(r"[\W_]", "", spelled).casefold() == re.sub(r"[\W_]", "", word).casefold():
            continue
        is_cased, is_alone = "Lo" not in _kinds(word), shared.isdisjoint(fields)
        allowed = usual if is_cased else usual | {"word"}  # as in whole syllables of pinyin
        # A small dictionary may have just one of X-SAMPA's capitals or digits.
        is_lenient = not is_large and (not is_alone or min(map(len, fields)) == 1)
        judged = [f for f in fields if not is_lenient or re.search(r"[^\W\d_]{3}|\d\d", f)]
        odd = [*(f for f in judged if not _kinds(f) <= allowed), *filter(_REMARK.match, fields)]
        must_share = (is_large and is_cased and spelled.isascii()) or not word.strip(";%/")
        if odd or (is_alone and must_share) or (row in titles and (is_alone or spelled.isdigit())):
            cause = "which is unlike the other tokens, as a title or a remark would be"
            refuse(path, row, f"has {quote((odd or fields)[0])}, {cause}; {_REMEDY}")
