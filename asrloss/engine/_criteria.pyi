from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from asrloss.engine._native import Grammar, GraphBatch

WORD_START: int
ANY_WORD: int

class Lattices:
    def __init__(self, arcs: np.ndarray, weights: np.ndarray, splits: np.ndarray, /) -> None: ...

class PieceBlank:
    __members__: ClassVar[dict[str, PieceBlank]]

class Pieces:
    def __init__(self, pieces: Sequence[Sequence[int]], blank: PieceBlank, /) -> None: ...
    def numerators(
        self,
        units: Lattices,
        repeats: bool,
        transitions: Grammar | None,
        as_units: bool,
        threads: int,
        /,
    ) -> tuple[GraphBatch, list[int]]: ...
    def any_sequence(
        self, repeats: bool, transitions: Grammar | None, as_units: bool, /
    ) -> GraphBatch: ...

class Durations:
    def __init__(self, tokens: Sequence[int], max_duration: int, /) -> None: ...
    def numerators(self, labels: Lattices, frame_labels: bool, threads: int, /) -> GraphBatch: ...
    def any_sequence(self, repeats: bool, continues: int, /) -> GraphBatch: ...

def distinct_tokens(transcripts: Lattices, threads: int, /) -> list[list[int]]: ...
def stc_graphs(
    transcripts: Lattices, blank: int, star: int, two_steps: bool, threads: int, /
) -> GraphBatch: ...
def otc_graphs(
    transcripts: Lattices,
    blank: int,
    star: int,
    self_loop_weight: float,
    bypass_weight: float,
    marks_words: bool,
    two_steps: bool,
    threads: int,
    /,
) -> GraphBatch: ...
def frame_grammar(arcs: np.ndarray, num_states: int, /) -> Grammar: ...
def within_frame_grammar(shared: GraphBatch, columns: Grammar, /) -> GraphBatch: ...
def window_graph(
    units: Sequence[int], blank: int, blank_optional: bool, spike: bool, learns: bool, /
) -> tuple[GraphBatch, int]: ...
def edit_distances(
    references: Lattices,
    hypotheses: Sequence[Sequence[Sequence[int]]],
    ignored: int,
    threads: int,
    /,
) -> list[list[int]]: ...
def align_edits(
    reference: Sequence[Sequence[tuple[Sequence[int], float]]],
    hypothesis: Sequence[int],
    ignored: int,
    /,
) -> list[tuple[int | None, int | None]]: ...
