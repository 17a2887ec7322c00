from collections.abc import Sequence
from typing import ClassVar

from asrloss.engine._native import GraphBatch

_Array = tuple[int, int, Sequence[int], Sequence[int]]  # address, element type, shape, strides
_Queue = tuple[int, int]  # device, stream

class Method:
    __members__: ClassVar[dict[str, Method]]

class Request:
    def __init__(
        self,
        scores: _Array,
        segments: Sequence[tuple[int, int, int]],
        terms: Sequence[tuple[GraphBatch, int, int, bool]],
        method: Method,
        tropical: bool,
        wants_gradient: bool,
        wants_tokens: bool,
        budget: int,
        levels: _Array | None,
        /,
    ) -> None: ...

class Job:
    def __init__(self, request: Request, instruction_set: str, threads: int, /) -> None: ...
    def result_bytes(self) -> int: ...
    def scratch_bytes(self) -> int: ...
    def run(self, results: int, totals: int, offsets: int, codes: int, /) -> bool: ...
    def tokens(self) -> list[list[int]]: ...
    def write_score_gradient(self, results: int, upstream: int, gradient: _Array, /) -> None: ...
    def add_parameter_gradient(
        self, results: int, upstream: int, term: int, parameters: int, gradient: int, /
    ) -> None: ...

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
    def run(
        self, results: int, scratch: int, totals: int, offsets: int, codes: int, queue: _Queue, /
    ) -> None: ...
    def tokens(self, results: int, /) -> list[list[int]]: ...
    def write_score_gradient(
        self, results: int, upstream: int, gradient: _Array, queue: _Queue, /
    ) -> None: ...
    def add_parameter_gradient(
        self, results: int, upstream: int, term: int, gradient: int, queue: _Queue, /
    ) -> None: ...

class PlainCtc:
    def result_bytes(self) -> int: ...
    def run(self, loss: int, results: int, /) -> bool: ...
    def write_gradient(
        self, results: int, upstream: Sequence[float], gradient: _Array, /
    ) -> None: ...

def plain_ctc(
    scores: _Array,
    targets: object,
    input_lengths: object,
    target_lengths: object,
    blank: object,
    num_tokens: object,
    reduction: object,
    sums: bool,
    wants_gradient: bool,
    method: Method,
    instruction_set: str,
    threads: int,
    /,
) -> PlainCtc | None: ...
def has_openmp() -> bool: ...
def instruction_sets() -> list[str]: ...
