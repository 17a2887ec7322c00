"""The CUDA kernels and their launches, compiled for the host, behind the real gateway."""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from locations import ROOT

from asrloss import build_info
from asrloss.engine import _devices
from asrloss.engine._gpu import Gpu
from asrloss.engine._runtime import native

HERE = Path(__file__).parent
CPP = ROOT / "cpp"
CACHE = ROOT / "build" / "emulator"

ORDERS = ("forward", "reversed", "shuffled")
H100_SHARED_BYTES = 227 << 10
STREAM = 0x57EA  # The emulator refuses any other, such as the default one.

FLAGS = ["-std=c++17", "-O2", "-g1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
FLAGS += ["-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra", "-Wno-unknown-pragmas"]
# Fibers leave their stacks without unwinding them, and change them behind a shadow stack's back.
FLAGS += ["-U_FORTIFY_SOURCE", "-fcf-protection=none"] if os.uname().machine == "x86_64" else []
# Without these, each fma and rint is a call. The bits are the same.
FLAGS += ["-mavx2", "-mfma"] if "avx2" in build_info()["instruction_sets"] else []
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "--param=asan-stack=0"]
# The sanitizers are for the kernels. The emulator's own memory still comes from their allocator.
KERNEL_FLAGS = FLAGS + SANITIZERS * SANITIZED


def _cached(suffix, inputs, command):
    """The file that `command(output)` makes from `inputs`, made once for all processes."""
    CACHE.mkdir(parents=True, exist_ok=True)
    output = CACHE / (hashlib.sha256(repr(inputs).encode()).hexdigest()[:24] + suffix)
    with open(f"{output}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            command(f"{output}.part")
            os.replace(f"{output}.part", output)
    return output


def _compile(name, text, flags):
    headers = [*CPP.glob("cuda/*h"), *HERE.glob("include/*.h")]
    headers += [CPP / "fsa/scoring.h", CPP / "fsa/totals.h", CPP / "fsa/reduction.h"]
    inputs = text, flags, [path.read_text() for path in sorted(headers)]
    arguments = [*flags, f"-I{CPP}", f"-I{HERE / 'include'}", "-c", "-x", "c++", "-"]
    source = f'#line 1 "{name}"\n{text}'.encode()
    return _cached(
        ".o",
        inputs,
        lambda out: subprocess.run(["c++", *arguments, "-o", out], input=source, check=True),
    )


def build(sources=None, flags=()):
    """A library's path. `sources` maps file names to texts that replace or join the real ones."""
    jobs = {path.name: (path.read_text(), KERNEL_FLAGS) for path in sorted(CPP.glob("cuda/*.cu"))}
    jobs["emulator.cpp"] = (HERE / "emulator.cpp").read_text(), FLAGS
    jobs.update({name: (text, [*KERNEL_FLAGS, *flags]) for name, text in (sources or {}).items()})
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda name: _compile(name, *jobs[name]), jobs))
    link = ["c++", *KERNEL_FLAGS, "-shared", *objects, "-o"]
    return _cached(".so", objects, lambda out: subprocess.run([*link, out], check=True))


def load(path):
    library = ctypes.CDLL(str(path))
    library.asrloss_cuda_library.restype = ctypes.c_void_p
    library.emulator_configure.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_void_p]
    return library


@functools.cache
def kernels():
    return load(build())


class EmulatedGpu(Gpu):
    """Takes CPU tensors. Only the calls of `torch.cuda` are replaced."""

    name = "emulated"

    def __init__(self, library, order="forward", shared_bytes=H100_SHARED_BYTES, **limits):
        library.emulator_configure(ORDERS.index(order), shared_bytes, STREAM)
        vars(self).update(limits)
        super().__init__(native.CudaLibrary(library.asrloss_cuda_library()), torch.device("cpu"))

    @contextmanager
    def queue(self):
        yield 0, STREAM

    def empty(self, *shape, dtype=torch.uint8):
        """Poisoned, so that what no kernel has written is NaN."""
        memory = super().empty(*shape, dtype=dtype)
        ctypes.memset(memory.data_ptr(), 0xFF, memory.nbytes)
        return memory

    def _staging(self, size):
        return self.empty(size)

    def _mark(self):
        pass

    def _await(self, resident):
        pass


@contextmanager
def emulating(library=None, **settings):
    """Sends CPU scores through the CUDA back end."""
    cpu = torch.device("cpu")
    before, _devices.gpus[cpu] = _devices.gpus[cpu], EmulatedGpu(library or kernels(), **settings)
    try:
        yield _devices.gpus[cpu]
    finally:
        _devices.gpus[cpu] = before
