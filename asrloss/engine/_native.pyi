from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from asrloss.engine._algorithms import *  # noqa: F403
from asrloss.engine._criteria import *  # noqa: F403
from asrloss.engine._decoding import *  # noqa: F403
from asrloss.engine._fields import *  # noqa: F403
from asrloss.engine._lattices import *  # noqa: F403
from asrloss.engine._scoring import *  # noqa: F403
from asrloss.engine._transducers import *  # noqa: F403

_Word = Sequence[tuple[Sequence[int], float]]

class TooLarge(ValueError, RuntimeError): ...

class Semiring:
    log: ClassVar[Semiring]
    tropical: ClassVar[Semiring]
    __members__: ClassVar[dict[str, Semiring]]
    def __int__(self) -> int: ...

class GraphBatch:
    @staticmethod
    def from_fsas(
        arcs: np.ndarray,
        splits: np.ndarray,
        num_states: Sequence[int],
        label_offset: int,
        shared: bool,
        threads: int,
        /,
    ) -> GraphBatch: ...
    @staticmethod
    def from_bytes(data: bytes, /) -> GraphBatch: ...
    def to_bytes(self) -> bytes: ...
    def is_shared(self) -> bool: ...
    def with_delay_penalty(
        self, penalty: float, frames: Sequence[int], clock: int, threads: int, /
    ) -> tuple[GraphBatch, list[int]]: ...
    def with_class_parameters(self, threads: int, /) -> GraphBatch: ...
    def with_few_classes(
        self, sequences: Sequence[int], count: int, /
    ) -> tuple[GraphBatch, np.ndarray]: ...
    def with_leak(
        self, parameters: np.ndarray, coefficient: float, open_ends: bool, /
    ) -> GraphBatch: ...

class Grammar:
    def __init__(
        self, arcs: np.ndarray, num_states: int, zero_is_epsilon: bool, label_offset: int, /
    ) -> None: ...
    def to_bytes(self) -> bytes: ...
    def backing_off(self, scores: np.ndarray, /) -> Grammar: ...

class TopologyKind:
    __members__: ClassVar[dict[str, TopologyKind]]

class Topology:
    def __init__(
        self,
        kind: TopologyKind,
        tokens: Sequence[int],
        blank: int,
        num_replabels: int,
        garbage: int,
        num_columns: int,
        biphones: bool,
        /,
    ) -> None: ...
    def compile_tokens(
        self, ids: bytes, lengths: list[int], grammar: Grammar | None, threads: int, /
    ) -> GraphBatch: ...
    def compile_lattices(
        self,
        arcs: np.ndarray,
        weights: np.ndarray,
        splits: np.ndarray,
        grammar: Grammar | None,
        threads: int,
        /,
    ) -> GraphBatch: ...
    def denominator(self, grammar: Grammar | None, /) -> GraphBatch: ...
    def transitions(self, /) -> GraphBatch: ...

GRAPH_FORMAT: int

def read_counts(values: object, most: int, /) -> list[int] | None: ...
def read_labels(targets: object, lengths: list[int] | None, /) -> bytes | None: ...
def check_tokens(
    topology: Topology | None, ids: np.ndarray, splits: np.ndarray, has_final_arcs: bool, /
) -> None: ...
def spell(
    transcripts: Sequence[Sequence[_Word]], silence: int, probability: float, threads: int, /
) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...
