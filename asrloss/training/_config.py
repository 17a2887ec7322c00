"""The settings of a run: their names, types, ranges and defaults."""

import difflib
import re
from collections.abc import Iterator, Mapping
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

from asrloss._section import Location, OneOrMany, Section
from asrloss.data._config import CorpusConfig
from asrloss.models._config import ModelConfig
from asrloss.training.criteria._registry import CriteriaConfig

CONFIG_VERSION = 1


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


class Config(CorpusConfig, CriteriaConfig):
    """Every key of `asrloss train`; docs/config.md explains them."""

    version: int = CONFIG_VERSION
    name: str = Field(default="run", pattern=r"^[^/\\]+$")
    out: Location | None = None
    epochs: PositiveInt = 10
    init: Location | None = None
    resume: bool = False
    device: str = "cpu"
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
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
