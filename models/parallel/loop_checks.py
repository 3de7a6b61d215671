"""Errors for mistakes in a user's own training loop that would otherwise train to a wrong result in silence."""

import inspect
import json
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..errors import InputError
from .randomness import seed_for
from .torch_internals import default_store, is_mean_over

_PEER_WAIT_SECONDS = 10.0
_POLL_SECONDS = 0.01
_SAME_GRADIENT_TOLERANCE = 1e-3  # a GPU's kernels do not repeat exactly
# Autograd nodes between a loss and its terms that cannot be a user's correction for the size of a share.
_UNWEIGHTED_NODES = ("AddBackward", "SubBackward", "NegBackward", "DivBackward", "ToCopyBackward")
_MODEL_OUTPUT = "vit2d model output"


def refuse_unsharded_siblings(sharded: nn.Module, grid_name: str) -> None:
    """Makes each unsharded parameter of the module that calls `sharded` raise an error if it gets a gradient.

    That gradient would come from its row's samples alone.
    """
    outermost = _outermost_caller(sharded)
    synchronised: set[Tensor] = set()
    for module in outermost.modules():
        if vars(module).get("fsdp_group"):
            synchronised.update(module.parameters(recurse=False))
        elif isinstance(module, DistributedDataParallel | FullyShardedDataParallel | FSDPModule):
            synchronised.update(module.parameters())
    model_name = type(outermost).__name__.removeprefix("FSDP")
    for name, parameter in outermost.named_parameters():
        if parameter.requires_grad and parameter not in synchronised:
            parameter.register_hook(partial(_refuse_gradient, name, model_name, grid_name))


def _outermost_caller(sharded: nn.Module) -> nn.Module:
    """Returns the outermost running module that contains `sharded`. Only the call stack knows a module's parents."""
    outermost = sharded
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            caller = frame.f_locals.get(code.co_varnames[0])
            if isinstance(caller, nn.Module) and any(member is sharded for member in caller.modules()):
                outermost = caller
        frame = frame.f_back
    return outermost


def _refuse_gradient(name: str, model_name: str, grid_name: str, gradient: Tensor) -> None:
    raise InputError(
        f"{name} of {model_name} is not on the grid, so on {grid_name} each row would train a copy of its own. "
        "Pass the whole model to grid.shard before its first forward pass."
    )


class OptimizerCheck:
    """Refuses an optimizer's unsharded parameters if their gradients differ between rows, as in `head(body(x))`.

    Equal gradients pass, so a head under DDP or on gathered features does. Each optimizer is checked once, when it
    is known to step along with a sharded model: at its first step if it has sharded parameters, or else at a step
    that a forward pass separates from its previous one.
    """

    def __init__(self, rank: int, peer: int, grid_name: str) -> None:
        """`peer` is a rank that has other samples."""
        self._rank = rank
        self._peer = peer
        self._grid_name = grid_name
        self._passes = 0
        self._passes_at_latest_step = 0
        self._passes_at_own_step: WeakKeyDictionary[Optimizer, int | None] = WeakKeyDictionary()  # None once checked

    def count_forward_pass(self) -> None:
        if not self._passes:
            register_optimizer_step_pre_hook(self._before_step)
        self._passes += 1

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        follows_a_pass = self._passes > self._passes_at_latest_step
        self._passes_at_latest_step = self._passes
        if optimizer in self._passes_at_own_step:
            previous = self._passes_at_own_step[optimizer]
            if previous is None:
                return
            is_due = self._passes > previous
        else:
            is_due = follows_a_pass and any(isinstance(parameter, DTensor) for parameter in _parameters_of(optimizer))
        self._passes_at_own_step[optimizer] = None if is_due else self._passes
        if is_due:
            self._compare_gradients(optimizer)

    def _compare_gradients(self, optimizer: Optimizer) -> None:
        gradients = [parameter.grad for parameter in _parameters_of(optimizer) if parameter.grad is not None]
        gradients = [gradient for gradient in gradients if not isinstance(gradient, DTensor)]
        if not gradients:
            return
        shapes = [tuple(gradient.shape) for gradient in gradients]
        norms = [gradient.double().norm().item() for gradient in gradients]
        peer_norms = self._swap_with_peer(f"vit2d/gradient norms/{seed_for(str(shapes))}", norms)
        if peer_norms is None:
            return
        for shape, norm, peer_norm in zip(shapes, norms, peer_norms, strict=True):
            if abs(norm - peer_norm) > _SAME_GRADIENT_TOLERANCE * max(norm, peer_norm):
                raise InputError(
                    f"{type(optimizer).__name__} has a parameter of shape {shape} that is not on the grid, so on "
                    f"{self._grid_name} each row would train a copy of its own. Pass its module to grid.shard before "
                    "you build the optimizer."
                )

    def _swap_with_peer(self, topic: str, norms: list[float]) -> list[float] | None:
        """Returns the peer's norms, or None if it sends none. A collective would hang if only one rank steps."""
        store = default_store()
        turn = store.add(f"{topic}/{self._rank}", 1)
        store.set(f"{topic}/{self._rank}/{turn}", json.dumps(norms))
        peer_key = f"{topic}/{self._peer}/{turn}"
        deadline = time.monotonic() + _PEER_WAIT_SECONDS
        while not store.check([peer_key]):
            if time.monotonic() > deadline:
                store.add(f"{topic}/{self._rank}", -1)  # so that the ranks' turns stay in step
                store.delete_key(f"{topic}/{self._rank}/{turn}")
                return None
            time.sleep(_POLL_SECONDS)
        return json.loads(store.get(peer_key))


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class MeanLossCheck:
    """Refuses a loss that is the mean over one row's samples when the shares are unequal.

    Gradients are averaged over the rows, so the samples of a short share would count for more than the others.
    """

    def __init__(self, index: int) -> None:
        """`index` is this rank's on the batch axis."""
        self._index = index
        self.unequal_shares: list[int] | None = None  # of the latest batch that was split for training

    def watch(self, output: Any) -> None:
        """Checks the loss when the backward pass reaches a sharded model's `output`."""
        shares = self.unequal_shares
        if shares is None:
            return
        for tensor in _tensors_in(output):
            if tensor.grad_fn is not None and tensor.shape[:1] == (shares[self._index],):
                tensor.grad_fn.metadata[_MODEL_OUTPUT] = True  # type: ignore[index]
                tensor.register_hook(partial(self._check_loss, shares, threading.get_ident()))

    def _check_loss(self, shares: list[int], thread: int, gradient: Tensor) -> None:
        self.unequal_shares = None
        loss = _running_loss(thread)
        if loss is None:
            return
        for term in _unweighted_terms(loss):
            if is_mean_over(term, shares[self._index]) and _reaches_model_output(term):
                raise InputError(
                    f"the loss is a mean over this row's samples, and the rows have {shares} of them, so the gradient "
                    "would not be the whole batch's. Compute the losses with reduction='none', and call "
                    "grid.mean(losses).backward()."
                )


def _running_loss(thread: int) -> Node | None:
    """Returns the node of the loss on which `thread` has called a plain `backward()`, if it has.

    Autograd does not tell a hook where the pass began, and on a GPU it runs the hook in a thread of its own.
    """
    frame = sys._current_frames().get(thread)
    while frame is not None and frame.f_code is not Tensor.backward.__code__:
        frame = frame.f_back
    if frame is None or frame.f_locals["gradient"] is not None or frame.f_locals["inputs"] is not None:
        return None
    return frame.f_locals["self"].grad_fn


def _tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, dict):
        yield from _tensors_in(list(output.values()))
    elif isinstance(output, list | tuple):
        for item in output:
            yield from _tensors_in(item)


def _inputs_of(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def _unweighted_terms(loss: Node) -> list[Node]:
    """Returns the nodes whose results add up to `loss` without being multiplied by anything."""
    terms = []
    seen = {loss}
    waiting = [loss]
    while waiting:
        node = waiting.pop()
        if node.name().startswith(_UNWEIGHTED_NODES):
            waiting += [source for source in _inputs_of(node) if source not in seen]
            seen.update(_inputs_of(node))
        else:
            terms.append(node)
    return terms


def _reaches_model_output(term: Node) -> bool:
    """Returns whether `term` depends on a watched output directly. A custom function between them may be a gather."""
    seen = {term}
    waiting = [term]
    while waiting:
        node = waiting.pop()
        if _MODEL_OUTPUT in node.metadata:  # type: ignore[operator]
            return True
        if not isinstance(node, BackwardCFunction):
            waiting += [source for source in _inputs_of(node) if source not in seen]
            seen.update(_inputs_of(node))
    return False
