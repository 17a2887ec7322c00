"""A model's last layer, which the trainer may leave to the criterion."""

import torch
from torch import nn

from asrloss import Projected


def output_of(layer: nn.Linear, hidden: torch.Tensor, project: bool) -> torch.Tensor | Projected:
    """The logits, or with `project` a stand-in for their log-probabilities."""
    return Projected(hidden, layer) if project else layer(hidden)
