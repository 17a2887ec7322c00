"""The settings of a run: their names, types, ranges and defaults."""

import difflib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
)
from pydantic.fields import FieldInfo

from asrloss._arguments import check_format
from asrloss._section import Location, OneOrMany, Section, matching
from asrloss.data._config import CorpusConfig
from asrloss.decoding._word_search import UNKNOWN_PENALTY
from asrloss.models._config import MODELS, ModelConfig
from asrloss.training.criteria._registry import CriteriaConfig

CONFIG_VERSION = 1
_DEVICE = matching("auto|cpu|cuda(:[0-9]+)?", "choose from cpu, cuda, cuda:N and auto")


class OptimizerConfig(Section):
    type: Literal["adamw", "muon"] = "adamw"
    lr: PositiveFloat = 2e-3
    pretrained_lr: PositiveFloat = 5e-5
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


def _as_hotwords(given: Any) -> Any:
    if isinstance(given, dict):
        return list(given.items())
    return [given] if isinstance(given, str) else given or []


def _named_infinity(given: Any) -> Any:
    """JSON has no such number."""
    return "inf" if str(given).lower() in ("inf", ".inf", "infinity") else given


_Penalty = Annotated[float | Literal["inf"], BeforeValidator(_named_infinity)]
_Hotwords = Annotated[list[str | tuple[str, float]], BeforeValidator(_as_hotwords)]
_FIRST_DECODE_KEYS = {
    "lexicon",
    "lm",
    "lm_order",
    "lm_weights",
    "word_penalties",
    "beam",
    "max_active",
}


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
    transducer_max_active: PositiveInt = 16
    unknown_penalty: Annotated[list[_Penalty], OneOrMany] = Field(
        default=[UNKNOWN_PENALTY, "inf"], min_length=1
    )
    blank_penalty: float = 0.0
    hotwords: _Hotwords = Field(default=[])

    @pydantic.model_validator(mode="before")
    @classmethod
    def _as_it_was_saved(cls, settings: Any) -> Any:
        """A run saves every key. One from before `unknown_penalty` allowed only known words."""
        is_saved = isinstance(settings, dict) and settings.keys() >= _FIRST_DECODE_KEYS
        return {"unknown_penalty": "inf", **settings} if is_saved else settings


class Config(CorpusConfig, CriteriaConfig):
    """Every key of `asrloss train`; docs/config.md explains them."""

    version: int = CONFIG_VERSION
    name: str = Field(default="run", pattern=r"^[^/\\]+$")
    out: Location | None = None
    epochs: PositiveInt = 10
    init: Location | None = None
    resume: bool = False
    device: Annotated[str, _DEVICE] = "auto"
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    decode: DecodeConfig = DecodeConfig()

    _further_seeds: tuple[int, ...] = PrivateAttr(())

    @property
    def seeds(self) -> list[int]:
        """All that were given as `seed`, which holds the first. Each is a run of its own."""
        return [self.seed, *self._further_seeds]

    def one_run(self, criterion: str, seed: int, out: Path) -> "Config":
        """For one of `criteria` and one of `seeds`."""
        run = self.model_copy(update={"criterion": criterion, "seed": seed, "out": out})
        run._further_seeds = ()
        return run

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _several_seeds(cls, settings: Any, check: Callable[[Any], "Config"]) -> "Config":
        """In a list or between commas."""
        given = settings.get("seed") if isinstance(settings, dict) else None
        seeds = given.split(",") if isinstance(given, str) else given
        if not (isinstance(seeds, list) and seeds):
            return check(settings)
        config, *others = (check({**settings, "seed": seed}) for seed in seeds)
        config._further_seeds = tuple(other.seed for other in others)
        if len(set(config.seeds)) < len(seeds):
            raise ValueError("a seed is given twice")
        return config

    @pydantic.field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        check_format("config", {"version": version}, CONFIG_VERSION)
        return version

    @pydantic.model_validator(mode="after")
    def _settings_agree(self) -> "Config":
        if self.lexicon is not None and self.units.type == "characters":
            raise ValueError("units.type=characters would ignore the lexicon; set lexicon=null")
        if self.resume and self.out is None:
            raise ValueError("resume=true needs out=, the folder of the run")
        if self.model.freeze != 0 and self.model.pretrained is None:
            raise ValueError(f"model.freeze is for model.type=hf:NAME, not {self.model.type}")
        if self.model.options and self.model.type in MODELS and self.model.type != "conformer":
            raise ValueError(
                f"model.type={self.model.type} would ignore model.options; set it to null"
            )
        return self


def all_keys(section: type[Section] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    """The declaration of every setting, by its dotted name."""
    keys: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        key, is_section = prefix + name, isinstance(field.default, Section)
        keys |= all_keys(type(field.default), f"{key}.") if is_section else {key: field}
    return keys


def takes_text(key: str) -> bool:
    """Whether the setting is a word or a path, and never a list or a mapping."""
    field = all_keys().get(key)
    if field is None or any(isinstance(each, pydantic.BeforeValidator) for each in field.metadata):
        return False
    return field.annotation in (str, str | None, Path, Location | None)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each value of a dumped config by its dotted key. One such as `mix.weights` stays whole."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, Mapping) and key not in all_keys()
        flat |= flatten(value, f"{key}.") if is_section else {key: value}
    return flat


def nearest_key(key: str) -> str:
    """The setting that `key` most resembles, be it misspelt or in the wrong section."""

    def likeness(candidate: str) -> tuple[float, float]:
        whole = difflib.SequenceMatcher(None, key, candidate).ratio()
        last = difflib.SequenceMatcher(None, key.split(".")[-1], candidate.split(".")[-1]).ratio()
        return max(whole, last), whole

    return max(all_keys(), key=likeness)
