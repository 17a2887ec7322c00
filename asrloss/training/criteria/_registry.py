"""Criteria by name. To add one, give `CriteriaConfig` a field that holds its settings."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator, model_validator

from asrloss._section import Options, Section
from asrloss.training.criteria._asg import ASGConfig
from asrloss.training.criteria._base import CriterionConfig
from asrloss.training.criteria._ctc import CTCConfig
from asrloss.training.criteria._duration import DurationCRFConfig
from asrloss.training.criteria._flawed import OTCConfig, STCConfig
from asrloss.training.criteria._lfmmi import LFMMIConfig
from asrloss.training.criteria._linear import TorchCTCConfig
from asrloss.training.criteria._minimum_risk import MinimumRiskConfig
from asrloss.training.criteria._mix import MixConfig
from asrloss.training.criteria._plugins import PluginConfig, plugin_names
from asrloss.training.criteria._word_piece import WordPieceConfig

_WITHOUT_SETTINGS: dict[str, CriterionConfig] = {"torch-ctc": TorchCTCConfig()}


def _joined(names: Any) -> Any:
    return ",".join(map(str, names)) if isinstance(names, list) else names


class CriteriaConfig(Section):
    """The part of a run's config that chooses criteria and holds their settings."""

    criterion: Annotated[str, BeforeValidator(_joined)] = "ctc"
    ctc: CTCConfig = CTCConfig()
    asg: ASGConfig = ASGConfig()
    lfmmi: LFMMIConfig = LFMMIConfig()
    word_piece: WordPieceConfig = WordPieceConfig()
    duration_crf: DurationCRFConfig = DurationCRFConfig()
    minimum_risk: MinimumRiskConfig = MinimumRiskConfig()
    stc: STCConfig = STCConfig()
    otc: OTCConfig = OTCConfig()
    mix: MixConfig = MixConfig()
    plugins: dict[str, Options] = Field(default={})

    @property
    def criteria(self) -> list[str]:
        """The names in `criterion`. Each is a run of its own."""
        return self.criterion.split(",")

    def section(self, name: str) -> CriterionConfig:
        """The settings of the criterion `name`."""
        if self._check(name) not in self._own_names():
            return PluginConfig(name=name, options=self.plugins.get(name, {}))
        return _WITHOUT_SETTINGS.get(name) or getattr(self, name.replace("-", "_"))

    def names_in_use(self) -> set[str]:
        """The chosen criteria, and those that they are built from."""

        def visit(name: str, users: list[str]) -> set[str]:
            if name in users:
                raise ValueError(f"{name} is built from itself: {' > '.join([*users, name])}")
            bases = self.section(name).bases()
            return {name}.union(*(visit(base, [*users, name]) for base in bases))

        return {used for name in self.criteria for used in visit(name, [])}

    def check_plugins(self) -> None:
        """Not part of validation, since a checkpoint must open without packages it never used."""
        for name in sorted({*self.plugins, *self.names_in_use().difference(self._own_names())}):
            PluginConfig(name=name, options=self.plugins.get(name, {})).factory()

    @classmethod
    def _own_names(cls) -> list[str]:
        sections = [
            name.replace("_", "-")
            for name, field in cls.model_fields.items()
            if isinstance(field.default, CriterionConfig)
        ]
        return [*sections, *_WITHOUT_SETTINGS]

    @classmethod
    def _check(cls, name: str) -> str:
        if name not in cls._own_names() and name not in plugin_names():
            known = ", ".join(dict.fromkeys([*cls._own_names(), *plugin_names()]))
            raise ValueError(f"there is no criterion '{name}'; choose from {known}")
        return name

    @field_validator("criterion")
    @classmethod
    def _known_criteria(cls, criterion: str) -> str:
        names = [cls._check(name.strip()) for name in criterion.split(",")]
        if len(set(names)) < len(names):
            raise ValueError("a criterion is given twice")
        return ",".join(names)

    @model_validator(mode="after")
    def _known_bases(self) -> "CriteriaConfig":
        self.names_in_use()
        return self
