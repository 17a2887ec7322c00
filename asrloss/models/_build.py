"""The model that a config names."""

import importlib
import importlib.machinery
import inspect
import os
import re
import sys
from pathlib import Path

from torch import nn

from asrloss._files import only_file
from asrloss.models._config import ModelConfig
from asrloss.models._tdnn import TDNN
from asrloss.models._torchaudio import Conformer, Wav2Letter


def build_model(num_features: int, num_outputs: int, config: ModelConfig) -> nn.Module:
    if config.type == "tdnn":
        return TDNN(num_features, num_outputs, config)
    if config.type == "tdnn-lstm":
        return TDNN(num_features, num_outputs, config, config.lstm_layers)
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
    *modules, name = re.split("[:.]", path)
    # As `python -m asrloss` has it, but last, so that a file here hides no installed package.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    _check_one_module(modules[0], path)
    try:
        found = getattr(importlib.import_module(".".join(modules)), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"model.type={path}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ValueError(f"model.type={path} is not a subclass of torch.nn.Module")
    try:
        inspect.signature(found.forward).bind("self", "features", "lengths")
    except TypeError:
        raise ValueError(f"model.type={path}: its forward must take (features, lengths)") from None
    return found


def _check_one_module(name: str, path: str) -> None:
    """Which of two would be imported depends on how the command was started."""
    others = [folder for folder in sys.path if os.path.abspath(folder) != os.getcwd()]
    specs = (importlib.machinery.PathFinder.find_spec(name, at) for at in ([os.getcwd()], others))
    files = [Path(spec.origin) for spec in specs if spec and spec.origin]
    only_file(files, f"model.type={path}: {name}", "rename one, or start in another folder")
