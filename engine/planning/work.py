"""What the busiest rank has to do in a layout. Memory, traffic and time all follow from this."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, partial
from os import PathLike

from torch import nn

from ...models import VisionTransformer2D
from ...models.architecture import Architecture
from ...models.building import compiles
from ...models.decoders import Distiller, SelfDistiller
from ...models.layer_settings import Recomputation
from ...models.layers import ViTBlock2D
from ...models.parallel import DirectTransport, Transport, Use, grid_name, slots
from ..config import Config
from .costs import Cost, Partition
from .hardware import Hardware
from .model_costs import dense_target_bytes, input_bytes, model_cost


@dataclass(frozen=True)
class ParallelPlan:
    """One way to run a job: its grid, and its settings that save memory."""

    replicas: int
    rows: int
    cols: int
    token_split: int
    mode: str  # `parallel.memory`
    accumulation: int
    recompute: Recomputation

    @property
    def name(self) -> str:
        return grid_name(self.replicas, self.rows, self.cols, self.token_split)

    @property
    def processes(self) -> int:
        return self.replicas * self.rows * self.cols

    @property
    def batch_shards(self) -> int:
        """The number of groups of ranks that get different samples."""
        return self.replicas * self.rows // self.token_split

    @property
    def saves_memory(self) -> bool:
        return self.mode == "saving"

    def micro_batch_size(self, batch_size: int) -> int:
        """Returns the size of the busiest rank's micro-batches."""
        return math.ceil(math.ceil(batch_size / self.batch_shards) / self.accumulation)

    def options(self, config: Config) -> str:
        """Returns the command-line options that make `config` run in this layout."""
        keys = {"parallel.grid": f"{self.rows}x{self.cols}", "parallel.memory": self.mode}
        if self.rows > 1 or config.parallel.token_split != "auto":
            keys["parallel.token_split"] = str(self.token_split)
        if self.accumulation != config.train.accumulation:
            keys["train.accumulation"] = str(self.accumulation)
        if self.recompute != config.train.recomputation and config.train.recompute != "auto":
            keys["train.recompute"] = str(self.recompute)
        return " ".join(f"--set {key}={value}" for key, value in keys.items())


@dataclass(frozen=True)
class Shards:
    """The sizes of one rank's parameters, with the padding that FSDP adds."""

    tensors: int
    trainable_elements: int
    stored_bytes: int
    gathered_bytes: int  # in the precision in which they are all-gathered
    cast_bytes: int  # the half-precision copies of weights that are stored in more bytes
    largest_layer_bytes: int  # as it is all-gathered
    largest_gradient_bytes: int  # also of one layer
    column_bytes: int  # sent to each other column per micro-batch, for weights that all columns use whole


@dataclass(frozen=True)
class Work:
    """One step of the busiest rank."""

    layout: ParallelPlan
    config: Config
    hardware: Hardware
    spec: Architecture
    partition: Partition
    cost: Cost
    shards: Shards
    transport: Transport
    input_bytes: int  # of one sample, as the model takes it
    target_bytes: int  # per sample
    has_teacher: bool  # which is a moving average of the trained weights

    @property
    def samples(self) -> int:
        """The number of samples in all micro-batches together."""
        return math.ceil(self.config.train.batch_size / self.layout.batch_shards)

    @property
    def micro_batch_size(self) -> int:
        return self.layout.micro_batch_size(self.config.train.batch_size)

    @property
    def decoded_bytes(self) -> int:
        """The size of one sample and its targets as the columns exchange them.

        The planner does not open the data, so image files are taken to be 8-bit unless something says otherwise.
        """
        data = self.config.data
        is_plain_image = not self.spec.num_frames and self.spec.in_chans in (1, 3)
        is_8_bit = is_plain_image and not self.has_teacher and not data.value_range and not _is_dataset(data.train)
        return (self.input_bytes // 4 if is_8_bit else self.input_bytes) + self.target_bytes

    @property
    def gradient_bytes(self) -> int:
        return 4 * self.shards.trainable_elements

    @property
    def state_bytes(self) -> int:
        """The size of the weights, their moving average and the optimizer's state."""
        optimizer = self.config.optimizer
        moments = 2
        if optimizer.name == "sgd":
            moments = 1 if optimizer.momentum else 0
        elif optimizer.name == "muon":  # all but a few of the elements are in matrices
            moments = 1
        averages = 1 if self.has_teacher or self.config.train.ema_decay is not None else 0
        return self.shards.stored_bytes + (moments + averages) * self.gradient_bytes

    @property
    def has_fsdp(self) -> bool:
        return self.layout.replicas * self.layout.rows > 1 or self.config.parallel.offload

    @property
    def gradient_reductions(self) -> int:
        """How often the gradients are reduced per step."""
        return self.layout.accumulation if self.layout.saves_memory else 1

    @property
    def weight_gathers(self) -> int:
        """How often the weights are all-gathered per step."""
        if not self.layout.saves_memory:
            return 1
        has_backward_pass = self.cost.backward > self.cost.forward / 2
        return self.layout.accumulation * (2 if has_backward_pass else 1)


def _is_dataset(split: object) -> bool:
    """Returns whether a config's split is an object that gives samples, and not the path of some files."""
    if isinstance(split, list | tuple):
        return bool(split) and _is_dataset(split[0])
    return split is not None and not isinstance(split, str | int | PathLike)


class CostModel:
    """Gives the `Work` of any layout, for a model that `model_cost` knows."""

    def __init__(self, model: nn.Module, config: Config, hardware: Hardware) -> None:
        self.spec = next(part for part in model.modules() if isinstance(part, VisionTransformer2D)).architecture
        stacks = [part for part in model.modules() if isinstance(part, nn.ModuleList)]
        self.most_blocks = max(sum(isinstance(layer, ViTBlock2D) for layer in stack) for stack in stacks)
        self._config = config
        self._hardware = hardware
        self._slots = slots(model)
        if isinstance(model, Distiller) and model.teacher is not None:
            self._slots += slots(model.teacher)
        self._has_teacher = isinstance(model, SelfDistiller)
        self._input_bytes = input_bytes(model, self.spec)
        self._itemsize = 4 if config.train.precision == "fp32" else 2
        self._target_bytes = dense_target_bytes(model, config.task.name)
        self._cost = cache(partial(model_cost, model))
        self._shards = cache(self._count_shards)

    def work(self, layout: ParallelPlan) -> Work:
        partition = self._partition(layout)
        return Work(
            layout=layout,
            config=self._config,
            hardware=self._hardware,
            spec=self.spec,
            partition=partition,
            cost=self._cost(partition),
            shards=self._shards(layout.rows, layout.cols),
            transport=self._transport(layout),
            input_bytes=self._input_bytes,
            target_bytes=self._target_bytes,
            has_teacher=self._has_teacher,
        )

    def _partition(self, layout: ParallelPlan) -> Partition:
        train = self._config.train
        compiled = compiles(train.compile, "cuda" if self._hardware.is_gpu else "cpu")
        partition = Partition(
            cols=layout.cols,
            token_split=layout.token_split,
            itemsize=self._itemsize,
            saves_memory=layout.saves_memory,
            recomputation=layout.recompute,
            compiled=compiled,
            skips_dropped=not compiled and not train.cuda_graph,
        )
        # Without a micro-batch's size, more layouts can share a cached cost.
        if self._has_teacher or (self.spec.drop_path_rate and partition.skips_dropped):
            return replace(partition, micro_batch_size=layout.micro_batch_size(train.batch_size))
        return partition

    def _transport(self, layout: ParallelPlan) -> Transport:
        if self._hardware.is_gpu or self._config.parallel.transport == "native":
            return Transport()
        hosts = [rank // self._hardware.per_node for rank in range(layout.processes)]
        return DirectTransport(hosts, layout.cols * layout.token_split)

    def _count_shards(self, rows: int, cols: int) -> Shards:
        stored = cast = column_bytes = 0
        gathered = Counter[str]()  # bytes, by layer
        trainable = Counter[str]()  # elements, by layer
        for slot in self._slots:
            parameter = slot.parameter
            first, *rest = slot.layout.stored_shape
            if slot.layout.by_columns:
                rest[0] = math.ceil(rest[0] / cols)
            elements = math.ceil(first / rows) * math.prod(rest)
            layer = re.sub(r"(blocks\.\d+)\..*", r"\1", slot.name)
            stored += elements * parameter.dtype.itemsize
            # Under mixed precision, FSDP2 all-gathers every floating-point weight in half precision.
            is_cast = parameter.is_floating_point() and self._itemsize == 2
            gathered[layer] += elements * (2 if is_cast else parameter.dtype.itemsize)
            if is_cast and parameter.dtype.itemsize > 2:
                cast += 2 * elements
            trainable[layer] += elements if parameter.requires_grad else 0
            if slot.declaration and slot.declaration.use is Use.WHOLE:
                passes = 2 if parameter.requires_grad else 1
                column_bytes += passes * first * math.prod(rest) * self._itemsize
        return Shards(
            tensors=len(self._slots),
            trainable_elements=trainable.total(),
            stored_bytes=stored,
            gathered_bytes=gathered.total(),
            cast_bytes=cast,
            largest_layer_bytes=max(gathered.values()),
            largest_gradient_bytes=4 * max(trainable.values()),
            column_bytes=column_bytes,
        )
