"""What a criterion must give in order to be chosen by name."""

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asrloss import Fsa, Lexicon, NGram
from asrloss._section import Section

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

    def build(self, name: str) -> Any:
        return self.section(name).build(self)


@dataclass(frozen=True)
class Part:
    """One loss in the sum that a run minimises. Its weight is the product of its schedules."""

    name: str
    criterion: Any
    settings: "CriterionConfig"
    schedules: tuple[Schedule, ...] = ()

    def weight(self, progress: float) -> float:
        factors = [np.interp(progress, *np.transpose(points)) for points in self.schedules]
        return float(math.prod(factors))


class CriterionConfig(Section):
    """The settings of one criterion: each field is a key of its section."""

    @abc.abstractmethod
    def build(self, context: Context) -> Any:
        """A criterion that takes strings, and whose `decode` gives the lexicon's token ids."""

    def bases(self) -> list[str]:
        """The names of the criteria that this one is built from."""
        return []

    def parts(self, name: str, context: Context) -> list[Part]:
        """The losses to add up. The first is the one that is logged and that decodes."""
        return [Part(name, self.build(context), self)]

    def schedule(self, criterion: Any, progress: float) -> None:
        """Adjust the criterion before a step, when the fraction `progress` of training is done."""
