"""The update of a step: loss scaling, clipping, the optimizer, its schedule and the weights' average."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from timm.optim import Lamb, param_groups_layer_decay, param_groups_weight_decay
from timm.scheduler import CosineLRScheduler, PolyLRScheduler
from torch import Tensor

from ..models import InputError, VisionTransformer2D
from ..models.parallel.slots import local, matching, slots
from ..models.parallel.totals import global_norm
from .config.schema import Config, OptimizerConfig

_GOOD_STEPS_TO_GROW_SCALE = 2000


class Optimization:
    def __init__(self, model: VisionTransformer2D, config: Config, steps_per_epoch: int, total_steps: int) -> None:
        self._grid, self._train = model.grid, config.train
        every = list(slots(model))
        for slot in matching(every, config.train.freeze):
            slot.parameter.requires_grad_(False)
        self.slots = [slot for slot in every if slot.parameter.requires_grad]
        if not self.slots:
            raise InputError("every parameter is frozen: see train.freeze and model.bf16_weights")
        self.optimizer = _optimizer(model, config.optimizer)
        self._steps_a_tick = steps_per_epoch if config.schedule.by_epoch else 1
        self._schedule = _schedule(self.optimizer, config, steps_per_epoch, total_steps, self._steps_a_tick)
        self.scales_loss = config.train.precision == "fp16"
        self.loss_scale = config.train.initial_scale if self.scales_loss else 1.0
        self._good_steps = 0
        # A sharded model cannot be copied, so its average is a list of shards.
        self.averages = {s.name: s.parameter.detach().clone() for s in self.slots if config.train.ema_decay is not None}

    @property
    def rate(self) -> float:
        return max(group["lr"] for group in self.optimizer.param_groups)

    @torch.no_grad()
    def update(self, step: int, wants_norm: bool) -> Tensor:
        """Returns the gradient's norm before clipping, or 0 if nothing needs it.

        All ranks see the same norm, so all skip an fp16 overflow.
        """
        reached = [slot for slot in self.slots if slot.parameter.grad is not None]
        gradients = [local(slot.parameter.grad) for slot in reached if slot.parameter.grad is not None]
        if self.scales_loss:
            torch._foreach_div_(gradients, self.loss_scale)
        norm = torch.zeros((), dtype=torch.float64, device=self._grid.device)
        if wants_norm or self.scales_loss or self._train.clip_grad_norm is not None:
            norm = global_norm(self._grid, reached, gradients)
        self._schedule.step_update((step - 1) // self._steps_a_tick)
        if self.scales_loss and not norm.isfinite():
            self.loss_scale, self._good_steps = self.loss_scale / 2, 0
        else:
            if self._train.clip_grad_norm is not None:
                torch._foreach_mul_(
                    gradients, (self._train.clip_grad_norm / (norm + 1e-6)).clamp(max=1).to(gradients[0])
                )
            self.optimizer.step()
            self._good_steps += 1
            if self.scales_loss and self._good_steps % _GOOD_STEPS_TO_GROW_SCALE == 0:
                self.loss_scale *= 2
        self.optimizer.zero_grad()
        if self._train.ema_decay is not None:
            decay = min(self._train.ema_decay, step / (9 + step))  # early weights fade fast, however slow the decay
            torch._foreach_lerp_(*self._averages_and_weights(), 1 - decay)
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
        for slot in self.slots:
            for key, value in self.optimizer.state.get(slot.parameter, {}).items():
                if isinstance(value, Tensor):
                    state[f"optimizer.{slot.name}.{key}"] = value
        return state

    def numbers(self) -> dict[str, Any]:
        lamb_step = self.optimizer.param_groups[0].get("step")
        return {
            "loss_scale": self.loss_scale,
            "good_steps": self._good_steps,
            "lamb_step": lamb_step and int(lamb_step),
        }

    def prepare_to_load(self, keys: set[str], numbers: dict[str, Any]) -> None:
        """Takes `numbers`, and makes room for the optimizer's tensors among a checkpoint's `keys`."""
        self._good_steps = numbers["good_steps"]
        if self.scales_loss:
            self.loss_scale = numbers["loss_scale"]
        for group in self.optimizer.param_groups if numbers["lamb_step"] else ():
            group["step"] = torch.tensor(float(numbers["lamb_step"]))
        for slot in self.slots:
            for key in ("step", "exp_avg", "exp_avg_sq", "momentum_buffer"):
                if f"optimizer.{slot.name}.{key}" in keys:
                    scalar = torch.zeros((), device=local(slot.parameter).device)
                    self.optimizer.state[slot.parameter][key] = (
                        scalar if key == "step" else torch.zeros_like(slot.parameter)
                    )

    @torch.no_grad()
    def _swap(self) -> None:
        for average, weight in zip(*self._averages_and_weights(), strict=True):
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)

    def _averages_and_weights(self) -> tuple[list[Tensor], list[Tensor]]:
        return [local(self.averages[s.name]) for s in self.slots], [local(s.parameter) for s in self.slots]


def _optimizer(model: VisionTransformer2D, config: OptimizerConfig) -> torch.optim.Optimizer:
    spared = set() if config.decay_everything else model.no_weight_decay()
    if config.layer_decay is None:
        groups = param_groups_weight_decay(model, config.weight_decay, no_weight_decay_list=spared)
    else:
        groups = param_groups_layer_decay(
            model, config.weight_decay, no_weight_decay_list=spared, layer_decay=config.layer_decay
        )
    if config.decay_everything:  # timm spares every name that ends in bias
        groups = [group | {"weight_decay": config.weight_decay} for group in groups]
    groups = [group for group in groups if group["params"]]
    if config.name == "sgd":
        return torch.optim.SGD(groups, config.lr, config.momentum, nesterov=config.nesterov)
    if config.name == "lamb":
        # One tensor at a time, DTensor makes each norm a whole-tensor norm.
        groups = [group | {"foreach": False} for group in groups]
        return Lamb(groups, config.lr, betas=config.betas, eps=config.eps, max_grad_norm=None)
    kind = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    return kind(groups, config.lr, config.betas, config.eps, fused=True)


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
