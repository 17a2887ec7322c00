"""A residual time-delay network, alone or followed by LSTMs.

Padding is zeroed before each convolution, LSTMs never see it, and frames are normalised one by
one. So an utterance's scores do not depend on what it is batched with.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.utils import rnn

from asrloss.engine._devices import upload
from asrloss.models._config import ModelConfig
from asrloss.models._output import output_of

FRONT_CHANNELS = 32
FRONT_BANDS = 8


class TDNN(nn.Module):
    """Gives ceil(T / subsampling) frames."""

    def __init__(self, num_features: int, num_outputs: int, config: ModelConfig) -> None:
        super().__init__()
        self.subsampling = config.subsampling
        self.front = Front(num_features, config.channels, config.subsampling)
        self.blocks = nn.ModuleList(
            _Block(config.channels, 1 + layer % 3, config.dropout) for layer in range(config.layers)
        )
        lstms = range(config.lstm_layers if config.type == "tdnn-lstm" else 0)
        self.lstms = nn.Sequential(*(_Recurrent(config.channels, config.dropout) for _ in lstms))
        self.norm = nn.LayerNorm(config.channels)
        self.output = nn.Linear(config.channels, num_outputs)

    def forward(self, features: torch.Tensor, lengths: torch.Tensor, project: bool = False) -> Any:
        mask = frame_mask(features, lengths)
        hidden = self.front(features * mask)
        mask = mask[:, :: self.subsampling]
        for block in self.blocks:
            hidden = block(hidden, mask)
        if self.lstms:
            hidden = self._recur(hidden, -(-lengths // self.subsampling))
        return output_of(self.output, self.norm(hidden), project)

    def _recur(self, hidden: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        if torch.jit.is_tracing() and len(hidden) == 1:  # ONNX has no packed sequences.
            layers: Any = self.lstms
            for layer in layers:
                hidden = layer.whole(hidden)
            return hidden
        is_sorted = bool((lengths.diff() <= 0).all())  # Sorting would wait for a GPU.
        packed = rnn.pack_padded_sequence(hidden, lengths, True, enforce_sorted=is_sorted)
        return rnn.pad_packed_sequence(self.lstms(packed), True, total_length=hidden.shape[1])[0]


def frame_mask(features: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """(N, T, 1), true where a frame is not padding."""
    frames = torch.arange(features.shape[1], device=features.device)
    return (frames < upload(lengths, features.device)[:, None]).unsqueeze(2)


class Front(nn.Module):
    """Subsamples time. Sharing and pooling along frequency carries over better to new voices."""

    def __init__(self, num_features: int, channels: int, step: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, FRONT_CHANNELS, (2 * step + 1, FRONT_BANDS), (step, 2), (step, 0))
        bands = ((num_features - FRONT_BANDS) // 2 + 1) // 2
        self.project = nn.Linear(bands * FRONT_CHANNELS, channels)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        conv, image = self.conv, features.unsqueeze(3).permute(0, 3, 1, 2)
        # Channels last is faster. The view gives the gradient the weight's strides, as DDP wants.
        weight = conv.weight.flatten().view_as(conv.weight)
        maps = nn.functional.conv2d(image, weight, conv.bias, conv.stride, conv.padding)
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


class _Recurrent(nn.Module):
    """A residual, bidirectional LSTM."""

    def __init__(self, channels: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.lstm = nn.LSTM(channels, -(-channels // 2), bidirectional=True)
        self.project = nn.Linear(2 * self.lstm.hidden_size, channels)
        self.dropout = nn.Dropout(dropout)

    def forward(self, packed: rnn.PackedSequence) -> rnn.PackedSequence:
        normed = packed._replace(data=self.norm(packed.data))
        update = self._one_by_one(normed) if packed.data.is_cpu else self.lstm(normed)[0]
        return packed._replace(data=packed.data + self.dropout(self.project(update.data)))

    def whole(self, hidden: torch.Tensor) -> torch.Tensor:
        """The same for (N, T, channels) with no padding."""
        update = self.lstm(self.norm(hidden).transpose(0, 1))[0].transpose(0, 1)
        return hidden + self.dropout(self.project(update))

    def _one_by_one(self, packed: rnn.PackedSequence) -> rnn.PackedSequence:
        """The same. On a CPU, the backward of torch's packed LSTM is quadratic in the length."""
        padded, lengths = rnn.pad_packed_sequence(packed._replace(unsorted_indices=None))
        # oneDNN has no LSTM in half precision on most processors.
        with torch.autocast("cpu", enabled=False):
            rows = zip(padded.float().unbind(1), lengths, strict=True)
            outputs = [self.lstm(row[:length])[0] for row, length in rows]
        return rnn.pack_sequence(outputs)
