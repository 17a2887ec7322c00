"""The settings of a run: their names, types, ranges and defaults."""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from asrloss._section import Distinct, Location, OneOrMany, Options, Section
from asrloss.training.criteria._registry import CriteriaConfig

CONFIG_VERSION = 1
MODELS = ("tdnn", "tdnn-lstm", "conformer", "wav2letter")
WAV2LETTER_STRIDE = 2

Splits = Annotated[list[str], OneOrMany, Distinct]
Speeds = Annotated[list[Annotated[float, Field(ge=0.5, le=2)]], OneOrMany, Distinct]


class DataConfig(Section):
    train: Splits = Field(default=["train"], min_length=1)
    dev: Splits = Field(default=["dev"])
    test: Splits = Field(default=["test"], min_length=1)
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
    vocab_size: int = Field(default=500, ge=4)
    algorithm: Literal["bpe", "unigram"] = "bpe"


class FeaturesConfig(Section):
    sampling_rate: int = Field(default=16000, ge=4000, multiple_of=100)
    num_filters: int = Field(default=40, ge=10)


class AugmentConfig(Section):
    speeds: Speeds = Field(default=[1.0], min_length=1)
    frequency_masks: NonNegativeInt = 2
    frequency_mask_size: int = Field(default=8, ge=2)
    time_masks: NonNegativeInt = 10
    time_mask_size: int = Field(default=10, ge=2)


class ModelConfig(Section):
    type: str = "tdnn"
    channels: PositiveInt = 160
    layers: PositiveInt = 6
    subsampling: PositiveInt = 3
    dropout: float = Field(default=0.1, ge=0, lt=1)
    lstm_layers: PositiveInt = 2
    options: Options = Field(default={})

    @property
    def is_imported(self) -> bool:
        """Whether `type` is the import path of the user's own class."""
        return self.type not in MODELS

    @field_validator("type")
    @classmethod
    def _known_type(cls, name: str) -> str:
        if name not in MODELS and not re.fullmatch(r"\w+(\.\w+)*[:.]\w+", name):
            raise ValueError(f"choose from {', '.join(MODELS)}, or name a class as module:Class")
        return name

    @model_validator(mode="before")
    @classmethod
    def _fixed_stride(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and settings.get("type") == "wav2letter":
            return {**settings, "subsampling": WAV2LETTER_STRIDE}
        return settings


class OptimizerConfig(Section):
    lr: PositiveFloat = 2e-3
    criterion_lr: NonNegativeFloat = 2e-3
    weight_decay: NonNegativeFloat = 0.05
    warmup: float = Field(default=0.1, ge=0, lt=1)
    clip_norm: PositiveFloat | None = 1.0
    clip_value: PositiveFloat | None = None
    accumulate: PositiveInt = 1


class CheckpointConfig(Section):
    every: PositiveInt | None = None
    keep: NonNegativeInt = 0


class LogConfig(Section):
    every: PositiveInt = 20
    tensorboard: bool = True


class DecodeConfig(Section):
    lexicon: Location | None = None
    lm: Location | None = None
    lm_order: NonNegativeInt = 2
    lm_weights: Annotated[list[NonNegativeFloat], OneOrMany] = Field(
        default=[0.25, 0.5, 0.75, 1, 1.5], min_length=1
    )
    word_penalties: Annotated[list[float], OneOrMany] = Field(
        default=[-2, -1, 0, 1, 2], min_length=1
    )
    beam: PositiveFloat = 20.0
    max_active: PositiveInt = 2000


class Config(CriteriaConfig):
    """Every key of `asrloss train`; docs/config.md explains them."""

    version: int = CONFIG_VERSION
    name: str = Field(default="run", pattern=r"^[^/\\]+$")
    corpus: Location
    lexicon: Location | None = None
    encoding: str | None = None
    out: Location | None = None
    cache: Location = Path("exp/cache")
    epochs: PositiveInt = 10
    seed: int = Field(default=0, ge=0, lt=2**31)
    init: Location | None = None
    resume: bool = False
    device: str = "cpu"
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    data: DataConfig = DataConfig()
    units: UnitsConfig = UnitsConfig()
    features: FeaturesConfig = FeaturesConfig()
    augment: AugmentConfig = AugmentConfig()
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    decode: DecodeConfig = DecodeConfig()

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != CONFIG_VERSION:
            raise ValueError(f"this asrloss reads config version {CONFIG_VERSION}")
        return version

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("name one of Python's, such as cp1251, latin-1 or gb18030") from None
        return encoding

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch("auto|cpu|cuda(:[0-9]+)?", device):
            raise ValueError("choose from cpu, cuda, cuda:N and auto")
        return device

    @model_validator(mode="after")
    def _settings_agree(self) -> "Config":
        if self.lexicon is not None and self.units.type == "characters":
            raise ValueError("units.type=characters would ignore the lexicon; set lexicon=null")
        if self.resume and self.out is None:
            raise ValueError("resume=true needs out=, the folder of the run")
        if self.model.options and not (self.model.is_imported or self.model.type == "conformer"):
            raise ValueError(
                f"model.type={self.model.type} would ignore model.options; set it to null"
            )
        return self


def all_keys(section: type[BaseModel] = Config) -> list[str]:
    """The dotted name of every setting."""
    keys = []
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            keys += [f"{name}.{key}" for key in all_keys(type(field.default))]
        else:
            keys.append(name)
    return keys


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each value of a dumped config by its dotted key. One such as `mix.weights` stays whole."""
    keys = set(all_keys())

    def walk(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in section.items():
            if isinstance(value, Mapping) and f"{prefix}{name}" not in keys:
                yield from walk(value, f"{prefix}{name}.")
            else:
                yield f"{prefix}{name}", value

    return dict(walk(settings, ""))


def nearest_key(key: str) -> str:
    """The setting that `key` most resembles, be it misspelt or in the wrong section."""

    def likeness(candidate: str) -> tuple[float, float]:
        whole = difflib.SequenceMatcher(None, key, candidate).ratio()
        last = difflib.SequenceMatcher(None, key.split(".")[-1], candidate.split(".")[-1]).ratio()
        return max(whole, last), whole

    return max(all_keys(), key=likeness)
