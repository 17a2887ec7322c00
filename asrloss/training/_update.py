"""One update of the weights, from any number of batches on any number of ranks.

Each batch adds the gradient of its summed loss. The sum over batches and ranks is then divided by
all their kept frames, which gives what one joined batch would have given. Nothing here reads a
value back from the device.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

from asrloss import Stats
from asrloss._distributed import tensor_group, world_size
from asrloss.data._batches import Batch
from asrloss.data._extractors import FRAME_SHIFT
from asrloss.models._config import MODELS
from asrloss.training._muon import Muon, hidden_matrices
from asrloss.training._recogniser import Recogniser

# At torch's 2**16 the gradient of the output's bias, which starts near 1, overflows float16.
FIRST_SCALE = 2.0**12


def lr_factor(progress: float, warmup: float) -> float:
    """Up in a straight line over the fraction `warmup` of training, then down to zero."""
    return progress / warmup if progress < warmup else (1 - progress) / (1 - warmup)


def _tensors(scores: Any) -> list[torch.Tensor]:
    """The scores themselves, or those parts of a `Projected` that need a gradient."""
    return [x for x in tree_leaves(scores) if isinstance(x, torch.Tensor) and x.requires_grad]


class Stopwatch:
    """Adds up the time of some work. On a GPU that is the device's, and only `take` waits."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._laps: list[tuple[Any, Any]] = []

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @contextlib.contextmanager
    def lap(self) -> Iterator[None]:
        start = self._now()
        yield
        self._laps.append((start, self._now()))

    def take(self) -> float:
        """The seconds since the last call."""
        laps, self._laps = self._laps, []
        if not self._on_gpu:
            return sum(end - start for start, end in laps)
        torch.cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in laps) / 1000


class Updater:
    """Optimises a recogniser's model and criterion. Call `add` for each batch, then `apply`."""

    def __init__(self, recogniser: Recogniser) -> None:
        self._recogniser, config = recogniser, recogniser.config
        self._settings = settings = config.optimizer
        self._device = device = recogniser.device
        self._dtype = getattr(torch, config.precision)
        weights = [p for p in recogniser.model.parameters() if p.requires_grad]
        self._learned = [p for p in recogniser.objective.parameters() if p.requires_grad]
        self._parameters = [*weights, *self._learned]
        own_rate = self._learned
        if recogniser.transducer:  # Its predictor and joiner learn as the model does.
            weights, own_rate = self._parameters, []
        encoder = set(recogniser.pretrained.encoder.parameters() if recogniser.pretrained else ())
        new = [p for p in recogniser.model.parameters() if p.requires_grad and p not in encoder]
        hidden = hidden_matrices(new) if settings.type == "muon" else []
        others = {*encoder, *hidden}
        groups = self._groups([p for p in weights if p not in others], settings.lr)
        groups.append({"params": own_rate, "lr": settings.criterion_lr})
        if encoder:
            groups += self._groups([p for p in weights if p in encoder], settings.pretrained_lr)
        if hidden:
            groups.append({**self._groups(hidden, settings.lr)[0], "is_hidden": True})
        self.optimizer = (Muon if hidden else torch.optim.AdamW)(
            groups, settings.lr, betas=(0.9, 0.98), weight_decay=0.0, fused=True
        )
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(
            device.type, FIRST_SCALE, enabled=self._dtype == torch.float16
        )
        # Losses are divided by this until the true count is known, to stay in float16's range.
        self._usual_frames = config.data.max_duration / FRAME_SHIFT / recogniser.subsampling
        self._frames: int | torch.Tensor = 0
        self._is_open = False
        self.loss_time = Stopwatch(device)
        self.gradient_norm = torch.zeros(())
        self._ddp = None
        if world_size() > 1:
            self._group = tensor_group(device.type)
            # With `device_ids` it would move the lengths, which models want on the CPU.
            self._ddp = DistributedDataParallel(
                recogniser.model,
                process_group=self._group,
                find_unused_parameters=config.model.type not in MODELS,
            )

    def _groups(self, weights: list[nn.Parameter], lr: float) -> list[dict[str, Any]]:
        decay = self._settings.weight_decay
        return [
            {"params": [p for p in weights if p.ndim > 1], "lr": lr, "weight_decay": decay},
            {"params": [p for p in weights if p.ndim <= 1], "lr": lr},
        ]

    def add(self, batch: Batch, progress: float, *, last: bool, is_short: bool = False) -> Stats:
        """Add a batch's gradient.

        `last` says that this rank has no more before `apply`, and `is_short` that it has one fewer
        than the first rank.
        """
        with self._scoring(batch, last) as (scores, segments), self.loss_time.lap():
            with self._autocast() if self._recogniser.transducer else contextlib.nullcontext():
                loss, stats = self._recogniser.objective(
                    scores,
                    batch["targets"],
                    segments,
                    progress,
                    1 / self._usual_frames,
                    batch["copies"],
                )
            self.scaler.scale(loss).backward()
            if last and is_short:
                self._recogniser.objective.keep_up(scores, progress)
        self._frames = self._frames + stats._kept_frames
        return stats

    def add_nothing(self, batch: Batch, progress: float) -> None:
        """Stand in for `add` on a rank that has no batch, since DDP waits for its backward."""
        with self._scoring(batch, last=True) as (scores, _):
            sums = torch.stack([each.sum() for each in _tensors(scores)])
            self.scaler.scale(0 * sums.sum()).backward()
            self._recogniser.objective.keep_up(scores, progress)

    @contextlib.contextmanager
    def _scoring(self, batch: Batch, last: bool) -> Iterator[tuple[Any, Any]]:
        """The model's forward and backward. Cutting the graph between lets the loss be timed."""
        if not self._is_open:
            self.optimizer.zero_grad()
            self._frames, self._is_open = 0, True
        with contextlib.nullcontext() if last or self._ddp is None else self._ddp.no_sync():
            with self._autocast():
                scores, segments = self._recogniser(batch, self._ddp, may_project=True)
            cut = tree_map_only(
                torch.Tensor, lambda each: each.detach().requires_grad_(each.requires_grad), scores
            )
            yield cut, segments
            torch.autograd.backward(_tensors(scores), [leaf.grad for leaf in _tensors(cut)])

    def _autocast(self) -> torch.autocast:
        is_mixed = self._dtype != torch.float32
        return torch.autocast(self._device.type, self._dtype if is_mixed else None, is_mixed)

    def apply(self, progress: float) -> None:
        """Update the weights, when the fraction `progress` of training is done."""
        frames = torch.zeros((), device=self._device) + self._frames
        if self._ddp is not None:
            frames = self._average_with_criterion(frames)
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        torch._foreach_mul_(gradients, self._usual_frames / frames.clamp(min=1 / world_size()))
        self.scaler.unscale_(self.optimizer)
        if self._settings.clip_value is not None:
            nn.utils.clip_grad_value_(self._parameters, self._settings.clip_value)
        if self._settings.clip_norm is not None:
            self.gradient_norm = nn.utils.clip_grad_norm_(
                self._parameters, self._settings.clip_norm
            )
        else:
            self.gradient_norm = torch.stack(torch._foreach_norm(gradients)).norm()
        factor = lr_factor(progress, self._settings.warmup)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * factor
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self._is_open = False

    def _average_with_criterion(self, frames: torch.Tensor) -> torch.Tensor:
        """Do for the criterion, which DDP does not wrap, and for `frames` what DDP does."""
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._learned]
        flat = nn.utils.parameters_to_vector([frames, *parts])
        dist.all_reduce(flat, group=self._group)
        frames, *parts = (flat / world_size()).split([1, *(part.numel() for part in parts)])
        for parameter, part in zip(self._learned, parts, strict=True):
            parameter.grad = part.view_as(parameter).to(parameter.dtype, copy=True)
        self.share_buffers(self._recogniser.objective)
        return frames[0].float()

    def share_buffers(self, module: nn.Module) -> None:
        """Give every rank the first one's running statistics."""
        if self._ddp is not None:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0, group=self._group)
