"""Makes a criterion own the scores of its graphs, where those are an `nn.Parameter`."""

from __future__ import annotations

import copy
from typing import Any, ClassVar

import torch

from asrloss._module import StoredModule
from asrloss.fsa import Fsa


class OwnsGraphScores(StoredModule):
    """The scores of the `Fsa` in an attribute NAME of `_GRAPHS` are the parameter `NAME_scores`."""

    _GRAPHS: ClassVar[tuple[str, ...]]
    _version = 2  # of the state dict, which lacked these parameters in version 1

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self._GRAPHS:
            self._adopt(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt_all()

    # A caller may give a graph other scores at any time. Parameters are listed by way of these.
    def named_modules(self, *arguments: Any, **options: Any) -> Any:
        self._adopt_all()
        return super().named_modules(*arguments, **options)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._adopt_all()
        super()._save_to_state_dict(*arguments)

    def _adopt_all(self) -> None:
        for name in self._GRAPHS:
            self._adopt(name)

    def _adopt(self, name: str) -> None:
        graph, adopted = getattr(self, name, None), vars(self).setdefault("_adopted", {})
        scores = graph.scores if isinstance(graph, Fsa) else None
        if name in adopted and adopted[name][0] is not scores:
            del adopted[name], self._parameters[f"{name}_scores"]
        if name not in adopted and isinstance(scores, torch.nn.Parameter):
            adopted[name] = scores, scores.detach().clone()
            self.register_parameter(f"{name}_scores", scores)

    def _current(self, name: str) -> Any:
        """The attribute. torch may have put another tensor in the place of its parameter."""
        self._adopt(name)
        graph, scores = getattr(self, name), getattr(self, f"{name}_scores", None)
        if scores is not None and scores is not graph.scores:
            graph = copy.copy(graph)
            graph.scores = scores
        return graph

    def _first_scores(self, name: str) -> torch.Tensor | None:
        """What a parameter's values were when it became this module's."""
        adopted = vars(self)["_adopted"]
        return adopted[name][1] if name in adopted else None

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        self._adopt_all()
        if local_metadata.get("version", 1) < 2:
            for name, parameter in self._parameters.items():
                if name.removesuffix("_scores") in self._GRAPHS:
                    state_dict.setdefault(prefix + name, parameter)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)
