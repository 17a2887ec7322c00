"""Which kernels serve a device, and how data gets there."""

import importlib
import importlib.util
import warnings
from types import ModuleType
from typing import Any

import torch

from asrloss._version import __version__
from asrloss.engine._gpu import Gpu
from asrloss.engine._runtime import INSTRUCTION_SETS, kernels, native

_KERNELS = "asrloss.engine._kernels"
_REBUILD = "install asrloss again with ASRLOSS_CUDA=1"

CPU = torch.device("cpu")

gpus: dict[torch.device, Gpu | None] = {CPU: None}


def build_info() -> dict[str, Any]:
    """How the engine was built, and what it uses on this machine.

    Example:
        >>> info = asrloss.build_info()
        >>> info["instruction_set"] in info["instruction_sets"], "cuda" in info
        (True, True)
    """
    built = _cuda_build()
    return {
        "version": __version__,
        "instruction_set": kernels.instruction_set,
        "instruction_sets": list(INSTRUCTION_SETS),
        "threads": torch.get_num_threads() if native.has_openmp() else 1,
        "openmp": native.has_openmp(),
        "cuda": built is not None,
        "cuda_toolkit": None if built is None else built.toolkit,
        "cuda_architectures": [] if built is None else built.architectures.split(),
    }


def _cuda_build() -> ModuleType | None:
    return importlib.import_module(_KERNELS) if importlib.util.find_spec(_KERNELS) else None


def find_gpu(device: torch.device) -> Gpu | None:
    """What runs the kernels for scores on `device`; None for the CPU engine."""
    if device not in gpus:
        try:
            gpus[device] = _open(device)
        except _Unserved as why:
            warnings.warn(
                f"asrloss copies scores from {device} to the CPU, which is slow: {why}",
                stacklevel=1,  # one place, so that it is shown once
            )
            gpus[device] = None
    return gpus[device]


class _Unserved(Exception):
    """Why the kernels cannot run on a device, and how to mend that."""


def _open(device: torch.device) -> Gpu:
    if device.type != "cuda" or torch.version.hip:
        raise _Unserved("it has kernels only for NVIDIA's GPUs; use one, or pass CPU scores")
    built = _cuda_build()
    if built is None:
        raise _Unserved(f"it was built without CUDA; put nvcc on PATH and {_REBUILD}")
    try:
        return Gpu(native.CudaLibrary(built.address), device)
    except RuntimeError as error:
        raise _Unserved(
            f"its kernels, built with CUDA {built.toolkit} for {built.architectures}, do not run "
            f"there ({error}); update the driver, or {_REBUILD}, an nvcc no newer than the driver, "
            "and this card in TORCH_CUDA_ARCH_LIST"
        ) from None


def to_float64(parameter: torch.Tensor) -> torch.Tensor:
    """On the CPU if its own device might lack that type."""
    has_it = parameter.device.type in ("cpu", "cuda", "meta")
    return (parameter if has_it else parameter.cpu()).double()


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As `tensor.to(device)`, which from ordinary host memory would wait for the stream."""
    if device.type == "cuda" and tensor.is_cpu and not tensor.requires_grad:
        # Always a copy, so that the caller may change `tensor` at once.
        staging = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return staging.copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)
