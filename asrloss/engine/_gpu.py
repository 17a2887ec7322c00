"""Runs a call's kernels on torch's current stream, in torch's memory, without waiting for them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from asrloss.engine._jobs import Array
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
    """A `Job` whose every step is queued. Autograd runs a backward on the stream of its forward."""

    all_well = False  # the host does not know
    offsets: torch.Tensor | None = None

    def __init__(
        self,
        gpu: Gpu,
        request: native.Request,
        shape: tuple[int, int],
        graphs: Sequence[native.GraphBatch],
        tropical: bool,
    ) -> None:
        self._gpu, self._shape = gpu, shape
        self._residents = [gpu.resident(each, tropical) for each in graphs]
        packed = [resident.packed for resident in self._residents]
        limits = gpu.shared_bytes, gpu.row_bytes, gpu.scaled_arcs
        self._job = native.DeviceJob(request, packed, gpu.library, *limits)
        self._table = gpu.send(self._job)
        self.codes = gpu.empty(2, shape[1], dtype=torch.int8)

    def sizes(self) -> tuple[int, int]:
        return self._job.bytes() + self._job.result_bytes(), self._job.scratch_bytes()

    def run(self) -> tuple[torch.Tensor, torch.Tensor]:
        gpu, job = self._gpu, self._job
        totals = gpu.empty(*self._shape, dtype=torch.float64)
        self.offsets = totals.new_empty(self._shape[1])
        # The allocator hands freed scratch only to later work on the same stream.
        results, scratch = gpu.empty(job.result_bytes()), gpu.empty(job.scratch_bytes())
        with gpu.queue() as queue:
            outputs = totals.data_ptr(), self.offsets.data_ptr(), self.codes.data_ptr()
            job.run(results.data_ptr(), scratch.data_ptr(), *outputs, queue)
        return totals, results

    def tokens(self, results: torch.Tensor) -> list[list[int]]:
        on_host = results.cpu()
        return self._job.tokens(on_host.data_ptr())

    def write_score_gradient(self, results: torch.Tensor, upstream: int, gradient: Array) -> None:
        with self._gpu.queue() as queue:
            self._job.write_score_gradient(results.data_ptr(), upstream, gradient, queue)

    def add_parameter_gradient(
        self, results: torch.Tensor, upstream: int, term: int, parameters: int, gradient: int
    ) -> None:
        with self._gpu.queue() as queue:
            self._job.add_parameter_gradient(results.data_ptr(), upstream, term, gradient, queue)
