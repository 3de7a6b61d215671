"""The update of a step: loss scaling, gradient clipping, the optimizer, its learning rate and the weights' EMA."""

import math
from collections import defaultdict
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from timm.optim import param_groups_layer_decay, param_groups_weight_decay
from timm.scheduler import CosineLRScheduler, PolyLRScheduler
from torch import Tensor, nn

from ...models import InputError
from ...models.checkpoint import LossScaleState, Manifest
from ...models.parallel import Slot, global_norm, grid_of, local, matching, named_by, slots, spared_from_decay
from ...models.parallel.torch_internals import multiply_each_
from ..config import Config, OptimizerConfig
from ..tasks import Task, cosine_schedule
from .moving_average import MovingAverage
from .optimizers import OPTIMIZERS, Group

_GROWTH_INTERVAL = 2000  # steps without an overflow, as in torch's GradScaler


class LossScale:
    """fp16's dynamic loss scale. It lives on the device, so that no step waits to learn whether it overflowed."""

    def __init__(self, scale: float, device: torch.device, good_steps: int = 0, skipped_steps: int = 0) -> None:
        self.scale = torch.tensor(scale, dtype=torch.float64, device=device)
        self.good_steps = torch.tensor(good_steps, dtype=torch.float64, device=device)
        self.skipped_steps = torch.tensor(skipped_steps, dtype=torch.float64, device=device)

    def adjust(self, overflow: Tensor) -> None:
        """Halves the scale after an overflow, and doubles it after many steps without one."""
        self.good_steps.add_(1).masked_fill_(overflow, 0)  # all in place, for a CUDA graph
        self.skipped_steps.add_(overflow)
        growth = torch.where(self.good_steps % _GROWTH_INTERVAL == 0, 2.0, 1.0)
        self.scale.mul_(torch.where(overflow, 0.5, growth))


class Optimization:
    """Everything that turns gradients into new weights, with the state that a checkpoint needs."""

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        steps_per_epoch: int,
        total_steps: int,
        backbone_prefix: str | None = "",
        task: Task | None = None,
    ) -> None:
        """Freezes what `train.freeze` names. `backbone_prefix` is the ViT's path in the model, or None without one."""
        self._task = task or Task()
        self._total_steps = total_steps
        self._grid = grid_of(model)
        self._train = config.train

        all_slots = slots(model)
        for slot in matching(all_slots, config.train.freeze, backbone_prefix or ""):
            slot.parameter.requires_grad_(False)
        self.slots = [slot for slot in all_slots if slot.parameter.requires_grad]
        if not self.slots:
            raise InputError("every parameter is frozen: see train.freeze and model.bf16_weights")

        groups = _param_groups(model, backbone_prefix, config.optimizer)
        groups = _split_by_patterns(groups, self.slots, list(self._task.rate_factors(1)))
        self.optimizer = OPTIMIZERS[config.optimizer.name](groups, self.slots, config.optimizer)
        self._steps_per_tick = steps_per_epoch if config.schedule.by_epoch else 1
        self._scheduler = _lr_scheduler(self.optimizer, config, steps_per_epoch, total_steps, self._steps_per_tick)

        self.loss_scale: LossScale | None = None
        if config.train.precision == "fp16":
            self.loss_scale = LossScale(config.train.initial_scale, self._grid.device)
        self.average = MovingAverage.of(self.slots, config, self._task)

    @property
    def rate(self) -> float:
        """The schedule's learning rate, before layer decay or the head's own rate scales it."""
        return max(group["lr"] / (group.get("lr_scale") or 1) for group in self.optimizer.param_groups)

    @property
    def loss_factor(self) -> float | Tensor:
        """The factor for this rank's term of the loss, before the backward pass.

        FSDP2 averages gradients over the batch's shards, whose terms should add up, so this is their number. In fp16
        it is the loss scale, and `update` applies that number, which would bring a larger grid nearer to overflow.
        """
        return self._grid.batch_axis.size if self.loss_scale is None else self.loss_scale.scale.float()

    def update(self, step: int, wants_norm: bool) -> Tensor:
        """Updates the weights and their EMA. Returns the gradient's norm, as `update_weights` does."""
        norm = self.update_weights(step, wants_norm)
        self.average.update(step)
        return norm

    @torch.no_grad()
    def update_weights(self, step: int, wants_norm: bool) -> Tensor:
        """Unscales and clips the gradients, steps the optimizer, and clears the gradients.

        Returns the gradient's norm before clipping, or 0 if nothing needs it. All ranks see the same norm, so all skip
        an fp16 overflow.
        """
        with_grad = [slot for slot in self.slots if slot.parameter.grad is not None]
        gradients = [local(slot.parameter.grad) for slot in with_grad if slot.parameter.grad is not None]
        max_norm = self._train.clip_grad_norm
        if self.loss_scale is not None:
            multiply_each_(gradients, (self._grid.batch_axis.size / self.loss_scale.scale).to(gradients[0]))

        if wants_norm or max_norm is not None or self.loss_scale is not None:
            norm = global_norm(self._grid, with_grad, gradients)
        else:
            norm = torch.zeros((), dtype=torch.float64, device=self._grid.device)
        found_inf = None
        if self.loss_scale is not None:
            self.loss_scale.adjust(~norm.isfinite())
            found_inf = (~norm.isfinite()).to(gradients[0].device, torch.float32)
        if max_norm is not None:
            multiply_each_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1).to(gradients[0]))

        self.optimizer.update(self._groups_at(step), found_inf)
        for slot in with_grad:
            slot.parameter.grad = None
        return norm

    def updated_tensors(self) -> list[Tensor]:
        """Returns this rank's shard of all that `update_weights` changes, the weights first."""
        state = [tensor for of_parameter in self.optimizer.state.values() for tensor in of_parameter.values()]
        scale = [] if self.loss_scale is None else list(vars(self.loss_scale).values())
        return [*self.weight_shards(), *state, *scale]

    def tensors(self) -> dict[str, Tensor]:
        """Returns the live tensors of the EMA and the optimizer, by their keys in a checkpoint."""
        return self.average.tensors() | {f"optimizer.{key}": value for key, value in self.optimizer.tensors().items()}

    def loss_scale_state(self) -> LossScaleState | None:
        """Returns the loss scale as a manifest stores it, or None outside fp16."""
        scale = self.loss_scale
        if scale is None:
            return None
        return LossScaleState(float(scale.scale), int(scale.good_steps), int(scale.skipped_steps))

    @torch.no_grad()
    def finish_restore(self, absent: set[str], manifest: Manifest) -> list[str]:
        """Takes the manifest's loss scale, and initialises the tensors that the checkpoint lacked. Returns notices."""
        notices = []
        if self.loss_scale is not None and manifest.loss_scale is not None:
            self.loss_scale = LossScale(device=self._grid.device, **asdict(manifest.loss_scale))
        elif self.loss_scale is not None:
            notices.append(
                f"The checkpoint is not from fp16, so the loss scale starts at {self._train.initial_scale:g}."
            )
        self.average.finish_restore(absent)

        reset_parameters = set()
        for key, tensor in self.optimizer.tensors().items():
            stored_key = f"optimizer.{key}"
            if stored_key not in absent:
                continue
            tensor.fill_(manifest.constants.get(stored_key, 0))
            if stored_key not in manifest.constants:
                reset_parameters.add(key.rpartition(".")[0])
        if reset_parameters:
            earlier = manifest.config["optimizer"]["name"]
            notices.append(
                f"The checkpoint, from {earlier}, has no state that {self.optimizer.config.name} "
                f"can use for {len(reset_parameters)} of {len(self.slots)} parameters. Theirs starts afresh."
            )
        return notices

    def _groups_at(self, step: int) -> list[Group]:
        """Returns the parameter groups with this step's rates, which a CUDA graph must read from the device."""
        fixed = self._grid.fixed_inputs
        rates = self._schedule(step).tolist() if fixed is None else fixed.get("learning rates", self._schedule).float()
        return [
            group | {"lr": rate, "weight_decay": self._weight_decay(group, step)}
            for group, rate in zip(self.optimizer.param_groups, rates, strict=True)
        ]

    def _weight_decay(self, group: Group, step: int) -> float:
        """Returns a group's decay, which follows a cosine to optimizer.final_weight_decay if that is set."""
        first: float = group["weight_decay"]
        last = self.optimizer.config.final_weight_decay
        if last is None or not first:
            return first
        return cosine_schedule(first, last, step, self._total_steps)

    def _schedule(self, step: int) -> np.ndarray:
        """Returns each group's rate for this step, with the Task's factors."""
        self._scheduler.step_update((step - 1) // self._steps_per_tick)
        factors = self._task.rate_factors(step)
        groups = self.optimizer.param_groups
        return np.array([group["lr"] * math.prod(map(factors.__getitem__, group["patterns"])) for group in groups])

    def weight_shards(self) -> list[Tensor]:
        return [local(slot.parameter) for slot in self.slots]


def _param_groups(model: nn.Module, backbone_prefix: str | None, config: OptimizerConfig) -> list[Group]:
    """Returns the optimizer's parameter groups, by weight decay, layer decay and the head's own learning rate."""

    def no_decay(module: Any) -> set[str]:
        if config.decay_everything:
            return set()
        return spared_from_decay(module) | set(getattr(module, "no_weight_decay", set)())

    groups = param_groups_weight_decay(model, config.weight_decay, no_weight_decay_list=no_decay(model))
    if config.layer_decay is not None:
        if backbone_prefix is None:
            raise InputError("optimizer.layer_decay is for the ViT of `setup.backbone`, which this model does not hold")
        backbone = model.get_submodule(backbone_prefix.removesuffix("."))
        backbone_parameters = set(backbone.parameters())
        # Parameters outside the backbone keep the full rate, like a head.
        groups = [group | {"params": [p for p in group["params"] if p not in backbone_parameters]} for group in groups]
        groups += param_groups_layer_decay(
            backbone, config.weight_decay, no_weight_decay_list=no_decay(backbone), layer_decay=config.layer_decay
        )
    if config.head_lr is not None:
        groups = _separate_head(groups, model, backbone_prefix, config.head_lr / config.lr)
    if config.decay_everything:  # timm exempts every name that ends in bias
        groups = [group | {"weight_decay": config.weight_decay} for group in groups]
    return [group for group in groups if group["params"]]


def _split_by_patterns(groups: list[Group], trained: list[Slot], patterns: list[str]) -> list[Group]:
    """Returns groups whose parameters all match the same `patterns`, which each lists."""
    named = {pattern: {slot.parameter for slot in named_by(trained, [pattern])} for pattern in patterns}
    split = []
    for group in groups:
        by_patterns = defaultdict(list)
        for parameter in group["params"]:
            by_patterns[tuple(pattern for pattern in patterns if parameter in named[pattern])].append(parameter)
        split += [group | {"params": parameters, "patterns": matched} for matched, parameters in by_patterns.items()]
    return split


def _separate_head(groups: list[Group], model: nn.Module, backbone_prefix: str | None, scale: float) -> list[Group]:
    """Returns groups in which the ViT's head and everything outside the ViT have `scale` times the rate."""
    if backbone_prefix is None:
        raise InputError(
            "optimizer.head_lr is for a head on the ViT of `setup.backbone`, which this model does not hold"
        )
    backbone = model.get_submodule(backbone_prefix.removesuffix("."))
    body = {parameter for name, parameter in backbone.named_parameters() if not name.startswith("head.")}
    body_groups = [group | {"params": [p for p in group["params"] if p in body]} for group in groups]
    head_groups = [
        group | {"params": [p for p in group["params"] if p not in body], "lr_scale": scale} for group in groups
    ]
    return body_groups + head_groups


def _lr_scheduler(
    optimizer: torch.optim.Optimizer, config: Config, steps_per_epoch: int, total_steps: int, steps_per_tick: int
) -> CosineLRScheduler | PolyLRScheduler:
    """Returns timm's scheduler, which counts ticks: steps, or epochs under `schedule.by_epoch`.

    Tick t of a warm-up of w has (t+1)/(w+1) of the peak rate. The decay takes the remaining ticks.
    """
    schedule = config.schedule
    peak = config.optimizer.lr
    warmup_steps = schedule.warmup_epochs * steps_per_epoch if schedule.warmup_steps is None else schedule.warmup_steps
    warmup = round(warmup_steps / steps_per_tick)
    arguments = {
        "t_initial": max(1, math.ceil(total_steps / steps_per_tick) - warmup),
        "lr_min": peak if schedule.name == "constant" else schedule.min_lr,
        "warmup_t": warmup,
        "warmup_lr_init": peak / (warmup + 1),
        "warmup_prefix": True,
        "t_in_epochs": False,
    }
    if schedule.name == "cosine":
        return CosineLRScheduler(optimizer, **arguments)
    return PolyLRScheduler(optimizer, power=1.0, **arguments)
