"""Builds what the search composes with a criterion's graph: the words, and their model."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from asrloss._spellings import Spellings
from asrloss.decoding._hotwords import Phrases, automaton
from asrloss.engine._runtime import native
from asrloss.engine._search import Sentence
from asrloss.lexicon._lexicon import Lexicon
from asrloss.lexicon._spellers import Characters, Dictionary, Pieces
from asrloss.lexicon._words import TokenTexts, Word
from asrloss.lm import _symbols
from asrloss.lm._arpa import BEGIN, END
from asrloss.lm._ngram import UNKNOWN, NGram, Symbol
from asrloss.lm._symbols import IsWord

_ANYWHERE, _FIRST, _UNKNOWN = range(3)  # a spelling may open a sentence only, or be of no word
_NONE = -1
# What an unknown word's end adds to its log probability, and so does each letter from where it
# parts from all the lm's words. It is about the entropy of a letter with no context.
_LETTER_LOG_PROB = -3.0

# A word's spellings. Each has its tokens or bytes, its log probability and its kind.
Ways = Sequence[tuple[Sequence[int], float, int]]
Spell = Callable[[str], Ways]
# Such a spelling, with the word's number and its symbol in the lm after the tokens or bytes.
Row = tuple[Sequence[int], int, int, float, int]


class Words(NamedTuple):
    """A tree, and how to read what is found in it."""

    tree: native.WordTree
    texts: TokenTexts
    names: Sequence[str] | None = None  # by the numbers that the search returns; None for tokens
    tokens: frozenset[int] = frozenset()  # all that the tree needs of a graph

    def read(self, found: Sentence) -> list[Word]:
        tokens, texts = found.path.tokens.tolist(), self.texts.texts
        if self.names is None:
            return self.texts.words(tokens)
        columns = found.words.tolist(), found.firsts.tolist(), found.lasts.tolist()
        words: list[Word] = []
        shared, end = 0, 0  # how many words end in the token before `end`
        for number, first, last in zip(*columns, strict=True):
            if number == _NONE:
                own = self.texts.words(tokens[first:last])[shared if first < end else 0 :]
                name = own[0].text if own else ""
            else:
                name = self.names[number]
            shared, end = shared + 1 if last == end else 1, last
            # A piece that is only a space belongs to no word.
            while last - first > 1 and texts.get(tokens[first]) == b" ":
                first += 1
            while last - first > 1 and texts.get(tokens[last - 1]) == b" ":
                last -= 1
            words.append(Word(name, first, last))
        return words


class _Spelling(NamedTuple):
    """How tokens make words."""

    spell: Spell
    pieces: Mapping[int, bytes]  # what each token writes, if `spell` gives bytes and not tokens
    separator: int = _NONE
    is_spaced: bool = True  # whether a text shows where its words end
    silence: int = _NONE
    silence_prob: float = 0.0


def token_tree(
    tokens: Sequence[int],
    names: Mapping[int, str],
    texts: TokenTexts,
    lm: NGram | None,
    is_word: IsWord,
    hotwords: Phrases,
) -> Words:
    """Each token is a word. `names` and `is_word` are for an lm over strings."""
    by_name = lm is not None and lm._is_over_strings
    labels: list[Symbol] = [names.get(token, token) if by_name else token for token in tokens]
    if lm is not None:
        _symbols.require_tokens(lm, labels, is_word, 'give a model of tokens, or unit="word"')
    rows = [([tokens[n]], n, symbol, 0.0, _ANYWHERE) for n, symbol in _in_lm(labels, lm, "tokens")]
    written = {n: texts.texts.get(token, b"") for n, token in enumerate(tokens) if hotwords}
    phrases = []
    if hotwords:
        if not any(written.values()):
            raise ValueError(
                'hotwords need words: a lexicon of characters or pieces, or unit="word"'
            )
        spell = _by_bytes(written, texts)
        for phrase, weight in hotwords.items():
            words = [bytes(_hotword_ways(word, spell)[0][0]) for word in phrase.split(" ")]
            phrases.append((words, weight))
    matcher = automaton(phrases, written, _separator(written) != _NONE)
    vocabulary = native.Vocabulary(rows, {}, _NONE, 0.0, _NONE, None, 0.0, {})
    return Words(native.WordTree(vocabulary, _native(lm), matcher), texts)


def lexicon_tree(
    lexicon: Lexicon, ids: Mapping[int, int], lm: NGram | None, hotwords: Phrases, is_open: bool
) -> Words:
    """A dictionary's words, or else the lm's. `ids` maps the lexicon's ids to the criterion's."""
    speller, texts = lexicon._speller, TokenTexts.of_lexicon(lexicon).renumbered(ids)

    def by_tokens(word: str) -> Ways:
        if isinstance(speller, Dictionary):
            return [([ids[i] for i in row], p, _ANYWHERE) for row, p in speller.words.get(word, ())]
        slots, unknown = speller.spell([word])
        tokens = [] if unknown else [ids[i] for slot in slots for i in slot[0][0]]
        return [(tokens, 0.0, _ANYWHERE)] if tokens else []

    silence = _NONE if lexicon._silence_id is None else ids[lexicon._silence_id]
    separator = ids.get(getattr(speller, "separator", _NONE), _NONE)
    # Characters with nothing between words are as good as words.
    is_spaced = not (isinstance(speller, Characters) and separator == _NONE)
    if lm is not None and is_spaced:
        _symbols.require_words(lm, list(lexicon.tokens), _symbols.spells(lexicon), lexicon.silence)
    if isinstance(speller, Dictionary):
        names = [word for word in speller.words if word not in (BEGIN, END, "<eps>")]
        if lm is not None:
            _symbols.require_overlap(lm, names, "words")
    else:
        names = _lm_words(lm)

    spell: Spell = by_tokens
    if pieces := {ids[i]: texts.texts[ids[i]] for i in _spelling_ids(lexicon, is_open) if i in ids}:
        if isinstance(speller, Pieces) and speller.is_suffix and silence != _NONE:
            pieces[silence], silence = b" ", _NONE  # It follows a word's own space.
        spell, separator = _by_bytes(pieces, texts), _separator(pieces)
    how = _Spelling(spell, pieces, separator, is_spaced, silence, lexicon.silence_prob)
    words = _word_tree(names, how, texts, lm, hotwords, is_open)
    return words._replace(tokens=frozenset(ids[i] for i in lexicon._used_ids))


def _spelling_ids(lexicon: Lexicon, is_open: bool) -> set[int]:
    """The tokens to search by their text; none if each word has the same tokens everywhere."""
    speller = lexicon._speller
    if isinstance(speller, Pieces):
        usable = set(speller.ids.values())
        is_alone = speller.keeps_words_apart()
    else:
        written = TokenTexts.of_lexicon(lexicon).texts
        usable = {i for i in written if lexicon._names[i] not in (*UNKNOWN, "[UNK]")}
        is_alone = usable <= lexicon._used_ids
    return set() if is_alone and not is_open else usable - {lexicon._silence_id}


def _separator(pieces: Mapping[int, bytes]) -> int:
    return ord(" ") if any(b" " in text for text in pieces.values()) else _NONE


def _by_bytes(pieces: Mapping[int, bytes], texts: TokenTexts) -> Spell:
    """Spells a word as bytes, so that the search allows every split of it into `pieces`."""
    parts = {part for text in pieces.values() for part in text.split(b" ")}
    alphabet = Spellings({letter for part in parts for letter in part.decode(errors="ignore")})
    longest, alone = max(map(len, parts)), {part[0] for part in parts if len(part) == 1}

    def can_split(text: bytes) -> bool:
        starts = [0]
        for end in range(1, len(text) + 1):
            if any(text[start:end] in parts for start in reversed(starts[-longest:])):
                starts.append(end)
        return starts[-1] == len(text)

    def spell(word: str) -> Ways:
        if texts.model is None:
            text = "".join(alphabet.letters(word)).encode()
        else:
            text = texts.model.written(word).strip(b" ")
        is_spelled = text and (alone.issuperset(text) or can_split(text))
        return [(list(text), 0.0, _ANYWHERE)] if is_spelled else []

    return spell


def piece_tree(
    names: Mapping[int, str], separator: str, lm: NGram | None, hotwords: Phrases, is_open: bool
) -> Words:
    """Every split into pieces of the lm's words, which the separator comes before."""
    texts = TokenTexts.of_pieces(names, separator)
    pieces = texts.texts
    bare, space = _by_bytes(pieces, texts), _separator(pieces)

    def with_prefix(word: str) -> Ways:
        # A prefix comes before the first word too, but a space need not.
        first = [(row, 0.0, _FIRST) for row, _, _ in bare(word)]
        later = [([space, *row], 0.0, _ANYWHERE) for row, _, _ in first]
        return later + first if separator == " " else later

    if lm is not None and space != _NONE:
        _symbols.require_words(lm, list(names.values()), pieces_spell(names, separator))
    how = _Spelling(bare, pieces, space, space != _NONE)
    # Where a space can only start a piece, it is the first symbol of each known word.
    if space != _NONE and not is_open and not any(b" " in text[1:] for text in pieces.values()):
        how = _Spelling(with_prefix, pieces)
    return _word_tree(_lm_words(lm), how, texts, lm, hotwords, is_open)


def _word_tree(
    known: list[str],
    how: _Spelling,
    texts: TokenTexts,
    lm: NGram | None,
    hotwords: Phrases,
    is_open: bool,
) -> Words:
    """The known words, then those of the hotwords, and with `is_open` any other."""
    as_known = Spellings(set(known) if hotwords else ())
    phrases = [(list(map(as_known, text.split(" "))), weight) for text, weight in hotwords.items()]
    shares: dict[str, float] = {}
    for words, weight in phrases:
        shares |= {word: max(shares.get(word, 0.0), weight / len(words)) for word in words}
    names = [word for word in known if word not in shares]
    rows, credits = _rows(names, how.spell, lm), dict(enumerate(shares.values(), len(names)))
    unknown = _NONE if lm is None or lm._unknown is None else lm._unknown
    for word in shares:
        symbol = None if lm is None else lm._find(word)
        for spelling, weight, kind in _hotword_ways(word, how.spell):
            rows.append((spelling, len(names), unknown if symbol is None else symbol, weight, kind))
        names.append(word)
    if is_open and how.separator == _NONE:  # Nothing would end an unknown word, so it is one token.
        spelled = {bytes(row[0]) for row in rows}
        for text in sorted(set(how.pieces.values()) - spelled):
            rows.append((list(text), len(names), unknown, 0.0, _UNKNOWN))
            names.append(text.decode(errors="replace"))

    # With no spaces, a phrase may begin and end within words.
    matched = (credits if how.is_spaced else range(len(names))) if phrases else ()
    matcher = automaton(
        [([word.encode() for word in words], weight) for words, weight in phrases],
        {n: names[n].encode() + b" " * how.is_spaced for n in matched},
        how.is_spaced,
    )
    vocabulary = native.Vocabulary(
        rows,
        {token: list(text) for token, text in how.pieces.items()},
        how.silence,
        how.silence_prob,
        how.separator,
        unknown if is_open else None,
        _LETTER_LOG_PROB,
        credits,
    )
    return Words(native.WordTree(vocabulary, _native(lm), matcher), texts, names)


def _hotword_ways(word: str, spell: Spell) -> Ways:
    if not (ways := spell(word)):
        other = next(filter(spell, (word.upper(), word.lower(), word.capitalize())), None)
        advice = f"; it has {other!r}, in another letter case" if other else ""
        raise ValueError(f"hotwords: the lexicon cannot spell {word!r}{advice}")
    return ways


def pieces_spell(pieces: Mapping[int, str], separator: str) -> IsWord:
    """Whether a symbol can be a word in these pieces."""
    alphabet = set("".join(pieces.values()))
    letters = Spellings(alphabet).letters
    return lambda symbol: alphabet.issuperset(letters(symbol)) and separator not in symbol


def _lm_words(lm: NGram | None) -> list[str]:
    if lm is None:
        raise ValueError(
            'unit="word" needs a list of words: a lexicon that is a dictionary, or an lm over words'
        )
    return [str(word) for word in lm.vocabulary if word not in UNKNOWN]


def _rows(words: Sequence[str], spell: Spell, lm: NGram | None) -> list[Row]:
    """The spellings of the words that the lm can score."""
    rows, lost = [], []
    for n, symbol in _in_lm(words, lm, "words"):
        if not (ways := spell(words[n])):
            lost.append(words[n])
        for spelling, weight, place in ways:
            rows.append((spelling, n, symbol, weight, place))
    if lost and len(words) - len(lost) <= _symbols.FEW * len(words):
        raise ValueError(
            f"lm is over other symbols: the tokens cannot spell {len(lost)} of its "
            f"{len(words)} words, such as {lost[0]!r}; check the letter case"
        )
    if lost:
        _warn(f"the tokens cannot spell {len(lost)} of the {len(words)} words of lm", lost[0])
    return rows


def _in_lm(labels: Sequence[Symbol], lm: NGram | None, what: str) -> list[tuple[int, int]]:
    """The place and the lm's symbol of each label that the lm can score."""
    if lm is None:
        return [(n, 0) for n in range(len(labels))]
    symbols = [lm._unknown if symbol is None else symbol for symbol in map(lm._find, labels)]
    if None in symbols:
        cause = f"lm lacks {symbols.count(None)} of the {len(labels)} {what}"
        _warn(cause, labels[symbols.index(None)], "; see vocabulary= of NGram.estimate")
    return [(n, symbol) for n, symbol in enumerate(symbols) if symbol is not None]


def _warn(cause: str, example: Symbol, advice: str = "") -> None:
    message = f"{cause}, such as {example!r}, so the search leaves them out{advice}"
    warnings.warn(message, stacklevel=2)


def _native(lm: NGram | None) -> native.LanguageModel | None:
    if lm is None:
        return None
    trie = lm._trie
    return native.LanguageModel(
        trie.parent, trie.symbol, trie.link, trie.context, trie.log_prob, trie.backoff, trie.width
    )
