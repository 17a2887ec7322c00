"""State that training calls move, such as a prior, under activation checkpointing.

A checkpoint makes its calls again during the backward pass. A repeat must see the state that the
first call saw, and must not move it again. All that links the two is torch's generator, which a
checkpoint rewinds: so each use of the state draws a number, and its repeat draws the same.
"""

import dataclasses
from collections import deque

import torch

_MOST_PENDING = 256  # uses between one and its repeat


@dataclasses.dataclass
class Use:
    key: tuple[int, int]  # the criterion's id, and the number that it drew
    state: torch.Tensor
    is_repeated: bool = False
    has_moved: bool = False  # for the compiled operator, which may have to leave that to the repeat


_uses: deque[Use] = deque(maxlen=_MOST_PENDING)


def draw() -> torch.Tensor:
    return torch.randint(2**62, (), device="cpu")


def use(state: torch.Tensor, owner: int, number: torch.Tensor) -> Use:
    """A record of `state`, or in a backward pass the one that this use repeats."""
    key = owner, int(number)
    if not _is_in_backward():
        _uses.append(found := Use(key, state.clone()))
        return found
    # Several have one key if the generator was seeded alike. Backward takes the latest first.
    same = [each for each in reversed(_uses.copy()) if each.key == key]
    if not same:
        raise RuntimeError(
            "a criterion with a running prior or a schedule was called in a backward pass, and "
            f"repeats none of the last {_MOST_PENDING} such calls; checkpoint it with "
            "preserve_rng_state=True, or call it outside the checkpoint"
        )
    found = next((each for each in same if not each.is_repeated), same[0])
    found.is_repeated = True
    return found


def is_new_step() -> bool:
    """Whether gradients are enabled, or this is the first pass of a reentrant checkpoint.

    That runs in an autograd function, which unlike `no_grad` turns forward mode off too.
    """
    is_plain = torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    return (torch.is_grad_enabled() or not is_plain) and not _is_in_backward()


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
