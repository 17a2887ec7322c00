"""The acoustic model: a residual time-delay network."""

import torch
from torch import nn

from asrloss.training._config import ModelConfig


class TDNN(nn.Module):
    """Maps features (N, T, F) to log-probabilities (N, ceil(T / subsampling), C).

    Padding is zeroed before each convolution and frames are normalised one by one, so an
    utterance's scores do not depend on what it is batched with.
    """

    def __init__(self, num_features: int, num_outputs: int, config: ModelConfig) -> None:
        super().__init__()
        self.subsampling = step = config.subsampling
        self.front = nn.Conv1d(num_features, config.channels, 2 * step + 1, step, padding=step)
        self.blocks = nn.ModuleList(
            _Block(config.channels, 1 + layer % 3, config.dropout) for layer in range(config.layers)
        )
        self.norm = nn.LayerNorm(config.channels)
        self.output = nn.Linear(config.channels, num_outputs)

    def forward(self, features: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        frames = torch.arange(features.shape[1], device=features.device)
        mask = (frames < lengths[:, None]).unsqueeze(2).to(features.dtype)
        hidden = _convolve(self.front, features * mask).relu()
        mask = mask[:, :: self.subsampling]
        for block in self.blocks:
            hidden = block(hidden, mask)
        return self.output(self.norm(hidden)).log_softmax(dim=2)


class _Block(nn.Module):
    def __init__(self, channels: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.conv = nn.Conv1d(channels, channels, 3, padding=dilation, dilation=dilation)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return hidden + self.dropout(_convolve(self.conv, self.norm(hidden) * mask).relu())


def _convolve(conv: nn.Conv1d, frames: torch.Tensor) -> torch.Tensor:
    return conv(frames.transpose(1, 2)).transpose(1, 2).contiguous()
