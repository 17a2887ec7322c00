"""The model that a config names."""

import inspect

from torch import nn

from asrloss._importing import import_named
from asrloss.models._config import ModelConfig
from asrloss.models._tdnn import TDNN
from asrloss.models._torchaudio import Conformer, Wav2Letter


def build_model(num_features: int, num_outputs: int, config: ModelConfig) -> nn.Module:
    if config.type in ("tdnn", "tdnn-lstm"):
        return TDNN(num_features, num_outputs, config)
    if config.type == "wav2letter":
        return Wav2Letter(num_features, num_outputs)
    try:
        if config.type == "conformer":
            return Conformer(num_features, num_outputs, config)
        return _import_class(config.type)(num_features, num_outputs, **config.options)
    except (AssertionError, TypeError) as error:  # torch checks some arguments with assert.
        raise ValueError(
            f"model.type={config.type} could not be made with model.options={config.options}: "
            f"{error}"
        ) from error


def _import_class(path: str) -> type[nn.Module]:
    found = import_named(path, f"model.type={path}")
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ValueError(f"model.type={path} is not a subclass of torch.nn.Module")
    try:
        inspect.signature(found.forward).bind("self", "features", "lengths")
    except TypeError:
        raise ValueError(f"model.type={path}: its forward must take (features, lengths)") from None
    return found
