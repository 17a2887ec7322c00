from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from asrloss.engine._native import GraphBatch, Semiring

_Array = tuple[Tensor, bool]  # and whether it is batch first
_Gradients = Sequence[tuple[int, int, int]]  # term, its parameters, their gradient

class Method:
    __members__: ClassVar[dict[str, Method]]

_Request = tuple[Any, ...]  # as to_request in cpp/python/addresses.h

class Job:
    def __init__(self, request: _Request, instruction_set: str, threads: int, /) -> None: ...
    def result_bytes(self) -> int: ...
    def scratch_bytes(self) -> int: ...
    def forward(self, results: int, extra: int, codes: int, value: int, /) -> None: ...
    def backward(
        self, results: int, upstream: int, scores: _Array | None, parameters: _Gradients, /
    ) -> None: ...
    def tokens(self, results: object, /) -> list[list[int]]: ...

class Module:
    def __init__(self, driver: Sequence[int], context: int, kernels: Sequence[int], /) -> None: ...

class PackedGraphs:
    def __init__(self, graphs: GraphBatch, semiring: Semiring, has_counts: bool, /) -> None: ...
    def bytes(self) -> int: ...
    def write(self, staging: int, device: int, /) -> None: ...

class DeviceJob:
    def __init__(
        self,
        request: _Request,
        residents: Sequence[PackedGraphs | None],
        shared_bytes: int,
        row_bytes: int,
        scaled_arcs: int,
        /,
    ) -> None: ...
    def bytes(self) -> int: ...
    def table_bytes(self) -> int: ...
    def result_bytes(self) -> int: ...
    def scratch_bytes(self) -> int: ...
    def write(self, staging: int, device: int, /) -> None: ...
    def forward(
        self,
        results: int,
        extra: int,
        codes: int,
        value: int,
        scratch: int,
        module: Module,
        stream: int,
        /,
    ) -> None: ...
    def backward(
        self,
        results: int,
        upstream: int,
        scores: _Array | None,
        parameters: _Gradients,
        module: Module,
        stream: int,
        /,
    ) -> None: ...
    def tokens(self, results: int, /) -> list[list[int]]: ...
    def routes(self, results: int, /) -> list[str]: ...

class Windows:
    def __init__(
        self,
        graphs: Sequence[GraphBatch],
        parameters: int,
        count: int,
        size: int,
        stride: int,
        lowest: float,
        semiring: Semiring,
        /,
    ) -> None: ...
    def forward(
        self, scores: _Array, totals: int, doubts: int, name: str, threads: int, /
    ) -> None: ...
    def backward(
        self,
        scores: _Array,
        upstream: int,
        doubts: int,
        of_windows: int,
        of_parameters: int,
        name: str,
        threads: int,
        /,
    ) -> None: ...

def softmax_rows(
    logits: _Array, weights: int, softmaxes: int, out: _Array | None, name: str, threads: int, /
) -> None: ...
def use_openmp(function: int, /) -> None: ...
def kernel_sources() -> list[tuple[str, str]]: ...
def kernel_names() -> list[str]: ...
def has_openmp() -> bool: ...
def instruction_sets() -> list[str]: ...
