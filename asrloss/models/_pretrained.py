"""`model.type=hf:NAME`: a pretrained speech encoder, and a linear layer for the criterion."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from asrloss.data._extractors import FRAME_SHIFT, Extractor
from asrloss.models._config import ModelConfig
from asrloss.models._hugging_face import (
    Description,
    OwnExtractor,
    Published,
    read_model,
    restore_model,
)
from asrloss.models._output import output_of
from asrloss.models._tdnn import frame_mask

# In these, a mask keeps padding away from the frames, but for the options in `_UNMASKED`.
_MASKED = ("wav2vec2", "hubert", "wavlm", "wav2vec2-bert")
_UNMASKED = ("add_adapter", "conv_pos_batch_norm")
_AFTER_LAYERS = ("intermediate_ffn", "adapter")
# The most seconds that the encoder hears at once, and those at a window's edges that are context.
WINDOW, CONTEXT = 30.0, 3.0


def read_pretrained(config: ModelConfig, checkpoint: Mapping[str, Any] | None = None) -> Published:
    """The encoder in `checkpoint` if there is one, or else the model that `config` names."""
    name = str(config.pretrained)
    if not (checkpoint and checkpoint["pretrained"]):
        return read_model(name, config.options)
    state = checkpoint["model"].items()
    weights = {k.removeprefix("encoder."): v for k, v in state if k.startswith("encoder.")}
    return restore_model(name, config.options, Description(**checkpoint["pretrained"]), weights)


class Pretrained(nn.Module):
    """An utterance's scores do not depend on what it is batched with.

    Attributes:
        encoder: transformers' model.
        extractor: makes the inputs.
        subsampling: the length of an output frame, in units of `FRAME_SHIFT`.
    """

    def __init__(self, published: Published, num_outputs: int, config: ModelConfig) -> None:
        super().__init__()
        self.description, self.encoder, _ = published
        self.extractor = OwnExtractor(self.description)
        settings = self.encoder.config
        has_adapter = getattr(settings, "add_adapter", False)
        stride = math.prod(getattr(settings, "conv_stride", ()))
        stride *= settings.adapter_stride**settings.num_adapter_layers if has_adapter else 1
        self.subsampling = round(stride * self.extractor.frame_shift / FRAME_SHIFT, 9)
        self._stride = stride
        self._window, self._context = (
            round(seconds / FRAME_SHIFT / self.subsampling) for seconds in (WINDOW, CONTEXT)
        )
        self.dropout = nn.Dropout(config.dropout)
        width = settings.output_hidden_size if has_adapter else settings.hidden_size
        self.output = nn.Linear(width, num_outputs)
        self._is_masked = settings.model_type in _MASKED and not any(
            getattr(settings, key, False) for key in _UNMASKED
        )
        if has_adapter:  # Dropping one of its layers would change the frame rate.
            self.encoder.adapter.layerdrop = -1.0
        self.is_frozen = config.freeze == "all"
        _freeze(self.encoder, config.freeze)
        self.train()

    def train(self, mode: bool = True) -> "Pretrained":
        super().train(mode)
        self.encoder.train(mode and not self.is_frozen)
        for norm in self.encoder.modules():
            if isinstance(norm, nn.BatchNorm1d) and not norm.weight.requires_grad:
                norm.eval()  # Its statistics are frozen with it.
        return self

    def forward(
        self,
        features: torch.Tensor,
        lengths: torch.Tensor,
        is_encoded: bool = False,
        project: bool = False,
    ) -> tuple[Any, torch.Tensor]:
        """The scores and their lengths. With `is_encoded`, `features` are the encoder's outputs."""
        if not is_encoded:
            features, lengths = self._encode(features, lengths)
        return output_of(self.output, self.dropout(features), project), lengths

    def _encode(
        self, features: torch.Tensor, lengths: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        is_long = features.shape[1] > self._window * self._stride
        if len(features) == 1 or is_long or not self._is_masked:
            rows = zip(features, lengths.tolist(), strict=True)
            alone = [self.encode_in_windows(row[:length]) for row, length in rows]
            return nn.utils.rnn.pad_sequence(alone, True), torch.tensor(list(map(len, alone)))
        with _own_statistics(self.encoder, lengths):
            hidden = self.encode(features, frame_mask(features, lengths)[..., 0])
        return hidden, self.encoder._get_feat_extract_output_lengths(lengths)

    def encode_in_windows(self, inputs: torch.Tensor) -> torch.Tensor:
        """One utterance's (T', H) outputs, at a cost in proportion to its length.

        Each window starts at a whole frame, so the frames and their times are those of one call.
        """
        stride, window, context = self._stride, self._window, self._context
        parts: list[torch.Tensor] = []
        start = 0
        while True:
            end = (start + window) * stride
            hidden = self.encode(inputs[None, start * stride : end])[0]
            first = context if start else 0
            if end >= len(inputs):
                return torch.cat([*parts, hidden[first:]])
            parts.append(hidden[first : window - context])
            start += window - 2 * context

    def encode(self, features: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """The encoder's (N, T', H) outputs. With no `mask`, no frame is padding."""
        settings, masks = self.encoder.config, None
        if self.encoder.training and settings.mask_time_prob > 0:
            frames = self._frames_before_adapter(features.shape[1])
            if frames < settings.mask_time_length:  # transformers would refuse to mask so few.
                masks = features.new_zeros(len(features), frames, dtype=torch.bool)
        inputs = features[..., 0] if features.shape[2] == 1 else features
        return self.encoder(inputs, attention_mask=mask, mask_time_indices=masks)[0]

    def _frames_before_adapter(self, length: int) -> int:
        settings = self.encoder.config
        for layer, kernel in enumerate(getattr(settings, "conv_kernel", ())):
            length = (length - kernel) // settings.conv_stride[layer] + 1
        return length


def _freeze(encoder: Any, freeze: int | str | None) -> None:
    """0 freezes the convolutions on the samples, and N all up to the end of the N-th layer."""
    layers = encoder.encoder.layers
    if isinstance(freeze, int) and freeze > len(layers):
        raise ValueError(f"model.freeze={freeze}, but the encoder has {len(layers)} layers")
    if freeze is not None and hasattr(encoder, "feature_extractor"):
        encoder.feature_extractor._freeze_parameters()
    if freeze:
        encoder.requires_grad_(False)
    if freeze and isinstance(freeze, int):
        later: Any = [*layers[freeze:], *(getattr(encoder, n, None) for n in _AFTER_LAYERS)]
        settings = encoder.config
        if getattr(settings, "do_stable_layer_norm", settings.model_type == "wav2vec2-conformer"):
            later.append(encoder.encoder.layer_norm)  # In the others it comes before the layers.
        nn.ModuleList(later).requires_grad_()


@contextmanager
def _own_statistics(encoder: nn.Module, lengths: torch.Tensor) -> Iterator[None]:
    """Has the group norm that follows the first convolution, if any, leave padding out."""
    layers = getattr(getattr(encoder, "feature_extractor", None), "conv_layers", [None])
    first: Any = layers[0]
    if not isinstance(norm := getattr(first, "layer_norm", None), nn.GroupNorm):
        yield
        return
    frames = (lengths - first.conv.kernel_size[0]) // first.conv.stride[0] + 1

    def each_alone(hidden: torch.Tensor) -> torch.Tensor:
        rows = zip(hidden.split(1), frames.tolist(), strict=True)
        parts = ((nn.GroupNorm.forward(norm, row[..., :n]), row.shape[2] - n) for row, n in rows)
        return torch.cat([nn.functional.pad(part, (0, rest)) for part, rest in parts])

    norm.forward = each_alone  # type: ignore[assignment]
    try:
        yield
    finally:
        del norm.forward


class FrozenEncoder(Extractor):
    """The outputs of an encoder that does not learn, to be stored as features."""

    name = "encoder-outputs"

    def __init__(self, model: Pretrained) -> None:
        self._model, self.sampling_rate = model, model.extractor.sampling_rate
        self.frame_shift = model.subsampling * FRAME_SHIFT
        digest = hashlib.sha256()
        for key, value in sorted(model.encoder.state_dict().items()):
            digest.update(key.encode())
            digest.update(value.cpu().contiguous().numpy())
        self.settings = model.description._asdict()
        self.settings |= {"weights": digest.hexdigest(), "window": [WINDOW, CONTEXT]}

    @torch.no_grad()
    def extract(self, samples: np.ndarray) -> np.ndarray:
        model = self._model
        inputs = torch.from_numpy(model.extractor.extract(samples)).to(model.output.weight.device)
        return model.encode_in_windows(inputs).cpu().numpy()
