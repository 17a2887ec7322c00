"""Which engine serves a device, and that a step on one never waits for it."""

import ctypes
import pickle
import warnings
from contextlib import contextmanager
from dataclasses import asdict
from unittest import mock

import emulator
import pytest
import torch
from criteria import CASES
from harness import CPU, Subject, cases

import asrloss
from asrloss.engine import _devices, _frames, _gpu, _score

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
META, CUDA = torch.device("meta"), torch.device("cuda", 0)


@pytest.fixture
def unopened():
    with mock.patch.dict(_devices.gpus, {torch.device("cpu"): None}, clear=True):
        yield


def reason(device):
    """The one warning that two looks at `device` give."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [_devices.find_gpu(device) for _ in range(2)] == [None, None]
    (warning,) = caught
    return str(warning.message)


def test_another_kind_of_device(unopened):
    assert "from mps to the CPU" in reason(torch.device("mps"))


def test_a_build_without_cuda(unopened, monkeypatch):
    monkeypatch.setattr(_devices, "_KERNELS", "asrloss.engine._absent")
    assert asrloss.build_info()["cuda"] is False
    assert "built without CUDA; put nvcc on PATH" in reason(CUDA)


@pytest.mark.skipif(
    torch.cuda.is_available() or not asrloss.build_info()["cuda"],
    reason="needs the CUDA build and no GPU",
)
def test_a_driver_that_cannot_run_the_kernels(unopened, monkeypatch):
    monkeypatch.setattr(_gpu.Gpu, "queue", emulator.EmulatedGpu.queue)
    message = reason(CUDA)
    assert f"built with CUDA {asrloss.build_info()['cuda_toolkit']}" in message
    assert "(starting CUDA: " in message
    assert "update the driver" in message


@needs_gpu
def test_without_cuda_kernels_the_cpu_computes_and_the_results_go_back(unopened, monkeypatch):
    monkeypatch.setattr(_devices, "_KERNELS", "asrloss.engine._absent")
    criterion, scores = asrloss.ASGLoss(3, num_replabels=0), torch.randn(5, 2, 3)
    wanted = criterion(scores, [[0, 1], [2]])
    scores = scores.cuda().requires_grad_()
    with pytest.warns(UserWarning, match="built without CUDA"):
        loss, stats = criterion.cuda()(scores, [[0, 1], [2]], return_stats=True)
    loss.backward()
    assert (stats.backend, loss.item()) == ("cpu", wanted.item())
    assert all(x.is_cuda for x in (loss, stats.loss, scores.grad, criterion.transitions.grad))


def test_graphs_from_another_stream_are_waited_for_and_kept(monkeypatch):
    gpu, first, second = _gpu.Gpu.__new__(_gpu.Gpu), mock.Mock(), mock.Mock()
    gpu.device = CUDA
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: first)
    resident = _gpu.Resident(None, mock.Mock(), gpu._mark())
    gpu._await(resident)
    assert not first.wait_event.called
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: second)
    gpu._await(resident)
    second.wait_event.assert_called_once_with(first.record_event.return_value)
    resident.memory.record_stream.assert_called_once_with(second)


class IdleGpu(emulator.EmulatedGpu):
    """Plans every call, on the meta device, and launches nothing."""

    def __init__(self):
        super().__init__(emulator.kernels())
        self.functions = (ctypes.c_void_p * 4)(*[ctypes.cast(self.succeed, ctypes.c_void_p)] * 4)
        self.library, self.device = _gpu.native.CudaLibrary(ctypes.addressof(self.functions)), META

    succeed = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: None)
    empty = _gpu.Gpu.empty

    def _staging(self, size):
        return torch.empty(size, dtype=torch.uint8)


@contextmanager
def on_meta():
    """There, torch refuses to read a value, and to mix a tensor with one on the CPU."""
    with (
        mock.patch.dict(_devices.gpus, {META: IdleGpu()}),
        mock.patch.object(_frames, "_check_scores"),
        mock.patch.object(_score, "check_readable"),
    ):
        yield META


@contextmanager
def on_cuda():
    try:
        yield CUDA
    finally:
        torch.cuda.set_sync_debug_mode("default")


# Those two compose graphs or search for hypotheses in each call, which is work for the host.
@cases(lambda case: case not in (CASES["graphs"], CASES["minimum-risk"]))
@pytest.mark.parametrize("place", [on_meta, pytest.param(on_cuda, marks=needs_gpu)])
@pytest.mark.parametrize("reduction", ["mean", "frame"])
def test_a_steady_step_never_waits_for_the_device(case, place, reduction):
    subject = Subject(case, CPU)
    scores, targets, lengths = subject.batch(torch.float16)
    with place() as device:
        criterion = subject.criterion(torch.float32, reduction=reduction, zero_infinity=True)
        criterion, scores = criterion.to(device), scores.to(device).requires_grad_()
        for segments in (lengths, asrloss.Segments([3, 1, 1, 0], [0, 0, 2, 1], lengths)):
            loss, stats = criterion(scores, targets, segments, return_stats=True)
            loss.backward()
            if device == CUDA:  # The first step may load code and fill the allocators.
                torch.cuda.set_sync_debug_mode("error")
        gradients = [leaf.grad for leaf in (scores, *criterion.parameters())]
        assert {x.device for x in (loss, stats.loss, stats.frames, *gradients)} == {device}
        assert stats.backend != "cpu"
        with pytest.raises((RuntimeError, NotImplementedError)):
            stats.status  # noqa: B018


def test_stats_that_were_never_read_pickle_and_convert_whole():
    def fresh():
        return asrloss.CTCLoss()(torch.zeros(2, 2, 3), [[1], [1, 1]], return_stats=True)[1]

    for fields in (asdict(fresh()), asdict(pickle.loads(pickle.dumps(fresh())))):
        assert fields["status"] == [asrloss.Status.OK, asrloss.Status.TOO_SHORT]
        assert fields["totals"]["dropped"] == 1
