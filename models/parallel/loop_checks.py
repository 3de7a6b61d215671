"""Errors for mistakes in a user's own training loop that would otherwise train to a wrong result in silence.

Each check runs in a model's first few passes only. None uses a collective, which would hang a loop in which only some
ranks reach the check.
"""

import inspect
import json
import sys
import threading
import time
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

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
from .torch_internals import default_store, is_mean_over, tree_flatten

_PEER_WAIT_SECONDS = 10.0
_POLL_SECONDS = 0.01
_SAME_GRADIENT_TOLERANCE = 1e-3  # a GPU's kernels do not repeat exactly
# Autograd nodes between a loss and its terms that are not taken for a correction for the size of a share. A division
# is one of them, since it is usually by the number of accumulated micro-batches.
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


class PeerExchange:
    """Swaps small values with another rank through the job's store, and gives up if that rank sends none."""

    def __init__(self, rank: int, timeout: timedelta) -> None:
        """`timeout` is the grid's. The other ranks may wait in a collective meanwhile, so this gives up sooner."""
        self.rank = rank
        self._timeout = timeout

    def swap(self, peer: int, topic: str, values: list[float]) -> list[float] | None:
        """Posts `values`, and returns what `peer` posts on the same topic, or None."""
        store = default_store()
        turns_key = f"vit2d/{topic}/{self.rank}"
        turn = store.add(turns_key, 1)
        store.set(f"{turns_key}/{turn}", json.dumps(values))
        peer_key = f"vit2d/{topic}/{peer}/{turn}"
        deadline = time.monotonic() + min(_PEER_WAIT_SECONDS, self._timeout.total_seconds() / 2)
        while not store.check([peer_key]):
            if time.monotonic() > deadline:
                store.add(turns_key, -1)  # so that the ranks' turns stay in step
                store.delete_key(f"{turns_key}/{turn}")
                return None
            time.sleep(_POLL_SECONDS)
        return json.loads(store.get(peer_key))


class OptimizerCheck:
    """Refuses an optimizer's unsharded parameters if their gradients differ between rows, as in `head(body(x))`.

    Equal gradients pass, so a head under DDP or on gathered features does. Each optimizer is checked once, when it
    is known to step along with a sharded model: at its first step if it has sharded parameters, or else at a step
    that a forward pass separates from its previous one.
    """

    def __init__(self, exchange: PeerExchange, peer: int, grid_name: str) -> None:
        """`peer` is a rank that has other samples."""
        self._exchange = exchange
        self._peer = peer
        self._grid_name = grid_name
        self._passes = 0
        self._passes_at_last_step: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._checked: WeakSet[Optimizer] = WeakSet()

    def count_forward_pass(self) -> None:
        if not self._passes:
            register_optimizer_step_pre_hook(self._before_step)
        self._passes += 1

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in self._checked:
            return
        if optimizer in self._passes_at_last_step:
            is_due = self._passes > self._passes_at_last_step[optimizer]
        else:
            is_due = any(isinstance(parameter, DTensor) for parameter in _parameters_of(optimizer))
        self._passes_at_last_step[optimizer] = self._passes
        if is_due:
            self._checked.add(optimizer)
            self._compare_gradients(optimizer)

    def _compare_gradients(self, optimizer: Optimizer) -> None:
        # A tensor that is no nn.Parameter, such as an input that is being optimised, may well be a row's own.
        gradients = [
            parameter.grad
            for parameter in _parameters_of(optimizer)
            if isinstance(parameter, nn.Parameter) and not isinstance(parameter, DTensor) and parameter.grad is not None
        ]
        if not gradients:
            return
        shapes = [tuple(gradient.shape) for gradient in gradients]
        norms = [gradient.float().norm().item() for gradient in gradients]
        peer_norms = self._exchange.swap(self._peer, f"gradient norms/{seed_for(str(shapes))}", norms)
        if peer_norms is None:
            return
        # Relative to the largest norm, since a gradient that should be zero is all rounding error.
        tolerance = _SAME_GRADIENT_TOLERANCE * max(*norms, *peer_norms)
        for shape, norm, peer_norm in zip(shapes, norms, peer_norms, strict=True):
            if abs(norm - peer_norm) > tolerance:
                raise InputError(
                    f"{type(optimizer).__name__} has a parameter of shape {shape} that is not on the grid, so on "
                    f"{self._grid_name} each row would train a copy of its own. Pass its module to grid.shard before "
                    "you build the optimizer."
                )


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class MeanLossCheck:
    """Refuses a loss that is the mean over one row's samples when the shares are unequal.

    Gradients are averaged over the rows, so the samples of a short share would count for more than the others.
    """

    def __init__(self, exchange: PeerExchange, ranks_per_batch_shard: int) -> None:
        self._exchange = exchange
        self._ranks_per_batch_shard = ranks_per_batch_shard
        self._index = exchange.rank // ranks_per_batch_shard  # on the batch axis
        self.unequal_shares: list[int] | None = None  # of the latest batch that was split with gradients enabled

    def watch(self, model: nn.Module, output: Any) -> bool:
        """Checks the loss when the backward pass reaches `output`, if that may be of an unequal share.

        Returns whether it will.
        """
        shares = self.unequal_shares
        if shares is None:
            return False
        watched = [
            tensor
            for tensor in tree_flatten(output)[0]
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None and tensor.shape[:1] == (shares[self._index],)
        ]
        if not watched or not any(parameter.requires_grad for parameter in model.parameters()):
            return False
        for tensor in watched:
            tensor.grad_fn.metadata[_MODEL_OUTPUT] = True  # type: ignore[index, union-attr]
            tensor.register_hook(partial(self._check_loss, shares, threading.get_ident()))
        return True

    def _check_loss(self, shares: list[int], thread: int, gradient: Tensor) -> None:
        self.unequal_shares = None
        loss = _running_loss(thread)
        if loss is None:
            return
        samples = shares[self._index]
        has_mean = any(is_mean_over(term, samples) and _reaches_model_output(term) for term in _unweighted_terms(loss))
        if has_mean and self._other_row_agrees(shares):
            raise InputError(
                f"the loss is a mean over this row's samples, and the rows have {shares} of them, so the gradient "
                "would not be the whole batch's. Compute the losses with reduction='none', and call "
                "grid.mean(losses).backward()."
            )

    def _other_row_agrees(self, shares: list[int]) -> bool:
        """Returns whether a row with another number of samples has found the same mistake.

        If not, the model ran on another batch than the latest that was split, and this row's length fits by chance.
        """
        other = next(index for index, samples in enumerate(shares) if samples != shares[self._index])
        return self._exchange.swap(other * self._ranks_per_batch_shard, f"mean loss/{shares}", []) is not None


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
