"""The lexicon of a run, and what follows from it for the transcripts."""

from collections.abc import Iterable

from asrloss.graphs._lexicon import Lexicon
from asrloss.training._config import Config
from asrloss.training._corpus import Split

DEFAULT_LEXICON = "lexicon.txt"


def resolve_units(config: Config) -> Config:
    """Settle `units.type=auto` and the lexicon's path, so that the saved config states both."""
    if config.units.type == "characters":
        return config
    path = config.lexicon
    if path is None and (config.corpus / DEFAULT_LEXICON).exists():
        path = config.corpus / DEFAULT_LEXICON
    if path is None and config.units.type == "phones":
        raise ValueError(
            f"units.type=phones needs lexicon=FILE or {config.corpus / DEFAULT_LEXICON}"
        )
    units = config.units.model_copy(update={"type": "phones" if path else "characters"})
    return config.model_copy(update={"lexicon": path, "units": units})


def build_lexicon(config: Config, splits: Iterable[Split]) -> Lexicon:
    """The lexicon of a resolved config, checked against every transcript before any training."""
    utterances = [utterance for split in splits for utterance in split.utterances]
    options = config.units.model_dump(exclude={"type"})
    if config.lexicon is None:
        characters = {character for utterance in utterances for character in utterance.text}
        return Lexicon.from_characters(characters, **options)
    lexicon = Lexicon.from_file(config.lexicon, **options)
    for utterance in utterances:
        try:
            lexicon.encode(utterance.text)
        except ValueError as error:
            cause = str(error).replace("pass oov=", "set units.oov")
            raise ValueError(f"utterance {utterance.id} ({utterance.audio}): {cause}") from None
    return lexicon


def silence_id(lexicon: Lexicon) -> int | None:
    return None if lexicon.silence is None else lexicon.tokens[lexicon.silence]


def pronunciations(lexicon: Lexicon, text: str) -> list[list[tuple[int, ...]]]:
    """For each word, the token ids of the ways to say it."""
    slots, _ = lexicon._spell(text)
    return [[ids for ids, _ in slot] for slot in slots]
