from collections.abc import Sequence
from typing import ClassVar

from asrloss.engine._native import GraphBatch, Semiring

# address, element type, shape, strides, batch first
_Array = tuple[int, int, Sequence[int], Sequence[int], bool]
_Gradients = Sequence[tuple[int, int, int]]  # term, its parameters, their gradient
_Queue = tuple[int, int]  # device, stream

class Method:
    __members__: ClassVar[dict[str, Method]]

class Request:
    def __init__(
        self,
        scores: _Array,
        segments: Sequence[tuple[int, int, int]],
        terms: Sequence[tuple[GraphBatch, float, int, int, bool]],
        loss: tuple[str, Sequence[int], Sequence[int], bool, bool, bool],
        other_signs: float,
        levels: _Array | None,
        semiring: Semiring,
        method: Method,
        wants_gradient: bool,
        wants_tokens: bool,
        budget: int,
        /,
    ) -> None: ...

class Job:
    def __init__(self, request: Request, instruction_set: str, threads: int, /) -> None: ...
    def sizes(self) -> tuple[int, int]: ...
    def forward(self, results: int, extra: int, codes: int, value: int, /) -> None: ...
    def backward(
        self, results: int, upstream: int, scores: _Array | None, parameters: _Gradients, /
    ) -> None: ...
    def tokens(self, results: object, /) -> list[list[int]]: ...

class CudaLibrary:
    def __init__(self, address: int, /) -> None: ...
    def probe(self, device: int, /) -> int: ...

class PackedGraphs:
    def __init__(self, graphs: GraphBatch, needs_arcs: bool, /) -> None: ...
    def bytes(self) -> int: ...
    def write(self, staging: int, device: int, /) -> None: ...

class DeviceJob:
    def __init__(
        self,
        request: Request,
        graphs: Sequence[PackedGraphs],
        library: CudaLibrary,
        shared_bytes: int,
        row_bytes: int,
        scaled_arcs: int,
        /,
    ) -> None: ...
    def bytes(self) -> int: ...
    def result_bytes(self) -> int: ...
    def scratch_bytes(self) -> int: ...
    def write(self, staging: int, device: int, /) -> None: ...
    def forward(
        self, results: int, extra: int, codes: int, value: int, scratch: int, queue: _Queue, /
    ) -> None: ...
    def backward(
        self,
        results: int,
        upstream: int,
        scores: _Array | None,
        parameters: _Gradients,
        queue: _Queue,
        /,
    ) -> None: ...
    def tokens(self, results: int, /) -> list[list[int]]: ...

def has_openmp() -> bool: ...
def instruction_sets() -> list[str]: ...
