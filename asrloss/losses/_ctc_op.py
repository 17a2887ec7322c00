"""CTC as an operator of torch, which `torch.compile` keeps whole in its graph.

The kernel is the eager criterion, so the two agree in every option and on every device. It returns
the gradient beside the loss, which leaves the compiler a backward pass of one product to fuse.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from asrloss.engine._frames import Frames
from asrloss.losses._priors import update_prior
from asrloss.losses.base._running import draw, use

# From `blank` to `from_logits` the names are those of `CTCLoss`. `token_ids` are a lexicon's.
# A prior that moves has a `number` and an `owner`, as in _running.py.
_SCHEMA = (
    "ctc_loss(Tensor scores, Tensor targets, Tensor? input_lengths, Tensor? target_lengths, "
    "Tensor? log_prior, bool wants_gradient, Tensor? number=None, *, "
    "int blank=0, str reduction='mean', "
    "bool zero_infinity=False, str topology='standard', int? num_tokens=None, "
    "int[]? token_ids=None, bool batch_first=False, float delay_penalty=0., float prior_scale=0., "
    "float prior_momentum=0., bool from_logits=False, int owner=0, bool grad_enabled=True) "
    "-> (Tensor, Tensor, Tensor)"
)

# Not torch.library.custom_op, which imports the compiler on its first call.
_library = torch.library.Library("asrloss", "DEF")
_TAGS = "pt2_compliant_tag", "cudagraph_unsafe"  # older torches lack the second
_library.define(_SCHEMA, tags=[getattr(torch.Tag, x) for x in _TAGS if hasattr(torch.Tag, x)])


def takes(scores: Any, targets: Any, *lengths: Any) -> bool:
    """Whether the operator can be given these. Any other call runs outside the compiled graph."""
    return (
        isinstance(scores, torch.Tensor)
        and scores.is_floating_point()
        and scores.ndim in (2, 3)
        and isinstance(targets, torch.Tensor)
        and all(each is None or isinstance(each, (torch.Tensor, list, tuple)) for each in lengths)
    )


def call(
    arguments: tuple[torch.Tensor, torch.Tensor, Any, Any],
    log_prior: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and what `log_prior` becomes."""
    scores, targets, input_lengths, target_lengths = arguments
    wants_gradient = torch.is_grad_enabled() and scores.requires_grad
    lengths = _as_tensor(input_lengths), _as_tensor(target_lengths)
    number = draw() if options.get("owner") else None
    options["grad_enabled"] = torch.is_grad_enabled()
    loss, _, log_prior = torch.ops.asrloss.ctc_loss(
        scores, targets.detach(), *lengths, log_prior, wants_gradient, number, **options
    )
    return loss, log_prior


def _as_tensor(lengths: torch.Tensor | Sequence[Any] | None) -> torch.Tensor | None:
    if lengths is None or isinstance(lengths, torch.Tensor):
        return lengths
    if lengths and isinstance(lengths[0], torch.Tensor):
        return torch.stack(list(lengths))
    return torch.tensor(lengths, device="cpu")


def implement(build: Callable[..., torch.nn.Module]) -> None:
    """`build(log_prior, **options)` makes the criterion, in evaluation mode."""

    def kernel(
        scores: torch.Tensor,
        targets: torch.Tensor,
        input_lengths: torch.Tensor | None,
        target_lengths: torch.Tensor | None,
        log_prior: torch.Tensor | None,
        wants_gradient: bool,
        number: torch.Tensor | None = None,
        *,
        owner: int = 0,
        grad_enabled: bool = True,
        **options: Any,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        seen = None if log_prior is None or number is None else use(log_prior, owner, number)
        # Leaving inference mode turns autograd on again, which torch turns off inside a kernel.
        # The hooks keep this small graph from a surrounding activation checkpoint.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        ):
            # In half precision the gradient would underflow before a GradScaler's factor comes.
            leaf = scores.detach().to(_precision(scores)).requires_grad_(wants_gradient)
            criterion = build(log_prior if seen is None else seen.state, **options)
            loss = criterion(leaf, targets, input_lengths, target_lengths)
            gradient = (
                torch.autograd.grad(loss.sum(), leaf)[0] if wants_gradient else leaf.new_empty(0)
            )
        prior = scores.new_empty(0) if log_prior is None else log_prior.clone()
        # The first pass of a reentrant checkpoint looks like `no_grad`, so its repeat does this.
        if seen is not None and grad_enabled and not seen.has_moved:
            seen.has_moved = True
            frames = Frames(scores.detach(), input_lengths, options.get("batch_first", False))
            update_prior(prior, frames, options["prior_momentum"], None)
        return loss.detach().clone(), gradient.contiguous(), prior

    _library.impl("ctc_loss", kernel, "CompositeExplicitAutograd")
    torch.library.register_fake("asrloss::ctc_loss", _shapes, lib=_library)
    torch.library.register_autograd(
        "asrloss::ctc_loss", _backward, setup_context=_save, lib=_library
    )


def _precision(scores: torch.Tensor) -> torch.dtype:
    return torch.float64 if scores.dtype == torch.float64 else torch.float32


def _shapes(
    scores: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: torch.Tensor | None,
    target_lengths: torch.Tensor | None,
    log_prior: torch.Tensor | None,
    wants_gradient: bool,
    number: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    each = options.get("reduction") == "none" and scores.ndim == 3
    shape = [scores.shape[0 if options.get("batch_first") else 1]] if each else []
    return (
        scores.new_empty(shape, dtype=_precision(scores)),
        scores.new_empty(scores.shape if wants_gradient else [0], dtype=_precision(scores)),
        scores.new_empty(0) if log_prior is None else torch.empty_like(log_prior),
    )


def _save(ctx: Any, inputs: Any, keyword_only_inputs: Any, output: Any) -> None:
    _, gradient, log_prior = output
    ctx.mark_non_differentiable(gradient, log_prior)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(gradient)
    ctx.dtype, ctx.batch_first = inputs[0].dtype, keyword_only_inputs.get("batch_first")


def _backward(ctx: Any, upstream: torch.Tensor, *unused: Any) -> tuple[torch.Tensor | None, ...]:
    if torch.is_grad_enabled():  # or behind a log_softmax a wrong second derivative would pass
        raise RuntimeError("asrloss has no second derivatives: compiled CTC refuses create_graph")
    (gradient,) = ctx.saved_tensors
    if upstream.ndim == 1:
        upstream = upstream[:, None, None] if ctx.batch_first else upstream[:, None]
    # Arithmetic on a loss of +inf sends NaN back, and still no path must mean no gradient.
    product = torch.where(gradient == 0, 0, gradient * upstream)
    return product.to(ctx.dtype), *[None] * (len(ctx.needs_input_grad) - 1)
