"""Noticing parameters that are trained beside a sharded model without being on its grid."""

import inspect
from functools import partial

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from ..errors import InputError
from .mesh import Mesh


def watch_for_unsharded_parts(sharded: nn.Module, grid: Mesh) -> None:
    """Makes such a parameter raise an error if it gets a gradient, which would be that of its row's samples alone.

    A module does not know its parents, but while it runs they are on the call stack.
    """
    outermost, frame = sharded, inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        caller = frame.f_locals.get(code.co_varnames[0]) if code.co_name == "forward" and code.co_argcount else None
        if isinstance(caller, nn.Module) and any(member is sharded for member in caller.modules()):
            outermost = caller
        frame = frame.f_back
    synchronised: set[Tensor] = set()
    for module in outermost.modules():
        if vars(module).get("fsdp_group"):
            synchronised.update(module.parameters(recurse=False))
        elif isinstance(module, DistributedDataParallel | FullyShardedDataParallel | FSDPModule):
            synchronised.update(module.parameters())
    for name, parameter in outermost.named_parameters():
        if parameter.requires_grad and parameter not in synchronised:
            parameter.register_hook(partial(_refuse, name, type(outermost).__name__.removeprefix("FSDP"), str(grid)))


def _refuse(name: str, model: str, grid: str, gradient: Tensor) -> None:
    raise InputError(
        f"{name} of {model} is not on the grid, so on {grid} each row would train a copy of its own. "
        "Pass the whole model to grid.shard before its first forward pass."
    )
