"""Loads the native module and chooses its kernels."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch  # noqa: F401  # before the engine, which then shares torch's OpenMP runtime

from asrloss._arguments import choice

try:
    import asrloss.engine._native as native
except ModuleNotFoundError as error:
    raise ImportError(
        f"the engine is not built in {os.path.dirname(__file__)}. In a checkout, run "
        "`pip install -e .`; to use an installed asrloss, start Python outside the checkout"
    ) from error


@dataclasses.dataclass
class _Kernels:
    instruction_set: str
    method: native.Method
    budget: int = 0  # of a call's workspace, in bytes; 0 for none


INSTRUCTION_SETS = native.instruction_sets()
kernels = _Kernels(
    choice("ASRLOSS_ISA", os.environ.get("ASRLOSS_ISA") or INSTRUCTION_SETS[-1], INSTRUCTION_SETS),
    native.Method.__members__["fastest"],
)


@contextmanager
def _using(field: str, value: Any) -> Iterator[None]:
    before = getattr(kernels, field)
    setattr(kernels, field, value)
    try:
        yield
    finally:
        setattr(kernels, field, before)


def use_instruction_set(name: str) -> AbstractContextManager[None]:
    """For checks: force an instruction set, in all threads."""
    return _using("instruction_set", choice("the instruction set", name, INSTRUCTION_SETS))


def use_method(name: str) -> AbstractContextManager[None]:
    """For checks: allow no kernel more special than "extended" range, or than float64 "logs"."""
    return _using("method", native.Method.__members__[name])
