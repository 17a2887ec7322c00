"""The part of a run's config that chooses criteria, with a section for each built-in one."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model, field_validator, model_validator

from asrloss._importing import IMPORT_PATH, import_folder
from asrloss._section import Options, Section
from asrloss.losses.base._registry import BUILT_IN, GROUP, check_name, entry_point_names
from asrloss.training.criteria._base import SUBCLASSES, CriterionConfig, with_keys
from asrloss.training.criteria._lfmmi import LFMMIConfig
from asrloss.training.criteria._plugins import PluginConfig, unknown_key

import_folder("asrloss.training.criteria")
SECTIONS = SUBCLASSES | {
    name: with_keys(SUBCLASSES.get(name, CriterionConfig), registration)
    for name, registration in BUILT_IN.items()
    if registration.trainable
}


def _with_sections(config: Any) -> Any:
    fields: dict[str, Any] = {}
    for name, section in sorted(SECTIONS.items()):
        if section.model_fields:
            fields[name.replace("-", "_")] = section, section()
        # So that pickle, which takes a config to other processes, finds the class.
        section.__module__, section.__qualname__ = __name__, name
        globals()[name] = section
    return create_model(config.__name__, __base__=config, **fields)


def _joined(names: Any) -> Any:
    return ",".join(map(str, names)) if isinstance(names, list) else names


@_with_sections
class CriteriaConfig(Section):
    criterion: Annotated[str, BeforeValidator(_joined)] = "ctc"
    lfmmi: LFMMIConfig  # Declared for the trainer, which estimates and stores its language model.
    plugins: dict[str, Options] = Field(default={})

    @property
    def criteria(self) -> list[str]:
        """The names in `criterion`. Each is a run of its own."""
        return self.criterion.split(",")

    def section(self, name: str) -> CriterionConfig:
        """The settings of the criterion `name`."""
        if check_name(name, SECTIONS) not in SECTIONS:
            return PluginConfig(name=name, options=self.plugins.get(name, {}))
        has_keys = SECTIONS[name].model_fields
        return getattr(self, name.replace("-", "_")) if has_keys else SECTIONS[name]()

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
        in_use = self.names_in_use().difference(SECTIONS)
        known = {*in_use, *entry_point_names()}
        for name in sorted({*self.plugins, *in_use}):
            if name not in known and not IMPORT_PATH.fullmatch(name):
                otherwise = f"no package has an entry point in {GROUP}"
                raise unknown_key("plugins", name, known, otherwise)
            PluginConfig(name=name, options=self.plugins.get(name, {})).load()

    def criterion_imports(self) -> list[str]:
        """The settings with which a command allows this config's criteria to be imported."""
        paths = filter(IMPORT_PATH.fullmatch, sorted(self.names_in_use()))
        return [f"criterion={path}" for path in paths]

    @field_validator("criterion")
    @classmethod
    def _known_criteria(cls, criterion: str) -> str:
        names = [check_name(name.strip(), SECTIONS) for name in criterion.split(",")]
        if len(set(names)) < len(names):
            raise ValueError("a criterion is given twice")
        return ",".join(names)

    @model_validator(mode="after")
    def _known_bases(self) -> "CriteriaConfig":
        self.names_in_use()
        return self
