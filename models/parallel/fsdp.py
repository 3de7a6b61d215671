"""Modules whose weights are fetched together, as plain tensors, for as long as one of them runs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .collectives import Arriving
from .layout import Use
from .loop_checks import refuse_unsharded_siblings
from .mesh import Mesh
from .options import ShardOptions
from .randomness import torch_seeded
from .slot import Slot
from .torch_internals import FsdpState, differentiable_shards, in_backward_pass, is_view, local, registered_parameters

T = TypeVar("T")
# More than one, since a body is often called alone before a head is built for it.
_PASSES_CHECKED = 5
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class FsdpGroup:
    """While it is open, its modules have this column's slices, whole along the rows, in place of their parameters.

    At all other times `parameters()` gives the shards that an optimizer needs. FSDP2 alone would leave its gathered
    copies there until the backward pass, and an optimizer built in between would train those, to no effect.
    """

    def __init__(self, grid: Mesh, options: ShardOptions, modules: Sequence[nn.Module]) -> None:
        self.grid, self.options, self.modules = grid, options, modules
        self.root = self  # the unit of the outermost module that was sharded
        self.fsdp: FsdpState | None = None
        self.slots: list[Slot] = []
        self.seeds_ordinary_layers = False
        self.fetched_ahead: list[FsdpState] = []  # units within this one whose weights may travel before their turn
        self.holding = False  # whether gathered weights stay from one pass to the next
        self.is_open = False
        self.dtype = options.dtype  # that weights are used in
        self.casts: dict[tuple[nn.Module, str], Tensor] = {}  # weights that this pass has brought to that dtype
        self.arriving: list[tuple[list[int], Arriving]] = []  # vectors to be used whole, with their positions
        self.column_slices: list[Tensor] = []  # of the last pass, one for each slot
        self._first_dtypes: list[torch.dtype] = []
        self._tables: list[tuple[dict[str, Any], str]] = []  # where each slot is registered, for speed
        self._shards: list[Tensor] = []
        self._gathered: dict[int, Tensor] = {}  # FSDP2's copies, by position in `slots`
        self._by_hand: list[int] = []  # positions that FSDP2 does not take
        self._whole: dict[tuple[int, ...], list[int]] = {}  # positions of those that are used whole, by stored shape
        self._contexts = ExitStack()
        self._passes = 0
        self._sibling_checks_left = _PASSES_CHECKED
        self._loss_checks_left = _PASSES_CHECKED

    def add(self, slots: Sequence[Slot]) -> None:
        for position, slot in enumerate(slots, start=len(self.slots)):
            if slot.bypasses_fsdp:
                self._by_hand.append(position)
            if slot.declaration and slot.declaration.use is Use.WHOLE:
                self._whole.setdefault(slot.layout.stored_shape, []).append(position)
        self.slots += slots
        self._tables += [(registered_parameters(slot.owner), slot.attribute) for slot in slots]
        self._first_dtypes += [slot.parameter.dtype for slot in slots]

    def run(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Calls `function` with the unit open."""
        if self.is_open:
            return function(*args, **kwargs)
        try:
            args, kwargs = self._open(args, kwargs)
            return self._finish(function(*args, **kwargs))
        finally:
            self._close()

    def resumed(self) -> "_Resumed":
        """For a recomputation inside the unit, by which time FSDP2 has filled the same tensors again."""
        return _Resumed(self)

    def surround(self, module: nn.Module) -> None:
        """Opens the unit around each call of an ordinary module, which does not know to call `run`."""
        module.register_forward_pre_hook(self._before_ordinary, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._after_ordinary)
        module.register_forward_hook(self._after_ordinary_or_error, always_call=True)

    @torch.compiler.disable
    def receive_whole_vectors(self) -> None:
        """They travel from the opening until a layer asks, so that they share a round trip with its input."""
        while self.arriving:
            positions, arriving = self.arriving.pop()
            for position, vector in zip(positions, arriving.wait().unbind(), strict=True):
                self._give(self.slots[position], vector)

    def release(self) -> None:
        """Frees the gathered weights, so that the next forward pass reads the shards again."""
        if self.fsdp is not None and not self.holding and not in_backward_pass():
            cast(Any, self.modules[0]).reshard()

    def set_last_micro_batch(self, last: bool) -> None:
        """Until the last micro-batch of a step, a unit that does not save memory adds up its gradients locally."""
        if self.fsdp is not None and not self.options.saves_memory:
            cast(Any, self.modules[0]).set_requires_gradient_sync(last, recurse=False)
            cast(Any, self.modules[0]).set_reshard_after_backward(last, recurse=False)

    @torch.compiler.disable
    def _open(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        self.is_open = True
        self._enter_contexts()
        if self is self.root and self.grid.averages_gradients:
            self._watch_for_unsharded_parameters()
        if self.fsdp is not None:
            assert self.root.fsdp is not None
            self.root.fsdp.become_root()
            self.release()
        # During a recomputation FSDP2 has its copies registered, and the shards are those of the pass before.
        if self.fsdp is None or not in_backward_pass():
            self._shards = self._registered()
        if self.fsdp is not None:
            args, kwargs = self.fsdp.before(args, kwargs)
        self._hand_out(self._column_slices())
        return args, kwargs

    @torch.compiler.disable
    def _finish(self, output: T) -> T:
        self.receive_whole_vectors()
        if self.fsdp is None:
            return output
        for inner in self.fetched_ahead:
            inner.drop_unused_gather()
        output = self.fsdp.after(_without_views(output))
        if not torch.is_grad_enabled():
            self.release()
        elif self is self.root and self._loss_checks_left and self.grid.mean_loss_check.unequal_shares:
            self._watch_for_mean_loss(output)
        return output

    def _watch_for_unsharded_parameters(self) -> None:
        if self._sibling_checks_left and torch.is_grad_enabled():
            self._sibling_checks_left -= 1
            refuse_unsharded_siblings(self.modules[0], str(self.grid))
        if self.grid.optimizer_check is not None and self.grid.place is None:
            self.grid.optimizer_check.count_forward_pass()

    def _watch_for_mean_loss(self, output: Any) -> None:
        if self.grid.place is None and any(parameter.requires_grad for parameter in self.modules[0].parameters()):
            self._loss_checks_left -= 1
            self.grid.mean_loss_check.watch(output)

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

    def _registered(self) -> list[Tensor]:
        return [table[attribute] for table, attribute in self._tables]

    def _enter_contexts(self) -> None:
        if torch.is_inference_mode_enabled():
            # FSDP2 keeps the buffers of its first pass, and could not train with ones made in inference mode.
            self._contexts.enter_context(torch.inference_mode(False))
            self._contexts.enter_context(torch.no_grad())
        if self.options.half is not None and self.slots:
            self._contexts.enter_context(torch.autocast(self.grid.device.type, self.options.half))
        if self.seeds_ordinary_layers and self.grid.place is None:
            # Columns repeat the work of ordinary layers, so they must draw the same dropout masks for them.
            self._passes += 1
            purpose = (self.options.seed, "ordinary layers", self._passes, self.grid.batch_axis.index)
            self._contexts.enter_context(torch_seeded(self.grid.device, *purpose))

    def _column_slices(self) -> list[Tensor]:
        tensors = self._registered()
        if self.fsdp is not None:
            # FSDP2 registers a copy only when it gathers, and not again while the weights are held.
            for position, shard in enumerate(self._shards):
                if tensors[position] is not shard:
                    self._gathered[position] = tensors[position]
                tensors[position] = self._gathered.get(position, shard)
        spread = [position for position, tensor in enumerate(tensors) if isinstance(tensor, DTensor)]
        training = [position for position in spread if tensors[position].requires_grad]
        for position, shard in zip(training, differentiable_shards([tensors[p] for p in training]), strict=True):
            tensors[position] = shard
        for position in spread:
            tensors[position] = local(tensors[position])

        for position in self._by_hand:
            shape, shard = self.slots[position].column_shape, tensors[position].to(self.grid.device)
            tensors[position] = (
                shard.reshape(shape) if 0 in shape else self.grid.row_axis.all_gather(shard, shape[0], 0)
            )
        return tensors

    def _hand_out(self, tensors: list[Tensor]) -> None:
        # A dtype other than the first one comes from a call such as model.double().
        recast = (s.dtype for s, first in zip(self._shards, self._first_dtypes, strict=True) if s.dtype != first)
        own_dtype, device = next(recast, self.options.dtype), self.grid.device.type
        self.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else own_dtype
        self.column_slices = tensors
        for slot, tensor, registered in zip(self.slots, tensors, self._registered(), strict=True):
            if slot.declaration is None:
                slot.register(tensor.to(own_dtype) if tensor.is_floating_point() else tensor)
                continue
            if tensor is not registered:
                slot.register(tensor)
            self._give(slot, tensor)
        if self.grid.cols > 1:
            for (vectors, length), positions in self._whole.items():
                join = torch.cat if vectors == 1 else torch.stack
                slices = join([tensors[position] for position in positions])  # [positions, ..., this column's length]
                self.arriving.append((positions, self.grid.column_axis.start_all_gather(slices.to(self.dtype), length)))

    def _give(self, slot: Slot, tensor: Tensor) -> None:
        for _, owner, attribute in slot.holders:
            vars(owner)["weights"][attribute] = tensor

    def _before_ordinary(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        self._close()  # torch runs no hook after a KeyboardInterrupt
        return self._open(args, kwargs)

    def _after_ordinary(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._finish(output)

    def _after_ordinary_or_error(self, *_: Any) -> None:
        self._close()


class _Resumed:
    """A context that can be entered once for each backward pass through the same graph."""

    def __init__(self, unit: FsdpGroup) -> None:
        self._unit = unit

    def __enter__(self) -> None:
        unit = self._unit
        self._was_open, unit.is_open = unit.is_open, True
        self._registered = [slot.parameter for slot in unit.slots]
        for slot, tensor in zip(unit.slots, unit.column_slices, strict=True):
            slot.register(tensor)

    def __exit__(self, *_: object) -> None:
        unit = self._unit
        unit.is_open = self._was_open
        for slot, tensor in zip(unit.slots, self._registered, strict=True):
            slot.register(tensor)
        unit.casts.clear()


def _without_views(output: Any) -> Any:
    if type(output) in (list, tuple):
        return type(output)(_without_views(one) for one in output)
    if type(output) is dict:
        return {name: _without_views(one) for name, one in output.items()}
    return output.clone() if isinstance(output, Tensor) and output.requires_grad and is_view(output) else output


def fsdp_group_of(module: nn.Module) -> FsdpGroup | None:
    return vars(module).get("fsdp_group")
