"""Ctrl-C stops a long native call."""

import pytest
import torch
from interrupts import interrupted

import asrloss
from asrloss import fsa


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_loss_stops_whichever_thread_has_the_long_utterance(threads, dtype):
    scores = torch.zeros(1, 3, 3, dtype=dtype).expand(400_000, 3, 3)
    targets = [[1], [1, 2] * 20_000, [2]]
    criterion = asrloss.CTCLoss()
    expected = criterion(scores[:5], [[1], [2], [1]])
    with interrupted(threads):
        criterion(scores, targets, [5, len(scores), 5])
    assert criterion(scores[:5], [[1], [2], [1]]) == expected


def test_a_shared_graph_stops():
    graph, scores = fsa.ctc_topo(500), torch.zeros(1, 1, 501).expand(4000, 48, 501)
    asrloss.graph_score(graph, scores[:1])
    with interrupted(2):
        asrloss.graph_score(graph, scores)


def test_a_convolution_stops():
    layer = asrloss.ConvTransduce1d([[1, 2] * 10] * 300, 201, 1, 0)
    inputs = torch.zeros(4, 2000, 3)
    layer(inputs[:1, :1])
    with interrupted(2):
        layer(inputs)


def test_graph_operations_stop():
    def ring(size):
        return fsa.Fsa.from_openfst("".join(f"{i} {(i + 1) % size} 1\n" for i in range(size)) + "0")

    a, b = ring(5000), ring(5001)
    with interrupted():
        fsa.intersect(a, b, max_arcs=10**8)
    endless = fsa.Fsa.from_openfst("0 1 1\n0 2 1\n1 1 1 0.5\n2 2 1\n1\n2")
    with interrupted():
        fsa.determinize(endless, max_steps=5 * 10**7)
    frames = torch.zeros(1, 1, 301).expand(1, 20_000, 301)
    topology, dense = fsa.ctc_topo(300), fsa.DenseFsaVec(frames, torch.tensor([[0, 0, 20_000]]))
    with interrupted():
        fsa.intersect_dense_pruned(topology, dense, 9, 9, 1, 999)
