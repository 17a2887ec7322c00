"""The emulator catches the mistakes that a GPU would punish, in the real kernels too."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import emulator
import pytest
import torch
from harness import assert_identical, run

import asrloss

pytestmark = pytest.mark.sanitized


def lf_mmi():
    """Wide and narrow nodes, several warps, and a non-emitting stage."""
    criterion = asrloss.LFMMILoss(num_tokens=26, topology="modified", reduction="none")
    generator = torch.Generator().manual_seed(0)
    criterion.lm.scores.data.normal_(generator=generator)
    return run(criterion, torch.randn(6, 2, 27, generator=generator), [[1, 2, 3], [26]], [6, 4])


@pytest.mark.parametrize("limits", [{}, {"scaled_arcs": 0}], ids=["blocks", "scaled"])
def test_the_order_of_threads_changes_no_bit(limits):
    outcomes = []
    for order in emulator.ORDERS:
        with emulator.emulating(order=order, **limits):
            outcomes.append(lf_mmi())
    assert (outcomes[0].stats.backend, outcomes[0].stats.fallbacks) == ("emulated", 0)
    for outcome in outcomes[1:]:
        assert_identical(outcome, outcomes[0])


def mutant(name, old, new):
    text = (emulator.CPP / "cuda" / name).read_text()
    assert text.count(old) == 1
    return emulator.build({name: text.replace(old, new)}, ["-O0"])


@pytest.mark.parametrize(
    ("name", "barrier", "limits"),
    [
        ("sweep.cu", "__syncthreads();  // the stage is complete", {}),
        ("scaled.cu", "__syncthreads();  // every warp has given its part", {"scaled_arcs": 0}),
    ],
)
def test_a_removed_barrier_is_caught(name, barrier, limits):
    with emulator.emulating(**limits):
        right = lf_mmi()
    with emulator.emulating(emulator.load(mutant(name, barrier, "")), **limits):
        wrong = lf_mmi()
    with pytest.raises(AssertionError):
        assert_identical(wrong, right)


def test_an_index_off_by_one_is_caught():
    library = emulator.load(mutant("sweep.cu", "node <= end_; node", "node <= end_ + 1; node"))
    with (
        emulator.emulating(library),
        pytest.raises(RuntimeError, match="sweep: index out of range"),
    ):
        lf_mmi()


FAULTS = r"""
#include "cuda/threads.cuh"

using namespace asrloss::cuda;

struct Fault { int kind; float* out; };

__global__ void faulty(const Fault fault) {
  const int thread = thread_in_block();
  if (fault.kind == 1 && thread < 32) __syncthreads();
  if (fault.kind == 2 && thread < 32) {
    __syncthreads();
  } else if (fault.kind == 2) {
    __syncthreads();
  }
  if (fault.kind == 3 && thread != 5) from_partner(1.0, 1);
  if (fault.kind == 4 && thread == 0) *fault.out = shared_memory<float>(4)[3];
  if (fault.kind == 5 && thread == 0) shared_memory<float>(4).data[4] = 1;
}

extern "C" [[gnu::visibility("default")]] const char* provoke(
    int kind, int threads, int shared_bytes, int asked, void* stream, float* out) {
  static std::string message;
  try {
    check(cudaFuncSetAttribute(faulty, cudaFuncAttributeMaxDynamicSharedMemorySize, asked), "");
    launch("", faulty, {2, threads, shared_bytes}, static_cast<cudaStream_t>(stream), {kind, out});
    return "";
  } catch (const std::runtime_error& error) {
    return (message = error.what()).c_str();
  }
}
"""


def provoke(kind=0, threads=64, shared=16, asked=0, stream=emulator.STREAM):
    library = emulator.load(emulator.build({"faults.cu": FAULTS}))
    library.emulator_configure(0, 64 << 10, emulator.STREAM)
    library.provoke.restype = ctypes.c_char_p
    out = ctypes.c_float()
    arguments = kind, threads, shared, asked, ctypes.c_void_p(stream), ctypes.byref(out)
    return library.provoke(*arguments).decode(), out.value


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"kind": 1}, "divergent barrier: threads wait at faults.cu:10 and at the end"),
        ({"kind": 2}, "divergent barrier: threads wait at faults.cu:12 and at faults.cu:14"),
        ({"kind": 3}, "divergent shuffle"),
        ({"kind": 4, "shared": 12}, "more shared memory than the launch has"),
        ({"threads": 1056}, "too many threads"),
        ({"shared": (48 << 10) + 1}, "too much shared memory"),
        ({"asked": (64 << 10) + 1}, "the device has less shared memory"),
        ({"stream": 0}, "not the current stream"),
    ],
)
def test_what_a_gpu_forbids_is_refused(fault, message):
    assert message in provoke(**fault)[0]
    assert provoke(threads=1024, shared=64 << 10, asked=64 << 10)[0] == ""


def test_shared_memory_starts_poisoned():
    error, value = provoke(kind=4)
    assert not error
    assert value != value


@pytest.mark.skipif(not emulator.SANITIZED, reason="runs in `make sanitize`")
def test_address_sanitizer_catches_an_unchecked_index_off_by_one():
    done = subprocess.run(
        [sys.executable, "-c", "import test_emulator; test_emulator.provoke(kind=5)"],
        cwd=Path(__file__).parent,
        env={
            **os.environ,
            "ASAN_OPTIONS": "detect_leaks=0",
            "PYTHONPATH": os.pathsep.join(sys.path),
        },
        capture_output=True,
        text=True,
    )
    assert "heap-buffer-overflow" in done.stderr
    assert "0 bytes to the right of 16-byte" in done.stderr or "0 bytes after" in done.stderr
