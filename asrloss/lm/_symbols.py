"""Refuses a language model over other symbols than those that it is asked to score.

Nothing else would show the mistake: a model that has `<unk>` gives a score to anything.
"""

from collections.abc import Callable, Collection, Sequence

from asrloss.lexicon._lexicon import Lexicon
from asrloss.lexicon._spellers import SPACE
from asrloss.lm._ngram import UNKNOWN, NGram, Symbol

# The share of symbols that can match or differ by chance, as the word "a" is also a token.
FEW = 0.1
# One side may be far larger than the other, but then it holds this share of the smaller.
_LEAST_OVERLAP = 0.25
_SPACES = (" ", "|", "<space>", SPACE)  # what models of characters write between words

IsWord = Callable[[str], bool]
Symbols = Sequence[Symbol]


def spells(lexicon: Lexicon | None) -> IsWord:
    """Whether a symbol is a word of the lexicon. SentencePiece would spell its own pieces too."""
    return lambda s: not (lexicon is None or SPACE in s or lexicon._speller.spell([s])[1])


def require_tokens(lm: NGram, tokens: Collection[Symbol], is_word: IsWord, remedy: str) -> None:
    """`lm` must be a model of `tokens`, and not of the words that they spell."""
    known, others = _divide(lm, tokens)
    words = [symbol for symbol in others if isinstance(symbol, str) and is_word(symbol)]
    if len(words) > FEW * (len(words) + len(known)):
        raise ValueError(
            f"lm is over words, such as {max(words, key=len)!r}, but must be over tokens; {remedy}"
        )
    require_overlap(lm, list(tokens), "tokens")
    missing = [token for token in tokens if token not in UNKNOWN and lm._find(token) is None]
    if space := next((token for token in missing if token in _SPACES), None):
        raise ValueError(
            f"lm lacks the token {space!r}, which parts words; give the lexicon the lm's own name "
            "for it, by word_separator= or tokens="
        )
    if others and not lm._is_over_strings and max(map(int, others)) > max(map(int, tokens)):
        raise ValueError(f"lm is over other ids: it has {others[-1]}, which is past the last token")
    if len(others) > len(known) and len(missing) > FEW * len(tokens):
        raise _other_symbols(missing, len(tokens), "tokens", others)


def require_words(lm: NGram, tokens: Symbols, is_word: IsWord, silence: str | None = None) -> None:
    """`lm` must not be a model of `tokens`, unless those are words too."""
    known, others = _divide(lm, tokens)
    if len(known) <= len(others):
        return
    words = sum(is_word(str(symbol)) for symbol in others)
    suspects = [*known, *(symbol for symbol in others if symbol in _SPACES)]
    strays = [symbol for symbol in suspects if symbol != silence and not is_word(str(symbol))]
    if strays and words <= FEW * (words + len(known)):
        raise ValueError(
            f"lm is over tokens, such as {strays[0]!r}, but must be over words; "
            'give a model of words, or unit="token"'
        )


def require_overlap(lm: NGram, labels: Symbols, what: str) -> None:
    """`lm` must have a fair share of `labels`, or they of its symbols, in the same letter case."""
    labels = [label for label in labels if label not in UNKNOWN]
    missing = [label for label in labels if lm._find(label) is None]
    found = len(labels) - len(missing)
    if len(missing) <= found:
        return
    symbols = [symbol for symbol in lm.vocabulary if symbol not in UNKNOWN]
    folded = {str(symbol).casefold() for symbol in symbols}
    recased = [label for label in missing if str(label).casefold() in folded]
    if len(recased) > found:
        raise ValueError(
            f"lm has {len(recased)} of the {what}, such as {recased[0]!r}, only in another letter "
            "case; write both in the same one"
        )
    if not found or found < _LEAST_OVERLAP * min(len(labels), len(symbols)):
        raise _other_symbols(missing, len(labels), what, symbols)


def _other_symbols(missing: Symbols, count: int, what: str, symbols: Symbols) -> ValueError:
    return ValueError(
        f"lm is over other symbols: it lacks {len(missing)} of the {count} {what}, such as "
        f"{missing[0]!r}, and has {list(symbols[-3:])} and the like"
    )


def _divide(lm: NGram, tokens: Collection[Symbol]) -> tuple[list[Symbol], list[Symbol]]:
    """The symbols of `lm` that are among `tokens`, and the others."""
    named, symbols = set(map(lm._spelling, tokens)), [s for s in lm.vocabulary if s not in UNKNOWN]
    return [s for s in symbols if s in named], [s for s in symbols if s not in named]
