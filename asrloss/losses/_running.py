"""State that each training call moves, such as a prior, under activation checkpointing.

A checkpoint makes a call again during the backward pass. The repeat must see the state that the
first call saw, and must not move it. All that links the two is torch's generator, which a
checkpoint rewinds: so each call draws a number, and its repeat draws the same.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_MOST_PENDING = 256  # calls between one and its backward pass
_seen: OrderedDict[tuple[int, int], torch.Tensor] = OrderedDict()


def awaits_backward() -> bool:
    """Whether gradients are enabled, or this is the first pass of a reentrant checkpoint.

    That runs in an autograd function, which unlike `no_grad` turns forward mode off too.
    """
    is_plain = torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    return torch.is_grad_enabled() or not is_plain


@contextmanager
def step_of(state: torch.Tensor, owner: int) -> Iterator[bool]:
    """Yields whether this call is a new one. For a repeat, `state` is as the first call had it."""
    key = owner, int(torch.randint(2**62, (), device="cpu"))
    if torch._C._current_graph_task_id() == -1:  # not in a backward pass
        _seen.pop(key, None)
        _seen[key] = state.clone()
        if len(_seen) > _MOST_PENDING:
            _seen.popitem(last=False)
        yield True
        return
    if key not in _seen:
        raise RuntimeError(
            "a criterion with a running prior or a schedule was called in a backward pass, and "
            f"repeats none of its last {_MOST_PENDING} calls; checkpoint it with "
            "preserve_rng_state=True, or call it outside the checkpoint"
        )
    present = state.clone()
    state.copy_(_seen[key])
    try:
        yield False
    finally:
        state.copy_(present)
