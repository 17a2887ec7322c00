"""The base of every public `nn.Module`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from asrloss._arguments import check_format

_STATE_VERSION = 1
_T = TypeVar("_T")


def derived(method: Callable[..., _T]) -> Callable[..., _T]:
    """Keeps a method's results in its module's cache, by their arguments."""

    @functools.wraps(method)
    def cached(self: StoredModule, *arguments: Any) -> _T:
        cache, key = self._derived, (method, *arguments)
        if key not in cache:
            # Whatever mode the module is made in, a later call must be able to train with this.
            with torch.inference_mode(False), torch.device("cpu"):
                cache[key] = method(self, *arguments)
        return cache[key]

    return cached


class StoredModule(torch.nn.Module):
    """A module whose pickles carry a format version and leave out `_derived`, its cache."""

    # Attributes that have been plain tensors. Pruning and FSDP put such in place of a parameter.
    _tensor_names: tuple[str, ...] = ()

    def __init__(self) -> None:
        super().__init__()
        self._derived: dict[Any, Any] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        is_plain = isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)
        if is_plain and name not in (*self._buffers, *self._tensor_names):
            self._tensor_names += (name,)

    def _set_options(self, **options: Any) -> None:
        """Defaults stay on the class, and so out of pickles and reprs."""
        for name, value in options.items():
            default = getattr(type(self), name)
            if value is not default and (default is None or value != default):
                setattr(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_derived": {}, "_format": _STATE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(type(self).__name__, state, _STATE_VERSION, key="_format")
        super().__setstate__(state)
