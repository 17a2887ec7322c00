"""Values that add up over the ranks of `torch.distributed`."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")


def of_all_ranks(value: Value, group: Any = None) -> list[Value]:
    """Every rank's `value`, in order of rank; outside distributed training, just this one."""
    if not _is_distributed():
        return [value]
    everyone = [value] * dist.get_world_size(group)
    dist.all_gather_object(everyone, value, group)
    return everyone


def add_up_ranks(values: torch.Tensor, group: Any = None) -> torch.Tensor:
    """`values`, to which those of the other ranks have been added in place."""
    if _is_distributed():
        dist.all_reduce(values, group=group)
    return values


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
