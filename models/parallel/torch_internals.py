"""Every private name of torch that vit2d uses, each with its reason. Nothing else in the source may use one."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, cast

import torch
import torch._dynamo
import torch.distributed as dist
from torch import Tensor, nn
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.autograd.graph import Node
from torch.autograd.variable import Variable
from torch.distributed.tensor import DTensor
from torch.torch_version import TorchVersion
from torch.utils import _pytree

_MEAN_REDUCTION = 1  # at::Reduction::Mean


def fsdp_holds_integers() -> bool:
    return TorchVersion(torch.__version__) >= "2.14"


# Operations on lists of tensors take one kernel launch where a loop takes hundreds. They have no public names.
add_each_ = torch._foreach_add_
lerp_each_ = torch._foreach_lerp_
multiply_each = torch._foreach_mul
multiply_each_ = torch._foreach_mul_
norm_of_each = torch._foreach_norm


def swap_each_(tensors: list[Tensor], others: list[Tensor]) -> None:
    """Exchanges the values of two lists of tensors."""
    copies = multiply_each(tensors, 1)
    torch._foreach_copy_(tensors, others)
    torch._foreach_copy_(others, copies)


# These take nested outputs apart and put them together again. They have no public names.
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten


# The compiler traces functional collectives, keeps their order on all ranks, and keeps their inputs alive until the
# wait. Their Python wrappers return a tensor subclass that costs host time, so these call the operators themselves.


def start_all_gather(shard: Tensor, ranks: int, group_name: str) -> Tensor:
    return _call(torch.ops._c10d_functional.all_gather_into_tensor.default, shard, ranks, group_name)


def start_reduce_scatter(partial_sum: Tensor, ranks: int, group_name: str) -> Tensor:
    return _call(torch.ops._c10d_functional.reduce_scatter_tensor.default, partial_sum, "sum", ranks, group_name)


def start_all_reduce(partial_sum: Tensor, group_name: str) -> Tensor:
    return _call(torch.ops._c10d_functional.all_reduce.default, partial_sum, "sum", group_name)


def start_all_to_all(flat: Tensor, sent: list[int], received: list[int], group_name: str) -> Tensor:
    return _call(torch.ops._c10d_functional.all_to_all_single.default, flat, received, sent, group_name)


def wait_for(buffer: Tensor) -> Tensor:
    arrived = _call(torch.ops._c10d_functional.wait_tensor.default, buffer)
    # That is `buffer` itself. On torch 2.11, a traced autograd function that returns one of its earlier tensors
    # under another name gets a gradient of zeros.
    return arrived.view_as(arrived) if torch.compiler.is_compiling() else arrived


def _call(operator: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Calls an operator below autograd. Its own gradient rule is not wanted, and even skipping it runs Python code."""
    if torch.compiler.is_compiling():
        return operator(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def registered_group(name: str, make: Callable[[], dist.ProcessGroup]) -> dist.ProcessGroup:
    """Returns the group that functional collectives find under `name`, and makes it if there is none.

    Only torch's own groups are registered by themselves. The table does not keep a group alive, so the caller must.
    """
    table: Any = torch._C._distributed_c10d
    try:
        return table._resolve_process_group(name)
    except RuntimeError:
        group = make()
        table._unregister_process_group(name)
        table._register_process_group(name, group)
        return group


def process_groups() -> list[dist.ProcessGroup]:
    """Returns the live groups that this rank belongs to. torch has no public list of them."""
    return list(dist.distributed_c10d._world.pg_map)


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's shard, outside autograd. `to_local` takes thirty times as long."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def placed_like(parameter: Tensor, shard: Tensor) -> Tensor:
    """Wraps `shard` as a tensor that is sharded like `parameter`. `from_local` would copy an offloaded one."""
    return DTensor(shard, parameter._spec, requires_grad=False) if isinstance(parameter, DTensor) else shard


class _Shards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.parameters = parameters
        ctx.set_materialize_grads(False)
        return tuple(local(parameter).detach() for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        placed = []
        for parameter, gradient in zip(ctx.parameters, gradients, strict=True):
            if gradient is None and not local(parameter).numel():
                gradient = torch.zeros_like(local(parameter))  # the other ranks have one, and expect this rank to
            placed.append(None if gradient is None else placed_like(parameter, gradient.contiguous()))
        return tuple(placed)


def differentiable_shards(parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    """Does `to_local` for many parameters in one autograd node, with gradients that are laid out exactly like them.

    In torch 2.11 `to_local`'s gradient can get other strides on an uneven shard. Autograd then copies it, by a
    collective that the other ranks never join.
    """
    return _Shards.apply(*parameters) if parameters else ()


def registered_parameters(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own table. `setattr` is slow and takes only leaves, so FSDP2 writes here too."""
    return module._parameters


def has_hooks(module: nn.Module) -> bool:
    """Returns whether `module` has any hook. The compiler does not notice one that only some blocks have."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def children_of(module: nn.Module) -> Any:
    """Returns `children()` without its bookkeeping, which would be paid for every layer and step."""
    return module._modules.values()


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    """Returns whether a buffer is saved. Only `state_dict` tells, and it would run FSDP2's hooks and the user's."""
    return buffer_name not in module._non_persistent_buffers_set


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Returns whether `parameter` has hooks that FSDP2 would run as soon as it has started a reduce-scatter."""
    return bool(parameter._post_accumulate_grad_hooks)


def is_view(tensor: Tensor) -> bool:
    """Returns whether `tensor` is a view of another. torch has no public way to ask."""
    return tensor._is_view()


def in_backward_pass() -> bool:
    """Returns True while a forward pass is being recomputed. torch's checkpointing does not tell its function."""
    return torch._C._current_graph_task_id() != -1


def is_mean_over(node: Node, samples: int) -> bool:
    """Returns whether `node` is a loss with reduction="mean", or the mean of a tensor of length `samples`."""
    saved: Any = node
    if node.name().startswith("MeanBackward"):
        return tuple(saved._saved_self_sym_sizes[:1]) == (samples,)
    return hasattr(saved, "_saved_reduction") and saved._saved_reduction == _MEAN_REDUCTION


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Calls `callback` when the running backward pass ends. There is no other way, and DDP and FSDP2 use it too."""
    Variable._execution_engine.queue_callback(callback)


@contextmanager
def recompile_limit(graphs: int) -> Iterator[None]:
    """Raises the compiler's limit of graphs per function, since all blocks share one function.

    `torch.compile` takes no such argument in torch 2.11.
    """
    before = torch._dynamo.config.recompile_limit
    torch._dynamo.config.recompile_limit = max(graphs, before)
    try:
        yield
    finally:
        torch._dynamo.config.recompile_limit = before


def silence_compiler_notices() -> None:
    """Keeps out of a run's output two notices that its user can do nothing about."""
    # Triton 3.9 says that this default will change.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    # Inductor says that it could not prepare to time a product whose bias is a view, even when it times none.
    log = logging.getLogger("torch._inductor.select_algorithm")
    log.addFilter(lambda record: "tensor meta failed for Extern Choice" not in str(record.msg))


def inductor_cache_folder() -> Path:
    """Returns where `torch.compile` keeps its kernels. Only this function knows the default."""
    return Path(cache_dir())


def configure_allocator(settings: str) -> None:
    """Applies settings as in PYTORCH_ALLOC_CONF. That variable may have been read already, and children inherit it."""
    torch._C._accelerator_setAllocatorSettings(settings)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Calls oneDNN's fp32 matrix product, by its only entry that takes ordinary tensors."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def has_onednn_linear() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def default_store() -> dist.Store:
    """Returns the job's key-value store, which still works when the ranks' collectives are out of step."""
    return dist.distributed_c10d._get_default_store()


def nccl_flight_record() -> bytes:
    """Returns JSON of this rank's latest NCCL collectives. Only builds with NCCL have it."""
    bindings: Any = torch._C._distributed_c10d
    backend = cast(Any, dist.group.WORLD)._get_backend(torch.device("cuda"))
    if backend.name() == "nccl2":  # what "nccl" means in torch 2.16
        return bindings._dump_fr_trace_json(backend="nccl2")
    return bindings._dump_nccl_trace_json()


@contextmanager
def loader_timeout(iterator: Any, seconds: float) -> Iterator[None]:
    """Sets a timeout for `next` alone. A DataLoader's own also covers an epoch's start, which cannot be retried."""
    before = iterator._timeout
    iterator._timeout = seconds
    try:
        yield
    finally:
        iterator._timeout = before


def loader_workers(iterator: Any) -> list[BaseProcess]:
    return list(iterator._workers)


class FsdpState:
    """What `fully_shard` made for one or several modules, driven by calls in place of its hooks.

    Its hooks for several modules require that all of them run, once each. These calls are the two that
    `register_fsdp_forward_method` puts around a method, and they can enclose any of the modules.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._state = cast(Any, module)._get_fsdp_state()
        self._state._pre_forward_hook_handle.remove()
        self._state._post_forward_hook_handle.remove()
        self._group = self._state._fsdp_param_group
        self._parameters = [] if self._group is None else self._group.fsdp_params

    def gather_as_plain_tensors(self) -> None:
        """Stops FSDP2 from wrapping gathered weights and gradients in DTensors, which costs the host the most."""
        for parameter in self._parameters:
            parameter.is_dtensor = False
            parameter._unsharded_dtensor_spec = None

    def drop_unused_gather(self) -> None:
        """Frees weights that were prefetched for a module that did not run. FSDP2 would use them after an update."""
        if self._group is not None and self._group._all_gather_result is not None:
            self._group.wait_for_unshard()
            self._group.reshard()

    def become_root(self) -> None:
        """Makes this FSDP2's root, which would otherwise be whichever module runs first."""
        self._state._lazy_init()

    def pre_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._state._pre_forward(self._module, args, kwargs)

    def post_forward(self, output: Any) -> Any:
        return self._state._post_forward(self._module, (), output)
