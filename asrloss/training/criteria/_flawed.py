"""`criterion=stc` and `criterion=otc`, for flawed transcripts."""

from pydantic import PositiveFloat

from asrloss import OTCLoss, STCLoss
from asrloss._section import Fraction
from asrloss.training.criteria._base import Context, CriterionConfig


class STCConfig(CriterionConfig):
    insertion_prob: Fraction = 0.5
    final_insertion_prob: Fraction | None = None
    half_life: PositiveFloat | None = None

    def build(self, context: Context) -> STCLoss:
        return STCLoss(**self.model_dump(), **context.shared)


class OTCConfig(CriterionConfig):
    self_loop_weight: float = 0.0
    bypass_weight: float = -10.0

    def build(self, context: Context) -> OTCLoss:
        return OTCLoss(**self.model_dump(), **context.shared)
