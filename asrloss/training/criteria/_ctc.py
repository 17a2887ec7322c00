"""`criterion=ctc` and `criterion=torch-ctc`."""

from torch import nn

from asrloss import CTCLoss
from asrloss.training.criteria._base import Context, CriterionConfig, section_of
from asrloss.training.criteria._linear import ForeignCTCLoss, LinearCTCLoss


@section_of("ctc")
class CTCConfig(CriterionConfig):
    alternatives: bool = True

    def build(self, context: Context) -> CTCLoss:
        kind = CTCLoss if self.alternatives else LinearCTCLoss
        return kind(**self.arguments, **context.shared)


@section_of("torch-ctc")
class TorchCTCConfig(CriterionConfig):
    def build(self, context: Context) -> ForeignCTCLoss:
        return ForeignCTCLoss(nn.CTCLoss(reduction="none", zero_infinity=True), **context.shared)
