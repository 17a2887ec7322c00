"""Makes a criterion own the scores of its graphs, where those are an `nn.Parameter`."""

from collections.abc import Iterator
from typing import Any

import torch

from asrloss._module import StoredModule
from asrloss.fsa import Fsa


class OwnsGraphScores(StoredModule):
    """The scores of the `Fsa` in an attribute NAME are the parameter `NAME_scores`."""

    _version = 2  # of the state dict, which lacked these parameters in version 1
    _graph_names: tuple[str, ...] = ()
    # By name: the graph's parameter, and its values when it became this module's.
    _adopted: dict[str, tuple[torch.Tensor, torch.Tensor | None]]

    def __init__(self) -> None:
        super().__init__()
        self._adopted, self._graph_names = {}, ()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, Fsa) or name in self._graph_names:
            self._adopt()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_adopted": {}, **state})
        self._adopt()

    def named_modules(self, *arguments: Any, **options: Any) -> Any:
        """torch lists parameters by way of this, and a graph may have new scores at any time."""
        self._adopt()
        return super().named_modules(*arguments, **options)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._adopt()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        self._adopt()
        if local_metadata.get("version", 1) < 2:
            for name in self._adopted:
                state_dict.setdefault(f"{prefix}{name}_scores", self._parameters[f"{name}_scores"])
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def _adopt(self) -> None:
        scores = {k: v.scores for k, v in list(vars(self).items()) if isinstance(v, Fsa)}
        self._graph_names = tuple(scores)
        for name, (parameter, _) in list(self._adopted.items()):
            if parameter is not scores.get(name):
                del self._adopted[name], self._parameters[f"{name}_scores"]
        for name, each in scores.items():
            if name not in self._adopted and isinstance(each, torch.nn.Parameter):
                self._adopted[name] = each, each.detach().clone()
                self.register_parameter(f"{name}_scores", each)

    def _scores_of(self, graph: Fsa) -> Any:
        """torch may have put another tensor in the place of a graph's parameter."""
        for name, (parameter, _) in self._adopted.items():
            if parameter is graph.scores:
                return getattr(self, f"{name}_scores")
        return graph.scores

    def _first_scores(self, name: str) -> torch.Tensor | None:
        self._adopt()
        return self._adopted.get(name, (None, None))[1]

    def _replace_graph_scores(self, tensors: Iterator[Any]) -> None:
        """In a shallow copy, which must leave the graphs that it shares as they are."""
        known, self._adopted = self._adopted, {}
        for name in self._graph_names:
            graph, scores = getattr(self, name), next(tensors)
            parameter, first = known.get(name, (None, None))
            self._adopted[name] = scores, first if parameter is graph.scores else None
            self._parameters[f"{name}_scores"] = scores
            # Not copy.copy, which would keep from the graph what this call adds to its cache.
            vars(self)[name] = twin = object.__new__(type(graph))
            vars(twin).update(vars(graph), _scores=scores, _derived=graph._cache)
            twin._derived_version = graph._derived_version
