"""Runs a call's kernels on torch's current stream, in torch's memory, without waiting for them."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from asrloss.engine._runtime import native


class Resident(NamedTuple):
    """Graphs in device memory."""

    packed: native.PackedGraphs
    memory: torch.Tensor
    arrival: Any  # what a stream must know before it reads them


class Gpu:
    """One CUDA device. Making it raises RuntimeError if the kernels cannot run there."""

    name = "cuda"
    row_bytes = 8 << 30  # past this, utterances take turns with the memory for their sweeps
    # A launch for each stage and frame takes about as long as one block needs for this many arcs.
    scaled_arcs = 16_384

    def __init__(self, library: native.CudaLibrary, device: torch.device) -> None:
        self.library, self.device = library, device
        self._residents: weakref.WeakKeyDictionary[native.GraphBatch, dict[bool, Resident]]
        self._residents = weakref.WeakKeyDictionary()
        with self.queue() as (index, _):
            self.shared_bytes = library.probe(index)

    @contextmanager
    def queue(self) -> Iterator[tuple[int, int]]:
        """Makes this the current device, and gives its index and the handle of its stream."""
        with torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                raise ValueError(
                    "asrloss cannot be captured in a CUDA graph, since it plans each call from "
                    "that call's targets and lengths; call it outside the capture"
                )
            yield self.device.index, torch.cuda.current_stream(self.device).cuda_stream

    def empty(self, *shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def send(self, source: native.PackedGraphs | native.DeviceJob) -> torch.Tensor:
        """The device memory to which `source` has been written."""
        memory, staging = self.empty(source.bytes()), self._staging(source.bytes())
        source.write(staging.data_ptr(), memory.data_ptr())
        return memory.copy_(staging, non_blocking=True)

    def resident(self, graphs: native.GraphBatch, needs_arcs: bool) -> Resident:
        """The graphs, which stay on the device for as long as the host has them."""
        forms = self._residents.setdefault(graphs, {})
        if needs_arcs not in forms:
            packed = native.PackedGraphs(graphs, needs_arcs)
            forms[needs_arcs] = Resident(packed, self.send(packed), self._mark())
        resident = forms[needs_arcs]
        self._await(resident)
        return resident

    def _staging(self, size: int) -> torch.Tensor:
        # torch reuses pinned memory only once the copy from it is over.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def _mark(self) -> Any:
        stream = torch.cuda.current_stream(self.device)
        return stream, stream.record_event()

    def _await(self, resident: Resident) -> None:
        stream, (owner, arrived) = torch.cuda.current_stream(self.device), resident.arrival
        if stream != owner:
            stream.wait_event(arrived)
            resident.memory.record_stream(stream)


class GpuJob:
    """As `native.Job`, but each step is only queued. Autograd keeps a backward on its stream."""

    def __init__(
        self,
        gpu: Gpu,
        request: tuple[Any, ...],
        graphs: Sequence[native.GraphBatch],
        semiring: native.Semiring,
    ) -> None:
        self._gpu = gpu
        self._residents = [gpu.resident(g, semiring == native.Semiring.tropical) for g in graphs]
        packed = [resident.packed for resident in self._residents]
        limits = gpu.shared_bytes, gpu.row_bytes, gpu.scaled_arcs
        self._job = native.DeviceJob(request, packed, gpu.library, *limits)
        self._table = gpu.send(self._job)
        self.table_bytes = self._job.bytes()
        self.result_bytes, self.scratch_bytes = self._job.result_bytes, self._job.scratch_bytes

    def forward(self, results: int, extra: int, codes: int, value: int) -> None:
        # The allocator gives freed scratch only to later work on the same stream.
        scratch = self._gpu.empty(self._job.scratch_bytes())
        with self._gpu.queue() as queue:
            self._job.forward(results, extra, codes, value, scratch.data_ptr(), queue)

    def backward(self, results: int, upstream: int, scores: Any, parameters: Any) -> None:
        with self._gpu.queue() as queue:
            self._job.backward(results, upstream, scores, parameters, queue)

    def tokens(self, results: torch.Tensor) -> list[list[int]]:
        on_host = results.cpu()
        return self._job.tokens(on_host.data_ptr())
