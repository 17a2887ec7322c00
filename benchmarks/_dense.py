"""`dense`: scoring through a lattice, as k2's users do, against `graph_score`."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import asrloss
import asrloss.fsa as k2
from benchmarks._accuracy import LOSS_TOLERANCE
from benchmarks._draws import Shape
from benchmarks._measure import median_seconds
from benchmarks._options import THREADS, Options, WrongResult
from benchmarks._table import Table, verdict

RATIO = 1.5
SHAPES = {"ctc_graph": Shape(32, 400, 500, (40, 100)), "ctc_topo": Shape(16, 300, 73)}
_TABLE = Table(
    {"Graphs": 11, "`intersect_dense`, ms": 0, "`graph_score`, ms": 0, "Ratio": 0, "Target": 11}
)


def _row(name: str, shape: Shape, repeats: int) -> str:
    generator = torch.Generator().manual_seed(0)

    def draw(low: int, high: int, count: int) -> Tensor:
        return torch.randint(low, high + 1, (count,), generator=generator)

    scores = torch.randn(shape.batch, shape.frames, shape.columns, generator=generator)
    scores = scores.log_softmax(2).requires_grad_()
    lengths = draw(shape.frames * 6 // 10, shape.frames, shape.batch)
    segments = torch.stack([torch.arange(shape.batch), 0 * lengths, lengths], 1).int()
    if name == "ctc_graph":
        sizes = draw(*shape.units, shape.batch).tolist()
        graphs = k2.ctc_graph([draw(1, shape.columns - 1, size).tolist() for size in sizes])
    else:
        graphs = k2.create_fsa_vec([k2.ctc_topo(shape.columns - 1)])
        graphs.scores = torch.randn(graphs.num_arcs, generator=generator)

    def through_lattice() -> Tensor:
        lattice = k2.intersect_dense(graphs, k2.DenseFsaVec(scores, segments), 10.0)
        return lattice.get_tot_scores(use_double_scores=True, log_semiring=True)

    def directly() -> Tensor:
        return asrloss.graph_score(graphs, scores, lengths, batch_first=True)

    if not torch.allclose(through_lattice().float(), directly(), rtol=LOSS_TOLERANCE):
        raise WrongResult(f"intersect_dense and graph_score disagree on {name}")

    def differentiate(totals: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(totals().sum(), scores)

    calls = {call: partial(differentiate, call) for call in (through_lattice, directly)}
    ours, direct = median_seconds(calls, [], repeats, time.process_time).values()
    return _TABLE.row(
        f"`{name}`",
        f"{1e3 * ours:.1f}",
        f"{1e3 * direct:.1f}",
        f"{ours / direct:.2f}",
        f"{verdict(ours <= RATIO * direct)}: {RATIO}",
    )


def report(options: Options) -> Iterator[str]:
    yield _TABLE.header()
    # A second thread spins between calls, and its CPU time would fall on the wrong one.
    torch.set_num_threads(1)
    try:
        for name, shape in SHAPES.items():
            yield _row(name, shape, options.repeats)
    finally:
        torch.set_num_threads(THREADS)
