"""Values that add up over the ranks of `torch.distributed`."""

from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def of_all_ranks(value: Value, group: Any = None) -> list[Value]:
    """Every rank's `value`, in order of rank; outside distributed training, just this one."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    everyone = [value] * dist.get_world_size(group)
    dist.all_gather_object(everyone, value, group)
    return everyone
