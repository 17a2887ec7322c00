"""Tells a dictionary's entries from its comments, titles and other columns.

Any line of two fields could be an entry, so the evidence is the rest of the file: real tokens are
short and come again and again, and prose does neither. What is surely no entry is refused. What
may be an unusual one is read as it stands, with a warning.
"""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import chain, islice
from operator import itemgetter
from typing import NoReturn

from asrloss._arguments import quote
from asrloss._text import StrPath, iter_blocks, split_fields
from asrloss.fsa._rows import Rows
from asrloss.graphs._tokens import DISAMBIGUATION

# The line number, the word and the other fields.
Row = tuple[int, str, tuple[str, ...]]

# X-SAMPA has digits as tokens, so only a fraction or an exponent marks a number for certain.
WHOLE = re.compile(r"[0-9]+")
DECIMAL = re.compile(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\d+\.|\d+e[-+]\d+)|-\d+", re.ASCII | re.I)

_MARKS = ("#", ";", "//", "%")  # that start comments, and some real words
_COMMENT_LINE = re.compile(r";;;.*|;;|##+")
_COMMENT_START = re.compile(r"#([^\W\d].*)?")
_JOINED_COMMENT = re.compile(r"([^#]+)#[^\W\d].*")
_HEADER = re.compile(r"words?( (prob(ability)?|pron(unciations?)?|phone(me)?s|tokens|ipa))+", re.I)
_CSV_START = re.compile(r'"[^"]+"|\S+[,;]|\S+ [0-9.]+[,;][^0-9]')
_LETTERS = re.compile(r"[^\W\d_]+")
_TITLE = re.compile(r"lexi[ck]on|dictionary|pronunciations?|version|words|entries|list", re.I)
_TONE = re.compile(r"[0-9]|[1-5]{2,3}")  # a tone's number, or its contour
# Words such as <UNK> and [laugh] have tokens of their own, often named in full.
_NOISE_WORD = re.compile(r"[<\[{(+!*_].*")
_NOISE_TOKEN = re.compile(r"sil|noise|garb|laugh|breath|cough|fill|unk|pause|spoken", re.I)
_SAMPLE = 5000  # lines that show how a file uses tabs
_ENOUGH = 20  # lines, for a pattern in them to be no chance


def tokens_of(rows: Iterable[Row]) -> Iterable[str]:
    return chain.from_iterable(map(itemgetter(2), rows))


def read_rows(path: StrPath, table: Collection[str], encoding: str | None) -> list[Row]:
    """The rows that are entries. `table` holds the tokens that the caller has named, if any."""
    rows: list[Row] = []
    tabbed: dict[int, str] = {}
    for first, block in iter_blocks(path, encoding):
        rows += Rows(block, first).split()
        if "\t" in block:
            tabbed.update(row for row in enumerate(block.split("\n"), first) if "\t" in row[1])
    layout = _Layout(path, rows, table)
    layout.drop_comments()
    if not layout.rows:
        raise ValueError(f"{path}: the lexicon has no words")
    layout.refuse_csv()
    if tabbed:
        layout.refuse_odd_words(tabbed)
        layout.check_tabbed_column(tabbed)
    if not table:  # which would show any token that is not one
        layout.check_spaced_column()
        layout.check_prose()
    return layout.rows


def _is_number(field: str) -> bool:
    return bool(DECIMAL.fullmatch(field) or WHOLE.fullmatch(field))


def _cells(text: str, fields: Iterable[str]) -> list[list[str]]:
    """What is left of a line after its word, without any comment, as its tabs divide it."""
    widths = [len(cell) for cell in map(split_fields, text.split("\t")) if cell]
    left = iter(fields)
    cells = (islice(left, width) for width in [widths[0] - 1, *widths[1:]])
    return list(filter(None, ([f for f in c if not DISAMBIGUATION.fullmatch(f)] for c in cells)))


def _longest_run(token: str) -> int:
    return max(map(len, _LETTERS.findall(token)), default=0)


def _reads_as_prose(token: str, word: str, least: int) -> bool:
    """Whether a token has `least` letters in a row, and is no word piece or name of a noise."""
    return not _NOISE_TOKEN.search(token) and any(
        len(run) >= least and run.lower() not in word.lower() for run in _LETTERS.findall(token)
    )


class _Layout:
    def __init__(self, path: StrPath, rows: list[Row], table: Collection[str]) -> None:
        self.path, self.rows, self.table = path, rows, table
        self.counts = Counter(tokens_of(rows))

    def _fail(self, line: int, cause: str) -> NoReturn:
        raise ValueError(f"{self.path}, line {line}: {cause}")

    def _suspect(self, line: int, cause: str, is_sure: bool) -> None:
        if is_sure:
            self._fail(line, cause)
        warnings.warn(
            f"{self.path}, line {line}: {cause}. The line is read as a word and its tokens",
            stacklevel=2,
        )

    def _replace(self, changes: dict[int, Row | None]) -> None:
        """Rewrite or drop the rows of those line numbers."""
        if changes:
            self.counts.subtract(tokens_of(row for row in self.rows if row[0] in changes))
            self.counts.update(tokens_of(filter(None, changes.values())))
            self.counts = +self.counts
            self.rows = list(filter(None, (changes.get(row[0], row) for row in self.rows)))

    def drop_comments(self) -> None:
        marked = [row for row in self.rows if row[1].startswith(_MARKS)]
        certain = {row[0] for row in marked if _COMMENT_LINE.fullmatch(row[1])}
        self._replace(dict.fromkeys(certain))
        self._drop_hash_comments([row for row in marked if row[1] == "#"])
        marked = [row for row in self.rows if row[1].startswith(_MARKS)] if marked else []
        known = {*self.table, *(self.counts - Counter(tokens_of(marked)))}
        least = max([3, *map(_longest_run, known)]) + 1 if marked else 0
        self._replace({row[0]: None for row in marked if self._is_comment(row, known, least)})
        if self.rows and _HEADER.fullmatch(" ".join([self.rows[0][1], *self.rows[0][2]])):
            self._replace({self.rows[0][0]: None})

    def _drop_hash_comments(self, led: list[Row]) -> None:
        """Drop what follows "#", which can also be a word or a token. `led` start with it."""
        hashed = {field for field in self.counts if "#" in field and field not in self.table}
        starts = set(filter(_COMMENT_START.fullmatch, hashed))
        if not starts and not led and not any(map(_JOINED_COMMENT.fullmatch, hashed)):
            return
        marked = [row for row in self.rows if row[1] == "#" or not hashed.isdisjoint(row[2])]
        cuts = [next((i for i, f in enumerate(row[2]) if f in starts), None) for row in marked]
        doubtful: Counter[str] = Counter()
        for (_, word, fields), cut in zip(marked, cuts, strict=True):
            doubtful.update(fields if word == "#" else () if cut is None else fields[cut:])
        known = {*self.table, *(self.counts - doubtful)}
        changes: dict[int, Row | None] = {}
        for (line, word, fields), cut in zip(marked, cuts, strict=True):
            spelling = [field for field in fields if not DECIMAL.fullmatch(field)]
            if word == "#" and not (spelling and known.issuperset(spelling)):
                changes[line] = None
                continue
            for field in fields[:cut]:
                joined = field in hashed and _JOINED_COMMENT.fullmatch(field)
                if joined and joined[1] in known and self.counts[field] == 1:
                    self._token_or_comment(line, field)
            if cut is not None:
                if known.issuperset(fields[cut + 1 :]) and not self._is_remark(fields[cut], known):
                    self._token_or_comment(line, fields[cut])
                changes[line] = line, word, fields[:cut]
        self._replace(changes)

    @staticmethod
    def _is_remark(field: str, known: set[str]) -> bool:
        run = _longest_run(field)
        return run > 3 and not _NOISE_TOKEN.search(field) and all(len(t) < run for t in known)

    def _token_or_comment(self, line: int, field: str) -> NoReturn:
        self._fail(
            line,
            f"{quote(field)} can be a token or start a comment; list it in tokens= if it is a "
            "token, or else delete the comment",
        )

    def _is_comment(self, row: Row, known: set[str], least: int) -> bool:
        """For a line such as `#HASH-MARK HH AE SH ...` or `#added last week`."""
        line, word, fields = row
        if not fields:
            return len(word) > 1 and not any(map(str.isalnum, word))  # a rule: #------
        spelling = [field for field in fields if not DECIMAL.fullmatch(field)]
        foreign = [field for field in spelling if field not in known]
        if 2 * len(foreign) <= len(spelling):
            return False
        # As `%uh hesitation`, or `; ` with a word piece. `check_prose` sees to these.
        if len(spelling) == 1 and (word[0] == "%" or not spelling[0].isalpha()):
            return False
        if any(_reads_as_prose(field, word, least) for field in foreign):
            return True
        # In a handful of lines, even real tokens need not come twice.
        if len(foreign) == len(spelling) > 1 and len(self.rows) > 5:
            self._suspect(
                line,
                f"{quote(word)} can be a word or start a comment; start a comment with ';;;', or "
                "list the word's tokens in tokens=",
                all(map(str.islower, foreign)) and 2 * sum(map(str.isupper, known)) > len(known),
            )
        return False

    def refuse_csv(self) -> None:
        """In `cat,K AE T`, "cat,K" must not become a word."""
        starts = (" ".join([word, *fields[:1]]) for _, word, fields in self.rows)
        if len(self.rows) > 1 and all(map(_CSV_START.match, starts)):
            self._fail(
                self.rows[0][0],
                "the file looks like CSV; separate the fields by spaces or tabs, without commas, "
                "semicolons or quotes",
            )

    def refuse_odd_words(self, tabbed: dict[int, str]) -> None:
        """Where a tab ends each word, `new york<TAB>n uw` and `<TAB>n uw` have no single word."""
        plain = 0
        odd: dict[Row, str] = {}
        for row in self.rows:
            if (text := tabbed.get(row[0])) is not None:
                head, tab, _ = text.strip(" \t").partition("\t")
                if not tab and text[0] == "\t" and row[1] in self.counts:
                    odd[row] = ""
                elif tab and " " in head.rstrip(" "):
                    odd[row] = head
                elif tab:
                    plain += 1
        if not odd or 2 * plain < len(self.rows):
            return
        known = self.counts - Counter(tokens_of(odd))
        for (line, _, fields), head in odd.items():
            if not head:
                self._fail(line, "there is no word before the tab; each line must name its word")
            if fields and fields[0] not in known and not _is_number(fields[0]):
                self._fail(
                    line,
                    f"the word {quote(head)} holds a space, at which transcripts are split; "
                    "join its parts, for example with '_'",
                )

    def check_tabbed_column(self, tabbed: dict[int, str]) -> None:
        """In `cat<TAB>K AE T<TAB>noun`, "noun" must not become a token."""
        table = {}
        for line, _, fields in self.rows[:_SAMPLE]:
            cells = _cells(tabbed[line], fields) if line in tabbed else [list(fields)]
            while cells and all(map(_is_number, cells[0])):
                del cells[0]
            if cells:
                table[line] = cells
        wide = {line: cells for line, cells in table.items() if len(cells) > 1}
        spaced = Counter(i for cells in wide.values() for i, c in enumerate(cells) if len(c) > 1)
        if not spaced:
            return
        main, count = spaced.most_common(1)[0]
        spelling = {field for cells in table.values() for field in cells[min(main, len(cells) - 1)]}
        others = [f for cells in wide.values() for i, c in enumerate(cells) if i != main for f in c]
        is_apart = not any(f in spelling or f in self.table or f == "|" for f in others)
        if is_apart and 2 * count >= len(wide) and len(wide) >= min(3, max(len(table), 2)):
            # It could also be a tone, a closing `sp`, or a stray tab in a handful of lines.
            longest = max([3, *map(_longest_run, spelling)])
            unlike = [f for f in others if not _TONE.fullmatch(f)]
            is_sure = any(_is_number(f) or _longest_run(f) > longest for f in unlike) or (
                len(wide) > _ENOUGH and len(set(unlike)) > 1
            )
            self._extra_column(next(iter(wide)), others[0], is_sure)

    def check_spaced_column(self) -> None:
        """Without tabs: a count at the end, a number before the word, or the word twice."""
        rows = self.rows
        if len(rows) < 2 or not all(len(row[2]) > 1 for row in rows):
            return
        line, _, fields = rows[0]
        if all(WHOLE.fullmatch(row[2][-1]) for row in rows):
            others = {field for row in rows for field in row[2][:-1]}
            lasts = {row[2][-1] for row in rows}
            may_be_tones = all(map(_TONE.fullmatch, lasts))
            are_tones = may_be_tones and (len(rows) > _ENOUGH or max(map(len, lasts)) == 1)
            if not are_tones and not any(map(WHOLE.fullmatch, others)):
                self._extra_column(line, fields[-1], not may_be_tones)
        if len({row[2][1:] for row in rows}) == 1:
            return  # Whole words are the tokens, each closed by `|` or the like.
        repeated = all(row[1] == row[2][0] for row in rows)
        if repeated or all(WHOLE.fullmatch(row[1]) for row in rows):
            later = {field for row in rows for field in row[2][1:]}
            longest = max(map(len, later))
            if any(len(row[2][0]) > max(longest, 2) for row in rows) and (
                repeated or 2 * sum(self.counts[row[2][0]] == 1 for row in rows) > len(rows) > 4
            ):
                self._extra_column(line, fields[0] if repeated else rows[0][1], is_sure=True)

    def _extra_column(self, line: int, field: str, is_sure: bool) -> None:
        self._suspect(
            line,
            f"{quote(field)} seems to be in an extra column; a line holds the word, then any "
            "numbers, then the tokens. Remove the column, or list its tokens in tokens=",
            is_sure,
        )

    def check_prose(self) -> None:
        """In the title `English dictionary`, "dictionary" must not become a token."""
        runs = {token: _longest_run(token) for token in self.counts}
        rare = {token for token, run in runs.items() if run > 3 and self.counts[token] <= 2}
        if not rare:
            return
        usual = max([3, *(run for token, run in runs.items() if token not in rare)])
        suspects = [row for row in self.rows if not rare.isdisjoint(row[2])]
        if len(suspects) > max(len(self.rows) // 4, 1) or len(self.rows) < 3:
            return  # This lexicon's tokens are long.
        ends = self.rows[0][0], self.rows[-1][0]
        found = []
        for line, word, fields in suspects:
            # Titles come first or last, and share nothing with the entries.
            is_apart = line in ends and all(self.counts[field] == 1 for field in fields)
            least = usual + 1 if is_apart else max(usual + 2, 6)
            prose = [f for f in fields if f in rare and _reads_as_prose(f, word, least)]
            # A script without letter case is often spelled in whole syllables.
            is_alphabetic = word.isascii() or word.lower() != word.upper()
            if prose and is_alphabetic and not _NOISE_WORD.fullmatch(word):
                is_title = is_apart and line == ends[0] and word.istitle() and prose[0].isalpha()
                has_sign = any(f in _MARKS or _TITLE.fullmatch(f) for f in fields)
                found.append((is_title or has_sign or len(prose) > 1, line, prose[0]))
        if found:
            is_sure, line, field = max(found, key=itemgetter(0))
            self._suspect(
                line,
                f"{quote(field)} is unlike the other tokens, so this seems to be a title or a "
                "remark; delete it, or list the tokens in tokens= if it is one",
                is_sure,
            )
