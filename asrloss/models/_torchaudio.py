"""torchaudio's Conformer and Wav2Letter."""

from typing import Any

import torch
from torch import nn

from asrloss.models._config import ModelConfig
from asrloss.models._output import output_of
from asrloss.models._tdnn import Front, frame_mask


def _torchaudio_models(name: str) -> Any:
    try:
        import torchaudio.models
    except ImportError as error:
        raise ValueError(f"model.type={name} needs torchaudio ({error}); install it") from None
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"model.type={name} needs torchaudio, which does not load with torch "
            f"{torch.__version__} ({str(error).splitlines()[0]}).\n"
            "PyPI's torchaudio is a CUDA build: install torch and torchaudio from one index."
        ) from None
    return torchaudio.models


class Conformer(nn.Module):
    """The TDNN's subsampling, then the Conformer. `config.options` are its further arguments."""

    def __init__(self, num_features: int, num_outputs: int, config: ModelConfig) -> None:
        super().__init__()
        self.subsampling = config.subsampling
        self.front = Front(num_features, config.channels, config.subsampling)
        defaults = {
            "num_heads": 4,
            "ffn_dim": 4 * config.channels,
            "depthwise_conv_kernel_size": 31,
        }
        self.conformer = _torchaudio_models("conformer").Conformer(
            input_dim=config.channels,
            num_layers=config.layers,
            dropout=config.dropout,
            **{**defaults, **config.options},
        )
        self.output = nn.Linear(config.channels, num_outputs)

    def forward(self, features: torch.Tensor, lengths: torch.Tensor, project: bool = False) -> Any:
        mask = frame_mask(features, lengths)
        hidden = self.front(features * mask).transpose(0, 1)
        padding = ~mask[:, :: self.subsampling, 0]
        # Its own forward would read the longest length back from the GPU.
        for layer in self.conformer.conformer_layers:
            hidden = layer(hidden, padding)
        return output_of(self.output, hidden.transpose(0, 1), project)


class Wav2Letter(nn.Module):
    """On filter banks. Its size and its stride are fixed."""

    def __init__(self, num_features: int, num_outputs: int) -> None:
        super().__init__()
        model = _torchaudio_models("wav2letter").Wav2Letter(num_outputs, "mfcc", num_features)
        # Without its last ReLU: a token whose score fell below zero would get no gradient again.
        self.layers = model.acoustic_model[:-1]

    def forward(self, features: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        masked = features * frame_mask(features, lengths)
        return self.layers(masked.transpose(1, 2)).transpose(1, 2)
