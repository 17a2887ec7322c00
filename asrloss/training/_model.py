"""The acoustic model: a residual time-delay network."""

import torch
from torch import nn

from asrloss.training._config import ModelConfig

FRONT_CHANNELS = 32
FRONT_BANDS = 8


class TDNN(nn.Module):
    """Maps features (N, T, F) to log-probabilities (N, ceil(T / subsampling), C).

    Padding is zeroed before each convolution and frames are normalised one by one, so an
    utterance's scores do not depend on what it is batched with.
    """

    def __init__(self, num_features: int, num_outputs: int, config: ModelConfig) -> None:
        super().__init__()
        self.subsampling = config.subsampling
        self.front = _Front(num_features, config.channels, config.subsampling)
        self.blocks = nn.ModuleList(
            _Block(config.channels, 1 + layer % 3, config.dropout) for layer in range(config.layers)
        )
        self.norm = nn.LayerNorm(config.channels)
        self.output = nn.Linear(config.channels, num_outputs)

    def forward(self, features: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        frames = torch.arange(features.shape[1], device=features.device)
        mask = (frames < lengths[:, None]).unsqueeze(2).to(features.dtype)
        hidden = self.front(features * mask)
        mask = mask[:, :: self.subsampling]
        for block in self.blocks:
            hidden = block(hidden, mask)
        return self.output(self.norm(hidden)).log_softmax(dim=2)


class _Front(nn.Module):
    """Subsamples time. Sharing and pooling along frequency carries over better to new voices."""

    def __init__(self, num_features: int, channels: int, step: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, FRONT_CHANNELS, (2 * step + 1, FRONT_BANDS), (step, 2), (step, 0))
        bands = ((num_features - FRONT_BANDS) // 2 + 1) // 2
        self.project = nn.Linear(bands * FRONT_CHANNELS, channels)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        maps = self.conv(features.unsqueeze(3).permute(0, 3, 1, 2))  # Channels last is faster.
        maps = nn.functional.max_pool2d(maps, (1, 2)).relu()
        return self.project(maps.permute(0, 2, 3, 1).flatten(2))


class _Block(nn.Module):
    def __init__(self, channels: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, 3, padding=dilation, dilation=dilation)
        self.norm = nn.LayerNorm(channels)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        update = self.conv((hidden * mask).transpose(1, 2)).transpose(1, 2).contiguous()
        return hidden + self.dropout(self.norm(update.relu()))
