"""FSDP2 over the rows and replicas: groups of modules whose weights are all-gathered together.

A group is *open* while one of its modules runs. With one row and one replica it needs no FSDP2, unless it offloads.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ..errors import InputError
from ..layer_settings import MAX_OVERLAP
from .collectives import PendingCollective
from .layout import Use
from .loop_checks import refuse_unsharded_siblings
from .mesh import Mesh
from .randomness import torch_seeded
from .slot import Slot
from .torch_internals import FsdpState, differentiable_shards, in_backward_pass, is_view, local, registered_parameters

T = TypeVar("T")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# By memory mode: how many groups' reduce-scatters may be unfinished, and how many groups' weights are prefetched.
_PENDING_REDUCTIONS = {"fast": 6, "saving": 1}
_PREFETCHED_GROUPS = {"fast": 8, "saving": 1}
# More than one, since a body is often called alone before a head is built for it.
_PASSES_CHECKED = 5


@dataclass(frozen=True)
class ShardOptions:
    """The options of `Grid.shard`."""

    seed: int = 0
    dtype: torch.dtype = torch.float32
    precision: str = "fp32"
    memory: str = "fast"
    offload: bool = False
    bf16_weights: tuple[str, ...] = ()
    overlap: int | str = "auto"

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"precision must be fp32, bf16 or fp16, not '{self.precision}'")
        if self.memory not in ("fast", "saving"):
            raise InputError(f"memory must be fast or saving, not '{self.memory}'")
        if self.overlap != "auto" and not (type(self.overlap) is int and 1 <= self.overlap <= MAX_OVERLAP):
            raise InputError(f"overlap must be auto or a whole number from 1 to {MAX_OVERLAP}, not {self.overlap!r}")

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return PRECISIONS[self.precision]

    @property
    def saves_memory(self) -> bool:
        return self.memory == "saving"


class FsdpGroup:
    """Modules whose weights are all-gathered over the rows together.

    While the group is open, each parameter is replaced by this column's slice as a plain tensor. At all other times
    `parameters()` gives the shards that an optimizer needs. FSDP2 alone would leave its gathered copies there until
    the backward pass, and an optimizer built in between would train those, to no effect.
    """

    def __init__(self, grid: Mesh, options: ShardOptions, modules: Sequence[nn.Module]) -> None:
        self.grid = grid
        self.options = options
        self.modules = modules
        self.slots: list[Slot] = []
        self.fsdp: FsdpState | None = None
        self.root = self  # the group of the outermost module that was sharded
        self.prefetched: list[FsdpState] = []  # inner groups whose all-gathers may start before their turn
        self.seeds_ordinary_layers = False
        self.keeps_weights = False  # whether gathered weights stay from one micro-batch to the next

        # The state of the current forward pass.
        self.is_open = False
        self.dtype = options.dtype  # in which the weights are used
        self.casts: dict[tuple[nn.Module, str], Tensor] = {}  # weights that have been cast to that dtype
        self.arriving: list[tuple[list[int], PendingCollective]] = []  # slots' indices, and their all-gather
        self.column_slices: list[Tensor] = []  # one per slot
        self._shards: list[Tensor] = []  # one per slot
        self._contexts = ExitStack()

        # Looked up once, to save the host's time in every step. The integers are indices into `slots`.
        self._registrations: list[tuple[dict[str, Any], str]] = []
        self._initial_dtypes: list[torch.dtype] = []
        self._fsdp_copies: dict[int, Tensor] = {}
        self._bypassing_fsdp: list[int] = []
        self._used_whole_by_shape: dict[tuple[int, ...], list[int]] = {}

        self._seeded_passes = 0
        self._sibling_checks_left = _PASSES_CHECKED
        self._loss_checks_left = _PASSES_CHECKED

    def add(self, slots: Sequence[Slot]) -> None:
        for index, slot in enumerate(slots, start=len(self.slots)):
            if slot.bypasses_fsdp:
                self._bypassing_fsdp.append(index)
            if slot.declaration and slot.declaration.use is Use.WHOLE:
                self._used_whole_by_shape.setdefault(slot.layout.stored_shape, []).append(index)
            self._registrations.append((registered_parameters(slot.owner), slot.attribute))
            self._initial_dtypes.append(slot.parameter.dtype)
        self.slots += slots

    def run(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Calls `function` with the group open."""
        if self.is_open:
            return function(*args, **kwargs)
        try:
            args, kwargs = self._open(args, kwargs)
            return self._finish(function(*args, **kwargs))
        finally:
            self._close()

    def reopened(self) -> "_Reopened":
        """Returns the context for activation checkpointing's second forward pass within the group."""
        return _Reopened(self)

    def open_around_calls(self, module: nn.Module) -> None:
        """Opens the group around each call of an ordinary module, which does not know to call `run`."""
        module.register_forward_pre_hook(self._pre_forward_hook, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._forward_hook)
        module.register_forward_hook(self._closing_hook, always_call=True)

    @torch.compiler.disable
    def receive_whole_vectors(self) -> None:
        """Waits for the weights that are all-gathered over the columns, such as the norms'.

        Those all-gathers start when the group opens, so that they overlap with that of the first layer's input.
        """
        while self.arriving:
            indices, all_gather = self.arriving.pop()
            for index, vector in zip(indices, all_gather.wait().unbind(), strict=True):
                _give_to_layers(self.slots[index], vector)

    def release(self) -> None:
        """Frees the gathered weights, so that the next forward pass reads the shards again."""
        if self.fsdp is not None and not self.keeps_weights and not in_backward_pass():
            cast(Any, self.modules[0]).reshard()

    def set_last_micro_batch(self, last: bool) -> None:
        """Delays the reduce-scatter of the gradients until a step's last micro-batch, unless memory is saved."""
        if self.fsdp is not None and not self.options.saves_memory:
            cast(Any, self.modules[0]).set_requires_gradient_sync(last, recurse=False)
            cast(Any, self.modules[0]).set_reshard_after_backward(last, recurse=False)

    @torch.compiler.disable
    def _open(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        self.is_open = True
        self._enter_contexts()
        if self is self.root and self.grid.averages_gradients:
            self._watch_for_unsharded_parameters()
        if self.fsdp is None:
            self._shards = self._registered()
        else:
            assert self.root.fsdp is not None
            self.root.fsdp.become_root()
            self.release()
            # During a recomputation FSDP2's copies are registered, and the shards are those of the forward pass.
            if not in_backward_pass():
                self._shards = self._registered()
            args, kwargs = self.fsdp.pre_forward(args, kwargs)
        self._install(self._gather_column_slices())
        return args, kwargs

    @torch.compiler.disable
    def _finish(self, output: T) -> T:
        self.receive_whole_vectors()
        if self.fsdp is None:
            return output
        for inner in self.prefetched:
            inner.drop_unused_gather()
        output = self.fsdp.post_forward(_without_views(output))
        if not torch.is_grad_enabled():
            self.release()
        elif self is self.root:
            self._watch_for_mean_loss(output)
        return output

    @torch.compiler.disable
    def _close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        for slot, shard in zip(self.slots, self._shards, strict=False):
            slot.register(shard)
        self.arriving.clear()
        self.casts.clear()
        self._contexts.close()

    def _enter_contexts(self) -> None:
        if torch.is_inference_mode_enabled():
            # FSDP2 keeps the buffers of its first pass, and could not train with ones made in inference mode.
            self._contexts.enter_context(torch.inference_mode(False))
            self._contexts.enter_context(torch.no_grad())
        if self.options.autocast_dtype is not None and self.slots:
            self._contexts.enter_context(torch.autocast(self.grid.device.type, self.options.autocast_dtype))
        if self.seeds_ordinary_layers and self.grid.rng_key is None:
            # Columns repeat the work of ordinary layers, so they must draw the same dropout masks for them.
            self._seeded_passes += 1
            purpose = (self.options.seed, "ordinary layers", self._seeded_passes, self.grid.batch_axis.index)
            self._contexts.enter_context(torch_seeded(self.grid.device, *purpose))

    def _registered(self) -> list[Tensor]:
        """Returns the tensor that is registered for each slot at present."""
        return [table[attribute] for table, attribute in self._registrations]

    def _gather_column_slices(self) -> list[Tensor]:
        """Returns this column's slice of each parameter as a plain tensor, whole along the rows."""
        tensors = self._registered()
        if self.fsdp is not None:
            # FSDP2 registers its copy only when it all-gathers, and not again while the weights are kept.
            for index, shard in enumerate(self._shards):
                if tensors[index] is not shard:
                    self._fsdp_copies[index] = tensors[index]
                tensors[index] = self._fsdp_copies.get(index, shard)

        dtensors = [index for index, tensor in enumerate(tensors) if isinstance(tensor, DTensor)]
        trainable = [index for index in dtensors if tensors[index].requires_grad]
        for index, shard in zip(trainable, differentiable_shards([tensors[index] for index in trainable]), strict=True):
            tensors[index] = shard
        for index in dtensors:
            tensors[index] = local(tensors[index])

        for index in self._bypassing_fsdp:
            shape = self.slots[index].column_shape
            shard = tensors[index].to(self.grid.device)
            if 0 in shape:
                tensors[index] = shard.reshape(shape)
            else:
                tensors[index] = self.grid.row_axis.all_gather(shard, shape[0], dim=0)
        return tensors

    def _install(self, column_slices: list[Tensor]) -> None:
        """Puts the slices in place of the parameters, and starts to all-gather those that are used whole."""
        stored_dtype = self._stored_dtype()
        device = self.grid.device.type
        self.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else stored_dtype
        self.column_slices = column_slices
        for slot, tensor, registered in zip(self.slots, column_slices, self._registered(), strict=True):
            if slot.declaration is None:
                slot.register(tensor.to(stored_dtype) if tensor.is_floating_point() else tensor)
                continue
            if tensor is not registered:
                slot.register(tensor)
            _give_to_layers(slot, tensor)
        if self.grid.cols == 1:
            return
        for (vectors, length), indices in self._used_whole_by_shape.items():
            join = torch.cat if vectors == 1 else torch.stack
            joined = join([column_slices[index] for index in indices])  # [slots, ..., this column's length]
            self.arriving.append((indices, self.grid.column_axis.start_all_gather(joined.to(self.dtype), length)))

    def _stored_dtype(self) -> torch.dtype:
        """Returns the weights' dtype: that of the options, unless a call such as `model.double()` has changed it."""
        for shard, initial_dtype in zip(self._shards, self._initial_dtypes, strict=True):
            if shard.dtype != initial_dtype:
                return shard.dtype
        return self.options.dtype

    def _watch_for_unsharded_parameters(self) -> None:
        if self._sibling_checks_left and torch.is_grad_enabled():
            self._sibling_checks_left -= 1
            refuse_unsharded_siblings(self.modules[0], str(self.grid))
        if self.grid.optimizer_check is not None and self.grid.rng_key is None:
            self.grid.optimizer_check.count_forward_pass()

    def _watch_for_mean_loss(self, output: Any) -> None:
        check = self.grid.mean_loss_check
        if check is None or not self._loss_checks_left or self.grid.rng_key is not None:
            return
        if check.watch(self.modules[0], output):
            self._loss_checks_left -= 1

    def _pre_forward_hook(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        self._close()  # torch runs no hook after a KeyboardInterrupt
        return self._open(args, kwargs)

    def _forward_hook(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._finish(output)

    def _closing_hook(self, *_: Any) -> None:
        self._close()


class _Reopened:
    """Registers the forward pass's column slices again, which FSDP2 has refilled by the time of the backward pass.

    It is a class because it is entered once for each backward pass through the same graph.
    """

    def __init__(self, group: FsdpGroup) -> None:
        self._group = group

    def __enter__(self) -> None:
        group = self._group
        self._was_open = group.is_open
        self._registered = [slot.parameter for slot in group.slots]
        group.is_open = True
        for slot, tensor in zip(group.slots, group.column_slices, strict=True):
            slot.register(tensor)

    def __exit__(self, *_: object) -> None:
        group = self._group
        group.is_open = self._was_open
        for slot, tensor in zip(group.slots, self._registered, strict=True):
            slot.register(tensor)
        group.casts.clear()


def fsdp_group_of(module: nn.Module) -> FsdpGroup | None:
    return vars(module).get("fsdp_group")


def needs_fsdp(grid: Mesh, options: ShardOptions) -> bool:
    return grid.device.type != "meta" and (grid.averages_gradients or options.offload)


def apply_fsdp(grid: Mesh, options: ShardOptions, modules: Sequence[nn.Module], slots: Sequence[Slot]) -> FsdpState:
    """Calls `fully_shard` on one group's `modules`, whose parameters are `slots`."""
    # An ordinary module may need its weights in fp32 under autocast, as BatchNorm does.
    param_dtype = options.autocast_dtype if all(slot.declaration for slot in slots) else None
    reduce_dtype = options.dtype if param_dtype else None
    bypassing = [slot for slot in slots if slot.bypasses_fsdp]
    fully_shard(
        modules[0] if len(modules) == 1 else list(modules),  # type: ignore[arg-type]
        mesh=grid.mesh[("replicas", "rows") if grid.replicas > 1 else "rows"],
        reshard_after_forward=options.saves_memory,
        mp_policy=MixedPrecisionPolicy(param_dtype, reduce_dtype, cast_forward_inputs=False),
        offload_policy=CPUOffloadPolicy(pin_memory=grid.device.type == "cuda") if options.offload else OffloadPolicy(),
        ignored_params={slot.parameter for slot in bypassing},
    )
    if options.offload:
        for slot in bypassing:
            slot.register(nn.Parameter(slot.parameter.detach().cpu(), slot.parameter.requires_grad))
    max_pending = 0 if options.offload else _PENDING_REDUCTIONS[options.memory]  # offloading reads a gradient at once
    shards = [slot.parameter for slot in slots if not slot.bypasses_fsdp]
    grid.transport.set_fsdp_collectives(modules[0], shards, grid.rows, grid.replicas, max_pending)
    state = FsdpState(modules[0])
    state.gather_as_plain_tensors()
    return state


def set_prefetching(root: FsdpGroup, inner: Sequence[FsdpGroup], options: ShardOptions) -> None:
    """Lets the all-gathers of the `inner` groups, which run in this order, start before their turn."""
    transport = root.grid.transport
    transport.set_fsdp_prefetching([group.modules[0] for group in inner], _PREFETCHED_GROUPS[options.memory])
    if not transport.runs_ahead:
        root.prefetched += [group.fsdp for group in inner if group.fsdp is not None]


def _give_to_layers(slot: Slot, tensor: Tensor) -> None:
    """Makes `tensor` the weight that `PartitionedLayer.local` returns for `slot`."""
    for _, owner, attribute in slot.holders:
        vars(owner)["weights"][attribute] = tensor


def _without_views(output: Any) -> Any:
    """Clones the views in `output`. An in-place change to one would drop the hook that starts FSDP2's backward pass."""
    if type(output) in (list, tuple):
        return type(output)(_without_views(item) for item in output)
    if type(output) is dict:
        return {name: _without_views(item) for name, item in output.items()}
    if isinstance(output, Tensor) and output.requires_grad and is_view(output):
        return output.clone()
    return output
