"""Peak memory, which only a fresh process can tell. It needs Linux and glibc."""

import ctypes
import gc
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

import asrloss
from benchmarks._options import THREADS

T = TypeVar("T")


def in_fresh_process(job: Callable[[], T]) -> T:
    """The result of a picklable job, with the same threads and workspace budget."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(torch.set_num_threads, THREADS).result()
        pool.submit(asrloss.set_workspace_budget, asrloss.get_workspace_budget()).result()
        return pool.submit(job).result()


def _status_megabytes(key: str) -> float:
    kibibytes = re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kibibytes) * 1024 / 1e6


def peak_megabytes() -> float:
    """The most that the whole process has held."""
    return _status_megabytes("VmHWM")


def added_megabytes(call: Callable[[], object]) -> float:
    """The rise in peak resident size over a call."""
    # A tiny call loads code and starts threads, but leaves the scratch memory to be allocated.
    asrloss.CTCLoss()(torch.zeros(2, 2, 2, requires_grad=True), [[1], [1]]).backward()
    # Without the trim, the call could hide in heap that building the inputs left resident.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
    before = _status_megabytes("VmRSS")
    call()
    return peak_megabytes() - before
