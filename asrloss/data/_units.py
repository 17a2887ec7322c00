"""The lexicon of a run."""

import io
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import sentencepiece

from asrloss._text import normalize
from asrloss.data._config import AnyConfig, CorpusConfig
from asrloss.data._splits import texts_of
from asrloss.data.corpora._download import download_lexicon
from asrloss.data.corpora._split import Split
from asrloss.lexicon._dictionary import with_positions
from asrloss.lexicon._lexicon import Lexicon

DEFAULT_LEXICON = "lexicon.txt"
UNKNOWN_PIECE = "<unk>"
# SentencePiece holds its training text in memory, so it draws this many transcripts.
MAX_SENTENCES = 1_000_000


def resolve_units(config: AnyConfig) -> AnyConfig:
    """Settle `units.type=auto` and the lexicon's path, so that the saved config states both."""
    if config.units.type in ("characters", "sentencepiece"):
        return config
    path, default = config.lexicon, config.corpus / DEFAULT_LEXICON
    if path is None and config.data.download:
        download_lexicon(default, config.data.download_url)
    if path is None and default.exists():
        path = default
    if path is None and config.units.type == "phones":
        raise ValueError(f"units.type=phones needs lexicon=FILE or {default}")
    units = config.units.model_copy(update={"type": "phones" if path else "characters"})
    return config.model_copy(update={"lexicon": path, "units": units})


def build_lexicon(config: CorpusConfig, splits: Mapping[str, Split]) -> Lexicon:
    """The lexicon of a resolved config, checked against every transcript before any training."""
    options = config.units.model_dump(include={"silence", "silence_prob", "oov"})
    if config.units.type == "sentencepiece":
        texts = map(normalize, texts_of(splits[name] for name in config.data.train))
        model = config.lexicon or _train_sentencepiece(config, texts)
        options["oov"] = options["oov"] or UNKNOWN_PIECE
        lexicon = Lexicon.from_sentencepiece(model, **options)
    elif config.lexicon is None:
        characters = {each for text in texts_of(splits.values()) for each in normalize(text)}
        return Lexicon.from_characters(characters, **options)
    else:
        read = Lexicon.from_lang if config.lexicon.is_dir() else Lexicon.from_file
        # What is not set is left to a lang directory's own files.
        given = {key: value for key, value in options.items() if value is not None}
        given |= {"remove_stress": config.units.remove_stress, "encoding": config.encoding}
        lexicon = read(config.lexicon, **given)
        if config.units.word_positions:
            lexicon = _by_position(lexicon)
    for split in splits.values():
        for utterance in split.utterances():
            try:
                lexicon.encode(utterance.text)
            except ValueError as error:
                cause = str(error).replace("pass oov=", "set units.oov")
                raise ValueError(f"{utterance.place}: utterance {utterance.id}: {cause}") from None
    return lexicon


def _by_position(lexicon: Lexicon) -> Lexicon:
    """With a token for each position in a word that a phone has, unless it has such already."""
    speller: Any = lexicon._speller
    names = lexicon._names
    phones = {names[i] for slot in speller.words.values() for ids, _ in slot for i in ids}
    if all(re.search("_[BIES]$", phone) for phone in phones - {lexicon.silence, lexicon.oov}):
        return lexicon
    entries = {
        word: {with_positions([names[i] for i in ids]): math.exp(weight) for ids, weight in slot}
        for word, slot in speller.words.items()
    }
    return Lexicon(
        entries, silence=lexicon.silence, silence_prob=lexicon.silence_prob, oov=lexicon.oov
    )


def _train_sentencepiece(config: CorpusConfig, texts: Iterable[str]) -> bytes:
    units, model = config.units, io.BytesIO()
    sentencepiece.set_random_generator_seed(config.seed)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            model_type=units.algorithm,
            vocab_size=units.vocab_size + 1,
            # Id 0 is the blank's, which no text is spelled with.
            pad_id=0,
            pad_piece="<blk>",
            unk_id=1,
            unk_piece=units.oov or UNKNOWN_PIECE,
            bos_id=-1,
            eos_id=-1,
            control_symbols=[units.silence] if units.silence else [],
            character_coverage=1.0,
            normalization_rule_name="identity",
            input_sentence_size=MAX_SENTENCES,
            max_sentence_length=2**20,
            num_threads=1,  # Every rank, and a resumed run, must get the same pieces.
            minloglevel=2,
        )
    except RuntimeError as error:
        cause = str(error).rpartition("] ")[2].strip() or "they hold no text"
        raise ValueError(
            f"SentencePiece cannot make units.vocab_size={units.vocab_size} pieces and a blank "
            f"from the training transcripts: {cause}"
        ) from None
    return model.getvalue()
