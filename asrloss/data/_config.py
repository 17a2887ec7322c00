"""The config keys that say which data a run uses, and how it is prepared."""

import os
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    field_validator,
)

from asrloss._section import Distinct, Location, OneOrMany, Section, absolute

Splits = Annotated[list[str], OneOrMany, Distinct]
Speeds = Annotated[list[Annotated[float, Field(ge=0.5, le=2)]], OneOrMany, Distinct]


class ColumnsConfig(Section):
    """The name of each column of a table: `auto` for any of the usual ones, None for no column."""

    audio: str = "auto"
    text: str = "auto"
    id: str | None = "auto"
    start: str | None = "auto"
    end: str | None = "auto"
    duration: str | None = "auto"
    channel: str | None = "auto"
    speaker: str | None = "auto"
    split: str | None = "auto"


class DataConfig(Section):
    train: Splits = Field(default=["train"], min_length=1)
    dev: Splits = Field(default=["dev"])
    test: Splits = Field(default=["test"], min_length=1)
    columns: ColumnsConfig = ColumnsConfig()
    audio_root: Location | None = None
    channel: NonNegativeInt | None = None
    max_duration: PositiveFloat = 30.0
    num_buckets: int = Field(default=10, ge=2)
    on_error: Literal["stop", "skip"] = "stop"
    workers: NonNegativeInt = 0
    store_features: bool = True
    allow_commands: bool = False
    download: bool = False
    download_url: str = Field(default="https://www.openslr.org/resources", pattern="^https?://")


class UnitsConfig(Section):
    type: Literal["auto", "phones", "characters", "sentencepiece"] = "auto"
    silence: str | None = None
    silence_prob: float = Field(default=0.5, gt=0, lt=1)
    oov: str | None = None
    remove_stress: bool = False
    word_positions: bool = False
    vocab_size: int = Field(default=500, ge=4)
    algorithm: Literal["bpe", "unigram"] = "bpe"


class FeaturesConfig(Section):
    sampling_rate: int = Field(default=16000, ge=4000, multiple_of=100)
    num_filters: int = Field(default=40, ge=10)


class AugmentConfig(Section):
    speeds: Speeds = Field(default=[1.0], min_length=1)
    frequency_warp: NonNegativeFloat = 0.0
    frequency_gain: NonNegativeFloat = 0.0
    frequency_masks: NonNegativeInt = 2
    frequency_mask_size: int = Field(default=8, ge=2)
    time_masks: NonNegativeInt = 10
    time_mask_size: int = Field(default=10, ge=2)


def _corpus_path(path: Path) -> Path:
    """A table may be a link, as in Hugging Face's cache, and its paths start beside the link."""
    return absolute(path.parent) / path.name if os.path.isfile(absolute(path)) else absolute(path)


class CorpusConfig(Section):
    """The part of a run's config that turns a corpus into a lexicon and batches."""

    corpus: Annotated[Path, AfterValidator(_corpus_path)]
    lexicon: Location | None = None
    encoding: str | None = None
    cache: Location = Path("exp/cache")
    seed: int = Field(default=0, ge=0, lt=2**31)
    data: DataConfig = DataConfig()
    units: UnitsConfig = UnitsConfig()
    features: FeaturesConfig = FeaturesConfig()
    augment: AugmentConfig = AugmentConfig()

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("name one of Python's, such as cp1251, latin-1 or gb18030") from None
        return encoding


AnyConfig = TypeVar("AnyConfig", bound=CorpusConfig)
