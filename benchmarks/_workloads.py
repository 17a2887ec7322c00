"""The workloads that are held to a speed, and their bars."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import _problems
from benchmarks._draws import Shape
from benchmarks._options import WORD_PIECES, WSJ_GRAPH
from benchmarks._problems import Problem


@dataclass(frozen=True)
class Bar:
    """Our time may be at most `ratio` times that of `peer`, in at most `megabytes`."""

    peer: str
    ratio: float
    megabytes: float | None = None

    def __str__(self) -> str:
        if self.peer == "torch":
            speed = f"{1 / self.ratio:g}x torch"
        else:
            speed = f"{self.ratio:g} {self.peer}"
        return speed if self.megabytes is None else f"{speed}, {self.megabytes:g} MB"

    def met(self, seconds: Mapping[str, float], megabytes: float | None) -> bool | None:
        """None where the answer rests on memory that was not measured."""
        if seconds["asrloss"] > self.ratio * seconds[self.peer]:
            return False
        if self.megabytes is None:
            return True
        return None if megabytes is None else megabytes <= self.megabytes


@dataclass(frozen=True)
class Workload:
    name: str
    builder: Callable[[Shape, bool], Problem]
    shape: Shape
    first_bar: Bar
    target: Bar
    baseline: str = ""

    def build(self, kind: str) -> Problem:
        return self.builder(self.shape, kind == "peaky")


def workloads(wsj_graph: Path = WSJ_GRAPH, word_pieces: Path = WORD_PIECES) -> dict[str, Workload]:
    table = [
        Workload(
            "ctc-char",
            _problems.ctc,
            Shape(32, 500, 32, (100, 200)),
            Bar("torch", 1 / 12),
            Bar("torch", 1 / 60),
        ),
        Workload(
            "ctc-bpe",
            _problems.ctc,
            Shape(32, 400, 500, (40, 100)),
            Bar("torch", 1 / 8),
            Bar("torch", 1 / 25),
        ),
        Workload(
            "ctc-large",
            _problems.ctc,
            Shape(16, 250, 5000, (20, 60)),
            Bar("torch", 1 / 2),
            Bar("zeros_like", 1.5),
        ),
        Workload(
            "ctc-long",
            _problems.ctc,
            Shape(2, 10_000, 32, (2000, 3000)),
            Bar("torch", 1 / 12),
            Bar("torch", 1 / 200, 100),
        ),
        Workload(
            "asg",
            _problems.asg,
            Shape(16, 500, 30, (100, 200)),
            Bar("Y", 0.15),
            Bar("Y", 0.025),
            "flashlight/sequence 703b183: 1.2 Y on one thread; GTN 0ee32d8: 5 Y",
        ),
        Workload(
            "mmi-bigram",
            _problems.mmi_bigram,
            Shape(16, 300, 73, (25, 25)),
            Bar("Y", 0.5, 60),
            Bar("Y", 0.045, 60),
            "k2 1.24.4 at beam 8: 20 Y and 459 MB (peaky: 2.4 Y); unpruned: 132 Y and 3.3 GB",
        ),
        Workload(
            "den-wsj",
            _problems.denominator,
            Shape(16, 300, 85, graph=wsj_graph),
            Bar("Y", 1.2, 150),
            Bar("Y", 0.22, 150),
            "k2 1.24.4 at beam 8: 69 Y and 1.05 GB",
        ),
        Workload(
            "mmi-bpe",
            _problems.mmi_learned,
            Shape(16, 300, 501, (40, 70)),
            Bar("Y", 6, 300),
            Bar("Y", 1, 300),
            "k2 1.24.4 runs out of 16 GiB on the 500-token topology alone",
        ),
        Workload(
            "word-piece",
            _problems.word_pieces,
            Shape(16, 300, 1000, (150, 150), word_pieces),
            Bar("Y", 1),
            Bar("Y", 0.05),
        ),
        Workload(
            "conv",
            _problems.conv_transduce,
            Shape(8, 400, 80, (1, 4)),
            Bar("Y", 2),
            Bar("Y", 0.15),
        ),
    ]
    return {workload.name: workload for workload in table}


# On a GPU, a loader's workers would build the graphs of these.
PREPARED = "asg", "mmi-bigram"


def gpu_workloads(wsj_graph: Path) -> dict[str, Workload]:
    """The same, with `den-wsj` at the size for which others publish figures on a GPU."""
    table = workloads(wsj_graph)
    wsj = table["den-wsj"]
    return table | {"den-wsj": replace(wsj, shape=replace(wsj.shape, batch=128, frames=700))}
