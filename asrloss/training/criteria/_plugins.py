"""The user's own criteria, whose settings lie under `plugins`."""

import difflib
import inspect
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError
from torch import nn

from asrloss.losses.base._registry import (
    SET_BY_THE_TRAINER,
    Factory,
    accepted,
    arguments_of,
    look_up,
)
from asrloss.training.criteria._base import Context, CriterionConfig, with_keys
from asrloss.training.criteria._linear import ForeignCTCLoss


class PluginConfig(CriterionConfig):
    """Nothing is imported before `load`, so that a config can be read without running code."""

    name: str
    options: dict[str, Any]

    def load(self) -> tuple[Factory, dict[str, Any]]:
        """The class or function, and its checked arguments."""
        found, prefix = look_up(self.name), f"plugins.{self.name}"
        if not found.trainable:
            raise self._error("is registered with trainable=False")
        named, takes_any = arguments_of(found.factory)
        known = {*(named if found.keys is None else found.keys)}.difference(SET_BY_THE_TRAINER)
        for key in self.options:
            if key in SET_BY_THE_TRAINER:
                raise ValueError(f"{prefix}.{key}: the trainer sets {key} itself")
            if key not in known and not (takes_any and found.keys is None):
                raise unknown_key(prefix, key, known, "it has none")
        if found.keys is None:
            return found.factory, self.options
        try:
            return found.factory, with_keys(CriterionConfig, found)(**self.options).arguments
        except ValidationError as error:
            first = error.errors()[0]
            setting = f"{prefix}.{first['loc'][0]}={first['input']}"
            raise ValueError(f"{setting}: {first['msg']}") from None

    def build(self, context: Context) -> Any:
        factory, arguments = self.load()
        offered = {"num_tokens": context.lexicon.num_tokens, **context.shared}
        # Only a class tells beforehand whether it has our interface or torch's.
        if not inspect.isclass(factory) or hasattr(factory, "decode"):
            criterion = self._make(factory, accepted(factory, offered) | arguments)
            if hasattr(criterion, "decode"):
                self._check_interface(criterion, context)
                return criterion
        offered |= {"reduction": "none", "batch_first": False}
        # **kwargs may go on to torch's CTCLoss, which knows only these two.
        given = accepted(factory, offered, implied=("reduction", "zero_infinity"))
        return ForeignCTCLoss(self._make(factory, given | arguments), **context.shared)

    def _make(self, factory: Factory, arguments: dict[str, Any]) -> nn.Module:
        try:
            module = factory(**arguments)
        except TypeError as error:
            raise self._error(f"could not be made: {error}") from error
        if not isinstance(module, nn.Module):
            raise self._error(f"gives {type(module).__name__}, not a torch.nn.Module")
        return module

    def _check_interface(self, criterion: nn.Module, context: Context) -> None:
        if getattr(criterion, "num_outputs", None) is None:
            raise self._error("has no num_outputs, so the model's size is unknown")
        for key in ("reduction", "zero_infinity", "batch_first"):
            if getattr(criterion, key, context.shared[key]) != context.shared[key]:
                raise self._error(f"must take and keep {key}={context.shared[key]!r}")

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"the criterion '{self.name}' {problem}")


def unknown_key(section: str, key: str, known: Iterable[str], otherwise: str) -> ValueError:
    nearest = difflib.get_close_matches(key, list(known), n=1, cutoff=0)
    advice = f"did you mean '{nearest[0]}'?" if nearest else otherwise
    return ValueError(f"unknown key '{section}.{key}'; {advice}")
