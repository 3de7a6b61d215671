"""The base class of the layers that are sharded over a grid's columns, and how a stack of them is run."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..errors import InputError
from .fsdp import FsdpGroup, fsdp_group_of
from .layout import Declaration, Init
from .mesh import Mesh
from .randomness import CallHistory, RngKey
from .torch_internals import in_backward_pass

T = TypeVar("T")


class PartitionedLayer(nn.Module):
    """A tensor-parallel layer. It declares its parameters on the meta device, and `Grid.shard` gives them values.

    Its `forward` asks for a weight with `local`.
    """

    # timm keeps some parameters, such as the class token, on the model itself.
    parameters_belong_to_parent = False
    # Whether its children are in its own FSDP group. If not, each child is a group.
    gathered_as_one = True

    def __init__(self, grid: Mesh) -> None:
        super().__init__()
        self.grid = grid
        self.columns = grid.column_axis
        self.declarations: dict[str, Declaration] = {}
        self.identity: tuple[int, str] = (0, "")  # the seed and this layer's name, which key its random numbers
        self.fsdp_group: FsdpGroup | None = None
        self.weights: dict[str, Tensor] = {}  # set by the FSDP group; they stay for a recomputation
        self.saves_memory = False
        self.is_recomputed = False
        self.recomputes_selectively = False
        self.overlap: int | None = None  # None lets the transport choose by size
        self._training_calls = 0
        self._call_histories: defaultdict[int, CallHistory] = defaultdict(CallHistory)  # by the input's part

    def declare(self, name: str, declaration: Declaration) -> None:
        self.declarations[name] = declaration
        on_meta = torch.empty(declaration.layout.stored_shape, dtype=declaration.dtype, device="meta")
        self.register_parameter(name, nn.Parameter(on_meta, requires_grad=declaration.dtype is None))

    def set_init(self, name: str, init: Init) -> None:
        """Changes how a declared parameter starts. The layer must not be sharded yet."""
        self.declarations[name] = replace(self.declarations[name], init=init)

    def own_fsdp_group(self) -> FsdpGroup:
        if self.fsdp_group is None:
            raise InputError(f"{type(self).__name__} has no weights yet: call grid.shard(model) after building it")
        return self.fsdp_group

    def local(self, name: str) -> Tensor:
        """Returns this column's slice of a weight, whole along the rows, as a plain tensor in the compute dtype."""
        group = self.own_fsdp_group()
        if group.arriving:
            group.receive_whole_vectors()
        weight = self.weights[name]
        if weight.dtype == group.dtype or not weight.is_floating_point():
            return weight
        if torch.compiler.is_compiling() or not group.is_open:
            return weight.to(group.dtype)
        # The parts of a branch share one copy, which the backward pass keeps.
        if (self, name) not in group.casts:
            group.casts[self, name] = weight.to(group.dtype)
        return group.casts[self, name]

    def optional(self, name: str) -> Tensor | None:
        """Returns what `local` does, or None if the layer has no such weight."""
        return self.local(name) if name in self.declarations else None

    @property
    def trains(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters())

    def layers_in_order(self) -> Sequence[nn.Module]:
        """Returns the children that `forward` passes to `run_in_order`. Neighbours may share an FSDP group."""
        return []

    def halves(self) -> Sequence[list[nn.Module]]:
        """Returns lists of children that `forward` runs under `together`. Each list may be an FSDP group."""
        return []

    def together(self, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Returns `function`, wrapped to run with this layer's FSDP group open."""
        group = self.own_fsdp_group()
        return function if group.is_open else partial(group.run, function)

    @property
    def draws_masks(self) -> bool:
        """Whether this layer itself draws random masks at present."""
        return False

    @property
    def drops_samples(self) -> bool:
        """Whether those masks go by each sample's position in the global batch."""
        return False

    def locate(self, batch: Tensor, step: int | None = None, first_sample: int | None = None, part: int = 0) -> RngKey:
        """Returns the key for the random masks of this call on `batch`, or on one `part` of a branch's input.

        What the caller left out comes from the grid's micro-batch. Without one, training calls count as steps, and
        the shares are taken to be equal.
        """
        if step is None and first_sample is None:
            key = self._key_in_micro_batch(batch, part)
            if key is not None:
                return key
        if step is None:
            if self.training and not in_backward_pass():
                self._training_calls += 1
            step = self._training_calls
        if first_sample is None:
            first_sample = self.grid.batch_axis.index * batch.shape[0]
        return RngKey(step, first_sample)

    def _key_in_micro_batch(self, batch: Tensor, part: int) -> RngKey | None:
        """Returns a new key for each training call within `grid.at`, and the same key when the call is recomputed."""
        key = self.grid.rng_key
        if not self.training:
            return key
        history = self._call_histories[part]
        if in_backward_pass():
            return self._key_of_recomputed_call(history, batch) if history.keys else key
        if key is None:
            history.clear()
            return None
        self._check_one_entry_per_sample(batch, key)
        return history.add(self.grid.micro_batches_begun, key, batch)

    def _key_of_recomputed_call(self, history: CallHistory, batch: Tensor) -> RngKey:
        key = history.find(batch)
        if key is not None:
            return key
        if any(layer.draws_masks for layer in self._partitioned_layers()):
            raise InputError(
                f"{type(self).__name__} ran {len(history.keys)} times in this micro-batch, and cannot tell which "
                "call's masks torch.utils.checkpoint wants again. Use train.recompute instead, or checkpoint each "
                "call by itself, with an input tensor of its own."
            )
        return history.keys[0]

    def _check_one_entry_per_sample(self, batch: Tensor, key: RngKey) -> None:
        """Refuses joined views if drop-path would give them the positions of another row or micro-batch."""
        grid = self.grid
        if grid.shares is None:
            return
        samples = grid.shares[grid.batch_axis.index]
        if len(batch) == samples:
            return
        has_whole_batch = samples == sum(grid.shares) and key.first_sample == 0 and not grid.is_batch_incomplete
        if not has_whole_batch and any(layer.drops_samples for layer in self._partitioned_layers()):
            raise InputError(
                f"{type(self).__name__} got a batch of {len(batch)} where this row has {samples} samples, so "
                "drop-path's masks would depend on the grid and the accumulation. Call the model once per view, "
                "with all of the row's samples."
            )

    def _partitioned_layers(self) -> list["PartitionedLayer"]:
        return [module for module in self.modules() if isinstance(module, PartitionedLayer)]

    def recomputed(self, function: Callable[..., T], *args: Any, early_stop: bool = True) -> T:
        """Calls `function` under activation checkpointing: only `args` are kept, and the backward pass calls it again.

        With `early_stop` that call ends at the last tensor that is needed, so it must leave no collective unfinished.
        """
        if torch.compiler.is_compiling():
            return checkpoint(function, *args, use_reentrant=False)
        return checkpoint(
            function,
            *args,
            use_reentrant=False,
            preserve_rng_state=False,  # every draw is seeded by its purpose
            context_fn=lambda: (nullcontext(), self.own_fsdp_group().reopened()),
            early_stop=early_stop,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        group = self.fsdp_group
        if group is None or group.is_open:
            return super().__call__(*args, **kwargs)
        return group.run(super().__call__, *args, **kwargs)


def run_in_order(layers: Iterable[nn.Module], call: Callable[[nn.Module, Tensor], Tensor], x: Tensor) -> Tensor:
    """Passes `x` through `call` with each layer in turn, and returns the last output."""
    layers = list(layers)
    if not layers:
        return x
    return outputs_in_order(layers, call, x, [len(layers) - 1])[0]


def outputs_in_order(
    layers: Iterable[nn.Module], call: Callable[[nn.Module, Tensor], Tensor], x: Tensor, wanted: Sequence[int]
) -> list[Tensor]:
    """Passes `x` through `call` with each layer in turn, and returns the outputs at the `wanted` indices.

    Layers after the last of those do not run. An FSDP group of several layers is opened once for all of them.
    """
    needed = list(layers)[: max(wanted) + 1]

    def run(indices: list[int], x: Tensor) -> dict[int, Tensor]:
        # FSDP2 starts a group's backward pass from the tensors that it returned, so it must return all that are used.
        used = {}
        for index in indices:
            x = call(needed[index], x)
            if index in wanted or index == indices[-1]:
                used[index] = x
        return used

    outputs: dict[int, Tensor] = {}
    for group, members in groupby(range(len(needed)), key=lambda index: fsdp_group_of(needed[index])):
        indices = list(members)
        if group is not None and len(group.modules) > 1:
            outputs |= group.run(partial(run, indices), x)
        else:
            outputs |= run(indices, x)
        last = indices[-1]
        x = outputs[last] if last in wanted else outputs.pop(last)
    return [outputs[index] for index in wanted]


def compute_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype in which to multiply and send `x`: autocast's, or else its own."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
