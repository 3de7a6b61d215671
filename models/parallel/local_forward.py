"""Lets forward code work on plain tensors, while `parameters()` always gives the shards that an optimizer needs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from .randomness import in_backward_pass
from .slots import Slot


class _AsLocal(torch.autograd.Function):
    """`DTensor.to_local`, with a gradient that is laid out exactly like the parameter.

    In torch 2.11 its own gradient can get other strides on an uneven shard. Autograd then copies it, by a collective
    that the other ranks never join.
    """

    @staticmethod
    def forward(ctx: Any, parameter: DTensor) -> Tensor:
        ctx.spec = parameter._spec
        return parameter._local_tensor.view_as(parameter._local_tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> DTensor:
        return DTensor(gradient.contiguous(), ctx.spec, requires_grad=False)


class LocalForward:
    """Stands in for the `forward` of one unit: a layer whose weights are gathered together."""

    def __init__(
        self, unit: nn.Module, slots: Sequence[Slot], dtype: torch.dtype, autocast: torch.dtype | None, keeps: bool
    ) -> None:
        self.unit, self.slots, self.dtype, self.autocast = unit, slots, dtype, autocast
        self.keeps_for_backward = keeps
        self.holding = False
        self._forward = unit.forward
        self._shards = [slot.parameter for slot in slots]
        self._gathered = list(self._shards)
        self._first_dtypes = [shard.dtype for shard in self._shards]
        if isinstance(unit, FSDPModule):
            unit.register_forward_pre_hook(self._before, prepend=True)
            unit.register_forward_hook(self._after)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            # A dtype other than the first one comes from a call such as model.double().
            recast = (s.dtype for s, first in zip(self._shards, self._first_dtypes, strict=True) if s.dtype != first)
            dtype = next(recast, self.dtype)
            device = self.slots[0].grid.device.type
            if self.autocast is not None:
                stack.enter_context(torch.autocast(device, self.autocast))
            if torch.is_autocast_enabled(device):
                dtype = torch.get_autocast_dtype(device)
            for index, slot in enumerate(self.slots):
                # An instance attribute hides the registered parameter of the same name.
                vars(slot.owner)[slot.attribute] = self._column_slice(index, dtype)
                stack.callback(vars(slot.owner).pop, slot.attribute)
            output = self._forward(*args, **kwargs)
        # A caller's in-place change to a view would drop the hook by which FSDP2 starts the backward pass.
        is_view = isinstance(output, Tensor) and output.requires_grad and output._is_view()
        return output.clone() if is_view and isinstance(self.unit, FSDPModule) else output

    def release(self) -> None:
        """Frees the gathered weights, so that the next forward pass reads the shards again."""
        if isinstance(self.unit, FSDPModule) and not self.holding and not in_backward_pass():
            self.unit.reshard()

    def _column_slice(self, index: int, dtype: torch.dtype) -> Tensor:
        slot = self.slots[index]
        parameter = slot.parameter
        if isinstance(self.unit, FSDPModule):
            # FSDP2 registers the gathered copy in the shard's place and leaves it there until the backward pass.
            # An optimizer built in between would train that copy, to no effect.
            if parameter is not self._shards[index]:
                self._gathered[index] = parameter
                slot.owner._parameters[slot.attribute] = self._shards[index]
            parameter = self._gathered[index]
        tensor = _AsLocal.apply(parameter) if isinstance(parameter, DTensor) else parameter
        if 0 in slot.column_shape:
            tensor = tensor.to(slot.grid.device).reshape(slot.column_shape)
        elif slot.bypasses_fsdp:
            tensor = slot.grid.row_axis.gather(tensor.to(slot.grid.device), slot.column_shape[0], dim=0)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def _before(self, *_: Any) -> None:
        self.release()

    def _after(self, *_: Any) -> None:
        if not torch.is_grad_enabled():
            self.release()


def units_of(model: nn.Module) -> list[LocalForward]:
    return [module.forward for module in model.modules() if isinstance(module.forward, LocalForward)]


@contextmanager
def weights_held(model: nn.Module) -> Iterator[None]:
    """Gathers each weight once for several passes, unless the model saves memory. The shards must not change."""
    units = [unit for unit in units_of(model) if unit.keeps_for_backward]
    for unit in units:
        unit.release()
        unit.holding = True
    try:
        yield
    finally:
        for unit in units:
            unit.holding = False
    for unit in units:
        unit.release()


def set_last_micro_batch(model: nn.Module, last: bool) -> None:
    """Until the last micro-batch of a step, a model that does not save memory adds up its gradients locally."""
    for unit in units_of(model):
        if unit.keeps_for_backward and isinstance(unit.unit, FSDPModule):
            unit.unit.set_requires_gradient_sync(last, recurse=False)
            unit.unit.set_reshard_after_backward(last, recurse=False)
