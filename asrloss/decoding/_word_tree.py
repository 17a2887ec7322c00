"""Builds what the search composes with a criterion's graph: the words, and their model."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from asrloss._spellings import Spellings
from asrloss.engine._runtime import native
from asrloss.lexicon._lexicon import Lexicon
from asrloss.lexicon._spellers import Characters, Dictionary, Pieces
from asrloss.lexicon._words import TokenTexts
from asrloss.lm import _symbols
from asrloss.lm._arpa import BEGIN, END
from asrloss.lm._ngram import UNKNOWN, NGram, Symbol
from asrloss.lm._symbols import IsWord

_ANYWHERE, _FIRST = range(2)  # where in a sentence a spelling may stand
_NONE = -1

# A word's spellings. Each has its tokens or bytes, its log probability and where it may stand.
Ways = Sequence[tuple[Sequence[int], float, int]]
Spell = Callable[[str], Ways]
# Such a spelling, with the word's number and its symbol in the lm after the tokens or bytes.
Row = tuple[Sequence[int], int, int, float, int]


class Words(NamedTuple):
    tree: native.WordTree
    names: Sequence[str] = ()  # by the numbers that the search returns
    tokens: frozenset[int] = frozenset()  # all that the tree needs of a graph


def token_tree(
    tokens: Sequence[int], names: Mapping[int, str], lm: NGram | None, is_word: IsWord
) -> Words:
    """Each token is a word. `names` and `is_word` are for an lm over strings."""
    by_name = lm is not None and lm._is_over_strings
    labels: list[Symbol] = [names.get(token, token) if by_name else token for token in tokens]
    if lm is not None:
        _symbols.require_tokens(lm, labels, is_word, 'give a model of tokens, or unit="word"')
    rows = [([tokens[n]], n, symbol, 0.0, _ANYWHERE) for n, symbol in _in_lm(labels, lm, "tokens")]
    return Words(native.WordTree(rows, {}, _NONE, 0.0, _NONE, _native(lm)))


def lexicon_tree(lexicon: Lexicon, ids: Mapping[int, int], lm: NGram | None) -> Words:
    """A dictionary's words, or else the lm's. `ids` maps the lexicon's ids to the criterion's."""
    speller = lexicon._speller

    def by_tokens(word: str) -> Ways:
        if isinstance(speller, Dictionary):
            return [([ids[i] for i in row], p, _ANYWHERE) for row, p in speller.words[word]]
        slots, unknown = speller.spell([word])
        tokens = [] if unknown else [ids[i] for slot in slots for i in slot[0][0]]
        return [(tokens, 0.0, _ANYWHERE)] if tokens else []

    silence = _NONE if lexicon._silence_id is None else ids[lexicon._silence_id]
    separator = ids.get(getattr(speller, "separator", _NONE), _NONE)
    # Characters with nothing between words are as good as words.
    if lm is not None and not (isinstance(speller, Characters) and separator == _NONE):
        _symbols.require_words(lm, list(lexicon.tokens), _symbols.spells(lexicon), lexicon.silence)
    if isinstance(speller, Dictionary):
        names = [word for word in speller.words if word not in (BEGIN, END, "<eps>")]
        if lm is not None:
            _symbols.require_overlap(lm, names, "words")
    else:
        names = _lm_words(lm)

    if texts := _texts_to_search(lexicon, ids):
        if isinstance(speller, Pieces) and speller.is_suffix and silence != _NONE:
            texts[silence], silence = b" ", _NONE  # It follows a word's own space.
        separator = _separator(texts)
    write = speller.written if isinstance(speller, Pieces) else None
    rows = _rows(names, _by_bytes(texts, write) if texts else by_tokens, lm)
    pieces = {token: list(text) for token, text in texts.items()}
    tree = native.WordTree(rows, pieces, silence, lexicon.silence_prob, separator, _native(lm))
    return Words(tree, names, frozenset(ids[i] for i in lexicon._used_ids))


def _texts_to_search(lexicon: Lexicon, ids: Mapping[int, int]) -> dict[int, bytes]:
    """What each token writes, unless a word has the same tokens wherever it stands."""
    speller = lexicon._speller
    texts = TokenTexts.of_lexicon(lexicon).texts
    if isinstance(speller, Pieces):
        usable = set(speller.ids.values())
        is_alone = speller.keeps_words_apart()
    else:
        usable = {i for i in texts if lexicon._names[i] not in (*UNKNOWN, "[UNK]")}
        is_alone = usable <= lexicon._used_ids
    usable = (usable & ids.keys()) - {lexicon._silence_id}
    return {} if is_alone else {ids[i]: texts[i] for i in usable}


def _separator(texts: Mapping[int, bytes]) -> int:
    return ord(" ") if any(b" " in text for text in texts.values()) else _NONE


def _by_bytes(texts: Mapping[int, bytes], write: Callable[[str], bytes] | None = None) -> Spell:
    """Spells a word as bytes, so that the search allows every split of it into `texts`."""
    parts = {part for text in texts.values() for part in text.split(b" ")}
    alphabet = Spellings({letter for part in parts for letter in part.decode(errors="ignore")})
    longest = max(map(len, parts))

    def spell(word: str) -> Ways:
        text = write(word).strip(b" ") if write else "".join(alphabet.letters(word)).encode()
        starts = [0]
        for end in range(1, len(text) + 1):
            if any(text[start:end] in parts for start in reversed(starts[-longest:])):
                starts.append(end)
        return [(list(text), 0.0, _ANYWHERE)] if text and starts[-1] == len(text) else []

    return spell


def piece_tree(pieces: Mapping[int, str], separator: str, lm: NGram | None) -> Words:
    """Every split into pieces of the lm's words, which the separator comes before."""
    texts = TokenTexts.of_pieces(pieces, separator).texts
    bare, space = _by_bytes(texts), _separator(texts)

    def with_prefix(word: str) -> Ways:
        # A prefix comes before the first word too, but a space need not.
        first = [(row, 0.0, _FIRST) for row, _, _ in bare(word)]
        later = [([space, *row], 0.0, _ANYWHERE) for row, _, _ in first]
        return later + first if separator == " " else later

    if lm is not None and space != _NONE:
        _symbols.require_words(lm, list(pieces.values()), pieces_spell(pieces, separator))
    # Where a space can only start a piece, it is the first symbol of each word.
    is_prefix = space != _NONE and not any(b" " in text[1:] for text in texts.values())
    names = _lm_words(lm)
    rows = _rows(names, with_prefix if is_prefix else bare, lm)
    symbols = {token: list(text) for token, text in texts.items()}
    tree = native.WordTree(rows, symbols, _NONE, 0.0, _NONE if is_prefix else space, _native(lm))
    return Words(tree, names)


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
