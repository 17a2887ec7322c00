"""The engine's CUDA kernels, compiled for the host, as a driver that the real gateway loads."""

import ctypes
import fcntl
import functools
import hashlib
import os
import re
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
from asrloss.engine.cuda._driver import Card

HERE = Path(__file__).parent
CACHE = ROOT / "build" / "emulator"

IMAGE = b"\x7fELF"  # all that it looks at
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


def _whole(name, files, seen):
    """The text of a file, with those of `files` that it includes."""
    if name in seen:
        return ""
    seen.add(name)
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(files[name].splitlines(), 2):
        if included := re.fullmatch(r'#include "(.*)"', line):
            line = f'{_whole(included[1], files, seen)}\n#line {number} "{name}"'
        lines.append("" if line == "#pragma once" else line)
    return "\n".join(lines)


def _compile(text, flags):
    command = ["c++", *flags, "-c", "-x", "c++", "-", "-o"]
    return _cached(
        ".o",
        (text, flags),
        lambda out: subprocess.run([*command, out], input=text.encode(), check=True),
    )


def sources():
    """By name: the emulator's own, and the kernels' as the engine holds them."""
    own = {path.name: path.read_text() for path in HERE.glob("*.[ch]*")}
    return {**own, **dict(native.kernel_sources()[1:])}


def build(changes=None, flags=KERNEL_FLAGS):
    """A library's path. `changes` maps file names to texts that replace or join the real ones.

    `flags` are for the kernels that this changes.
    """

    def units(files):
        names = sorted(name for name in files if name.endswith((".cu", ".cpp")))
        units = {name: f'#include "device.h"\n#include "{name}"' for name in names}
        return {name: _whole("", {**files, "": unit}, set()) for name, unit in units.items()}

    real, jobs = units(sources()), []
    for name, text in units({**sources(), **(changes or {})}).items():
        for_kernels = KERNEL_FLAGS if text == real.get(name) else flags
        jobs.append((text, FLAGS if name.endswith(".cpp") else for_kernels))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda job: _compile(*job), jobs))
    link = ["c++", *KERNEL_FLAGS, "-shared", *objects, "-o"]
    return _cached(".so", objects, lambda out: subprocess.run([*link, out], check=True))


def mutant(name, old, new):
    """A library in which one file has a fault. That one is compiled once, sanitized run or not."""
    text = sources()[name]
    assert text.count(old) == 1
    return load(build({name: text.replace(old, new)}, [*FLAGS, "-O0"]))


def load(path):
    library = ctypes.CDLL(str(path))
    library.emulator_configure.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_void_p]
    return library


@functools.cache
def kernels():
    return load(build())


def launches(library):
    """How often each kernel has been launched since a GPU was last made of `library`."""
    return {name: library.emulator_launches(k) for k, name in enumerate(native.kernel_names())}


class EmulatedGpu(Gpu):
    """Takes CPU tensors. Only the calls of `torch.cuda` are replaced."""

    name = "emulated"

    def __init__(self, library, order="forward", card_bytes=H100_SHARED_BYTES, **limits):
        library.emulator_configure(ORDERS.index(order), card_bytes, STREAM)
        card = Card(library, 0)
        super().__init__(card.load(IMAGE), card.shared_bytes, torch.device("cpu"))
        vars(self).update(limits)

    def stream(self):
        return STREAM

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
