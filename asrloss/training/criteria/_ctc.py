"""`criterion=ctc`."""

from pydantic import Field, NonNegativeFloat

from asrloss import CTCLoss
from asrloss._section import Topology
from asrloss.training.criteria._base import Context, CriterionConfig
from asrloss.training.criteria._linear import LinearCTCLoss


class CTCConfig(CriterionConfig):
    topology: Topology = "standard"
    alternatives: bool = True
    delay_penalty: NonNegativeFloat = 0.0
    prior_scale: NonNegativeFloat = 0.0
    prior_momentum: float = Field(default=0.01, ge=0, lt=1)
    from_logits: bool = False

    def build(self, context: Context) -> CTCLoss:
        kind = CTCLoss if self.alternatives else LinearCTCLoss
        return kind(**self.model_dump(exclude={"alternatives"}), **context.shared)
