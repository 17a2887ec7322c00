"""A criterion's section of the config, which is made from its registration."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
from pydantic import ConfigDict, Field, create_model

from asrloss import Fsa, Lexicon, NGram
from asrloss._section import Section
from asrloss.losses.base._registry import Registration, accepted, arguments_of

# (fraction of training, weight) points, joined by straight lines and level beyond the ends.
Schedule = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Context:
    """What a run offers to the builders of its criteria.

    Attributes:
        lm: what `LFMMIConfig.estimate_lm` gave, or None.
        section: gives the settings of any criterion, by name.
    """

    lexicon: Lexicon
    lm: Fsa | NGram | None
    section: Callable[[str], "CriterionConfig"]

    @property
    def shared(self) -> dict[str, Any]:
        """The arguments that the trainer needs every criterion to be made with."""
        return {
            "lexicon": self.lexicon,
            "reduction": "frame",
            "zero_infinity": True,
            "batch_first": True,
        }


@dataclass(frozen=True)
class Part:
    """One loss in the sum that a run minimises. Its weight is the product of its schedules."""

    name: str
    criterion: Any
    schedules: tuple[Schedule, ...] = ()

    def weight(self, progress: float) -> float:
        factors = [np.interp(progress, *np.transpose(points)) for points in self.schedules]
        return float(math.prod(factors))


class CriterionConfig(Section):
    """The settings of one criterion. A subclass adds what only the trainer can do for it."""

    model_config = ConfigDict(arbitrary_types_allowed=True)
    registration: ClassVar[Registration]

    @property
    def arguments(self) -> dict[str, Any]:
        """The values of the registered keys."""
        return {key: getattr(self, key) for key in self.registration.keys or ()}

    def build(self, context: Context) -> Any:
        """A criterion that takes strings, and whose `decode` gives the lexicon's token ids."""
        factory, offered = self.registration.factory, context.shared
        named, _ = arguments_of(factory)
        # Only where it is needed, since a lexicon's table may count the blank among its tokens.
        if "lexicon" not in named or (
            "num_tokens" in named and named["num_tokens"].default is not None
        ):
            offered["num_tokens"] = context.lexicon.num_tokens
        return factory(**accepted(factory, offered), **self.arguments)

    def bases(self) -> list[str]:
        """The names of the criteria that this one is built from."""
        return []

    def parts(self, name: str, context: Context) -> list[Part]:
        """The losses to add up. The first is the one that is logged and that decodes."""
        return [Part(name, self.build(context))]


Subclass = TypeVar("Subclass", bound=type[CriterionConfig])
SUBCLASSES: dict[str, type[CriterionConfig]] = {}


def section_of(name: str) -> Callable[[Subclass], Subclass]:
    """Marks the subclass that builds the criterion `name`. It gains any registered keys."""

    def mark(subclass: Subclass) -> Subclass:
        SUBCLASSES[name] = subclass
        return subclass

    return mark


def with_keys(base: type[CriterionConfig], registration: Registration) -> type[CriterionConfig]:
    """A subclass of `base` that has a field for each registered key."""
    try:
        named = inspect.signature(registration.factory, eval_str=True).parameters
    except NameError:  # An annotation names what only type checkers import.
        named = inspect.Signature().parameters
    fields: dict[str, Any] = {}
    for key, properties in (registration.keys or {}).items():
        kind: Any = Any if properties["default"] is None else type(properties["default"])
        if key in named and named[key].annotation is not named[key].empty:
            kind = named[key].annotation
        rest = dict(properties)
        kind = Literal[tuple(rest.pop("choices"))] if "choices" in rest else rest.pop("type", kind)
        fields[key] = kind, Field(**rest)
    section = create_model(base.__name__, __base__=base, **fields)
    section.registration = registration
    return section
