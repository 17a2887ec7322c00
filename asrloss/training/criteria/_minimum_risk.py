"""`criterion=minimum-risk`."""

from typing import Literal

from pydantic import PositiveFloat

from asrloss import BeamDecoder, MinimumRiskLoss
from asrloss.training.criteria._base import Context, CriterionConfig, section_of

_MOST_ACTIVE = 100  # The search runs at every step, and needs only the few best.


@section_of("minimum-risk")
class MinimumRiskConfig(CriterionConfig):
    base: str = "ctc"
    hypotheses: Literal["nbest", "sampled"] = "nbest"
    beam: PositiveFloat = 10.0

    def bases(self) -> list[str]:
        return [self.base]

    def build(self, context: Context) -> MinimumRiskLoss:
        base, decoder = context.section(self.base).build(context), None
        if self.hypotheses == "nbest":
            unit = "token" if self.arguments["unit"] == "token" else None
            decoder = BeamDecoder(base, beam=self.beam, max_active=_MOST_ACTIVE, unit=unit)
        return MinimumRiskLoss(base, decoder=decoder, **self.arguments, **context.shared)
