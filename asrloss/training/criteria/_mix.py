"""`criterion=mix`: a weighted sum of criteria on the same outputs, with a schedule."""

import dataclasses
import itertools
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat

from asrloss import ASGLoss
from asrloss._section import Fraction
from asrloss.training.criteria._base import Context, CriterionConfig, Part, Schedule, section_of


def _as_points(weight: Any) -> Any:
    if not isinstance(weight, list):
        return [(0, weight)]
    if not all(isinstance(point, list | tuple) and len(point) == 2 for point in weight):
        raise ValueError("give a number, or [fraction of training, weight] pairs")
    return weight


def _rising(points: Schedule) -> Schedule:
    if any(first >= second for (first, _), (second, _) in itertools.pairwise(points)):
        raise ValueError("the fractions of training must rise from each pair to the next")
    return points


Weight = Annotated[
    list[tuple[Fraction, NonNegativeFloat]],
    Field(min_length=1),
    BeforeValidator(_as_points),
    AfterValidator(_rising),
]


@section_of("mix")
class MixConfig(CriterionConfig):
    weights: dict[str, Weight] = Field(
        default={"lfmmi": [(0.2, 0.0), (0.3, 1.0)], "ctc": [(0.2, 1.0), (0.3, 0.1)]}
    )

    def bases(self) -> list[str]:
        """By falling weight at the end of training, since the first one decodes."""
        if not any(weight for points in self.weights.values() for _, weight in points):
            raise ValueError("mix.weights gives no criterion a weight above 0")
        return sorted(self.weights, key=lambda name: -self.weights[name][-1][1])

    def build(self, context: Context) -> Any:
        return context.section(self.bases()[0]).build(context)

    def parts(self, name: str, context: Context) -> list[Part]:
        parts = [
            dataclasses.replace(part, schedules=(*part.schedules, self.weights[base]))
            for base in self.bases()
            for part in context.section(base).parts(base, context)
        ]
        for first, second in itertools.combinations(parts, 2):
            if difference := _difference(first.criterion, second.criterion):
                raise ValueError(
                    f"mix.weights: {first.name} and {second.name} cannot share a model's outputs, "
                    f"since {difference}"
                )
        return parts


def _difference(first: Any, second: Any) -> str | None:
    """How two criteria disagree on what the outputs mean, as far as they tell."""
    if first.num_outputs != second.num_outputs:
        return f"they need {first.num_outputs} and {second.num_outputs} columns"
    blanks = [_blanks(criterion) for criterion in (first, second)]
    if all(blanks) and blanks[0] != blanks[1]:
        return "they do not have the same blank"
    return None


def _blanks(criterion: Any) -> set[Any]:
    return {
        None if isinstance(module, ASGLoss) else module.blank
        for module in criterion.modules()
        if isinstance(module, ASGLoss) or hasattr(module, "blank")
    }
