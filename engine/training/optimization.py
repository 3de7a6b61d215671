"""The update of a step: loss scaling, clipping, the optimizer, its schedule and the weights' average."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from timm.optim import param_groups_layer_decay, param_groups_weight_decay
from timm.scheduler import CosineLRScheduler, PolyLRScheduler
from torch import Tensor, nn

from ...models import InputError
from ...models.checkpoint import LossScaleState, Manifest
from ...models.parallel import global_norm, grid_of, local, matching, slots, spared_from_decay
from ...models.parallel.torch_internals import lerp_each_, multiply_each_
from ..config import Config, OptimizerConfig
from .optimizers import OPTIMIZERS, Group

_GOOD_STEPS_TO_GROW = 2000


class LossScale:
    def __init__(self, scale: float, device: torch.device, good_steps: int = 0, skipped_steps: int = 0) -> None:
        self.scale, self.good_steps, self.skipped_steps = (
            torch.tensor(value, dtype=torch.float64, device=device) for value in (scale, good_steps, skipped_steps)
        )

    def adjust(self, overflow: Tensor) -> None:
        """Halves the scale after an overflow, and doubles it after many steps without one."""
        self.good_steps = torch.where(overflow, 0.0, self.good_steps + 1)
        self.skipped_steps = self.skipped_steps + overflow
        growth = torch.where(self.good_steps % _GOOD_STEPS_TO_GROW == 0, 2.0, 1.0)
        self.scale = self.scale * torch.where(overflow, 0.5, growth)


class Optimization:
    def __init__(
        self, model: nn.Module, config: Config, steps_per_epoch: int, total_steps: int, backbone_prefix: str | None = ""
    ) -> None:
        self._grid, self._train = grid_of(model), config.train
        self._offloads = config.parallel.offload
        every = slots(model)
        for slot in matching(every, config.train.freeze, backbone_prefix or ""):
            slot.parameter.requires_grad_(False)
        self.slots = [slot for slot in every if slot.parameter.requires_grad]
        if not self.slots:
            raise InputError("every parameter is frozen: see train.freeze and model.bf16_weights")
        groups = _groups(model, backbone_prefix, config.optimizer)
        self.optimizer = OPTIMIZERS[config.optimizer.name](groups, self.slots, config.optimizer)
        self._steps_a_tick = steps_per_epoch if config.schedule.by_epoch else 1
        self._schedule = _schedule(self.optimizer, config, steps_per_epoch, total_steps, self._steps_a_tick)
        self.loss_scale: LossScale | None = None
        if config.train.precision == "fp16":
            self.loss_scale = LossScale(config.train.initial_scale, self._grid.device)
        # A sharded model cannot be copied, so its average is a list of shards.
        self.averages = {s.name: s.parameter.detach().clone() for s in self.slots if config.train.ema_decay is not None}

    @property
    def rate(self) -> float:
        """Returns the schedule's rate, which layer decay and a head's own rate multiply."""
        return max(group["lr"] / (group.get("lr_scale") or 1) for group in self.optimizer.param_groups)

    @property
    def loss_factor(self) -> float | Tensor:
        """What to multiply this row's term of the loss by before the backward pass.

        FSDP2 averages over the shares, whose terms should add up. In fp16 `update` makes up for that instead,
        since the factor would bring a larger grid nearer to overflow.
        """
        return self._grid.batch_axis.size if self.loss_scale is None else self.loss_scale.scale.float()

    @torch.no_grad()
    def update(self, step: int, wants_norm: bool) -> Tensor:
        """Returns the gradient's norm before clipping, or 0 if nothing needs it.

        All ranks see the same norm, so all skip an fp16 overflow.
        """
        reached = [slot for slot in self.slots if slot.parameter.grad is not None]
        gradients = [local(slot.parameter.grad) for slot in reached if slot.parameter.grad is not None]
        limit, overflow = self._train.clip_grad_norm, None
        if self.loss_scale is not None:
            multiply_each_(gradients, (self._grid.batch_axis.size / self.loss_scale.scale).to(gradients[0]))
        if wants_norm or limit is not None or self.loss_scale is not None:
            norm = global_norm(self._grid, reached, gradients)
        else:
            norm = torch.zeros((), dtype=torch.float64, device=self._grid.device)
        if self.loss_scale is not None:
            self.loss_scale.adjust(~norm.isfinite())
            overflow = (~norm.isfinite()).to(gradients[0].device, torch.float32)
        if limit is not None:
            multiply_each_(gradients, (limit / (norm + 1e-6)).clamp(max=1).to(gradients[0]))
        self._schedule.step_update((step - 1) // self._steps_a_tick)
        self.optimizer.update(overflow)
        for slot in reached:
            slot.parameter.grad = None
        if self._train.ema_decay is not None:
            decay = min(self._train.ema_decay, step / (9 + step))  # early weights fade fast, however slow the decay
            lerp_each_(*self._averages_and_weights(), 1 - decay)
        return norm

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds, beside the model's."""
        state = {f"ema.{name}": average for name, average in self.averages.items()}
        return state | {f"optimizer.{key}": value for key, value in self.optimizer.tensors().items()}

    def loss_scale_state(self) -> LossScaleState | None:
        scale = self.loss_scale
        if scale is None:
            return None
        return LossScaleState(float(scale.scale), int(scale.good_steps), int(scale.skipped_steps))

    @torch.no_grad()
    def complete(self, absent: set[str], manifest: Manifest) -> list[str]:
        """After a checkpoint is read, takes its numbers and starts the `absent` tensors afresh. Returns notices."""
        notices = []
        if self.loss_scale is not None and manifest.loss_scale is not None:
            self.loss_scale = LossScale(device=self._grid.device, **asdict(manifest.loss_scale))
        elif self.loss_scale is not None:
            notices.append(
                f"The checkpoint is not from fp16, so the loss scale starts at {self._train.initial_scale:g}."
            )
        for slot in self.slots:
            if f"ema.{slot.name}" in absent:
                self.averages[slot.name].copy_(slot.parameter)

        fresh = []
        for key, tensor in self.optimizer.tensors().items():
            if f"optimizer.{key}" not in absent:
                continue
            tensor.fill_(manifest.constants.get(f"optimizer.{key}", 0))
            if f"optimizer.{key}" not in manifest.constants:
                fresh.append(key.rpartition(".")[0])
        if fresh:
            earlier = manifest.config
            notices.append(
                f"The checkpoint, from {earlier['optimizer']['name']}, has no state that {self.optimizer.config.name} "
                f"can use for {len(set(fresh))} of {len(self.slots)} parameters. Theirs starts afresh."
            )
        return notices

    @torch.no_grad()
    def _swap(self) -> None:
        if self._offloads and self._grid.device.type == "cuda":
            torch.cuda.synchronize()  # the GPU may not have fetched the weights that the host is about to overwrite
        for average, weight in zip(*self._averages_and_weights(), strict=True):
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)

    def _averages_and_weights(self) -> tuple[list[Tensor], list[Tensor]]:
        return [local(self.averages[s.name]) for s in self.slots], [local(s.parameter) for s in self.slots]


def _groups(model: nn.Module, backbone_prefix: str | None, config: OptimizerConfig) -> list[Group]:
    def spared(module: Any) -> set[str]:
        if config.decay_everything:
            return set()
        return spared_from_decay(module) | set(getattr(module, "no_weight_decay", set)())

    groups = param_groups_weight_decay(model, config.weight_decay, no_weight_decay_list=spared(model))
    if config.layer_decay is not None:
        if backbone_prefix is None:
            raise InputError("optimizer.layer_decay is for the ViT of `setup.backbone`, which this model does not hold")
        backbone = model.get_submodule(backbone_prefix.removesuffix("."))
        within = set(backbone.parameters())
        # What lies beside the backbone keeps the whole rate, like a head.
        groups = [group | {"params": [p for p in group["params"] if p not in within]} for group in groups]
        groups += param_groups_layer_decay(
            backbone, config.weight_decay, no_weight_decay_list=spared(backbone), layer_decay=config.layer_decay
        )
    if config.head_lr is not None:
        groups = _with_head_apart(groups, model, backbone_prefix, config.head_lr / config.lr)
    if config.decay_everything:  # timm spares every name that ends in bias
        groups = [group | {"weight_decay": config.weight_decay} for group in groups]
    return [group for group in groups if group["params"]]


def _with_head_apart(groups: list[Group], model: nn.Module, backbone_prefix: str | None, scale: float) -> list[Group]:
    """Returns groups in which the ViT's head, and all that lies beside the ViT, have `scale` times the rate."""
    if backbone_prefix is None:
        raise InputError(
            "optimizer.head_lr is for a head on the ViT of `setup.backbone`, which this model does not hold"
        )
    backbone = model.get_submodule(backbone_prefix.removesuffix("."))
    body = {parameter for name, parameter in backbone.named_parameters() if not name.startswith("head.")}
    of_body = [group | {"params": [p for p in group["params"] if p in body]} for group in groups]
    of_head = [group | {"params": [p for p in group["params"] if p not in body], "lr_scale": scale} for group in groups]
    return of_body + of_head


def _schedule(
    optimizer: torch.optim.Optimizer, config: Config, steps_per_epoch: int, total_steps: int, steps_a_tick: int
) -> CosineLRScheduler | PolyLRScheduler:
    """Tick t of w has the rate (t+1)/(w+1) of the peak; the decay takes the remaining ticks."""
    schedule, peak = config.schedule, config.optimizer.lr
    warmup = schedule.warmup_epochs * steps_per_epoch if schedule.warmup_steps is None else schedule.warmup_steps
    warmup = round(warmup / steps_a_tick)
    arguments = {
        "t_initial": max(1, -(-total_steps // steps_a_tick) - warmup),
        "lr_min": peak if schedule.name == "constant" else schedule.min_lr,
        "warmup_t": warmup,
        "warmup_lr_init": peak / (warmup + 1),
        "warmup_prefix": True,
        "t_in_epochs": False,
    }
    if schedule.name == "cosine":
        return CosineLRScheduler(optimizer, **arguments)
    return PolyLRScheduler(optimizer, power=1.0, **arguments)
