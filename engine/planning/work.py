"""What the busiest rank has to do in a layout. Memory, traffic and time all follow from this."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ...models import VisionTransformer2D
from ...models.architecture import Architecture
from ...models.building import compiles
from ...models.costs import Cost, Cut
from ...models.parallel import DirectTransport, Transport, Use, grid_name, slots
from ..config import Config
from .hardware import Hardware


@dataclass(frozen=True)
class Layout:
    replicas: int
    rows: int
    cols: int
    token_split: int
    mode: str
    accumulation: int
    recompute: bool

    @property
    def name(self) -> str:
        return grid_name(self.replicas, self.rows, self.cols, self.token_split)

    @property
    def processes(self) -> int:
        return self.replicas * self.rows * self.cols

    @property
    def shares(self) -> int:
        """Of the batch."""
        return self.replicas * self.rows // self.token_split

    @property
    def saving(self) -> bool:
        return self.mode == "saving"

    def samples_per_pass(self, batch_size: int) -> int:
        return math.ceil(math.ceil(batch_size / self.shares) / self.accumulation)

    def options(self, config: Config) -> str:
        """What makes `config` run like this."""
        keys = {"parallel.grid": f"{self.rows}x{self.cols}", "parallel.memory": self.mode}
        if self.rows > 1 or config.parallel.token_split != "auto":
            keys["parallel.token_split"] = str(self.token_split)
        if self.accumulation != config.train.accumulation:
            keys["train.accumulation"] = str(self.accumulation)
        if self.recompute != config.train.recompute:
            keys["train.recompute"] = "true"
        return " ".join(f"--set {key}={value}" for key, value in keys.items())


@dataclass(frozen=True)
class Shards:
    """One rank's parameters, with the padding that rows add."""

    count: int
    trainable: int  # elements
    stored: int  # bytes
    sent: int  # bytes, in the precision in which they are gathered
    cast: int  # bytes of the copies that a half precision makes of the wider weights
    largest_layer: int  # bytes, likewise
    largest_gradient: int  # bytes, of one layer
    used_whole: int  # bytes that cross the columns in a pass, for each other column


@dataclass(frozen=True)
class Work:
    layout: Layout
    config: Config
    hardware: Hardware
    spec: Architecture
    cut: Cut
    cost: Cost
    shards: Shards
    transport: Transport

    @property
    def samples(self) -> int:
        return math.ceil(self.config.train.batch_size / self.layout.shares)

    @property
    def micro_batch_size(self) -> int:
        return self.layout.samples_per_pass(self.config.train.batch_size)

    @property
    def input_bytes(self) -> int:
        """Of one sample."""
        return 4 * math.prod(self.spec.sample_shape)

    @property
    def decoded_bytes(self) -> int:
        """Of one sample and its mask, as the columns exchange them. Without the data, images are taken to be 8-bit."""
        data, spec = self.config.data, self.spec
        may_be_floats = data.source == "custom" or data.value_range or spec.num_frames or spec.in_chans not in (1, 3)
        mask = 2 * math.prod(spec.image_shape) if self.config.task.name == "segmentation" else 0
        return (self.input_bytes if may_be_floats else self.input_bytes // 4) + mask

    @property
    def gradient_bytes(self) -> int:
        return 4 * self.shards.trainable

    @property
    def state_bytes(self) -> int:
        """Weights, the optimizer's state and the average."""
        optimizer = self.config.optimizer
        moments = 2 if optimizer.name != "sgd" else 1 if optimizer.momentum else 0
        averages = 0 if self.config.train.ema_decay is None else 1
        return self.shards.stored + (moments + averages) * self.gradient_bytes

    @property
    def has_fsdp(self) -> bool:
        return self.layout.replicas * self.layout.rows > 1 or self.config.parallel.offload

    @property
    def reductions(self) -> int:
        """Of the gradients, in a step."""
        return self.layout.accumulation if self.layout.saving else 1

    @property
    def gathers(self) -> int:
        """Of the weights, in a step."""
        has_backward_pass = self.cost.backward > self.cost.forward / 2
        return self.layout.accumulation * (2 if has_backward_pass else 1) if self.layout.saving else 1


class CostModel:
    """Gives the `Work` of any layout. `model` has a method `cost`, and is or holds a ViT."""

    def __init__(self, model: Any, config: Config, hardware: Hardware) -> None:
        self._config, self._hardware, self._slots = config, hardware, slots(model)
        self.spec = next(part for part in model.modules() if isinstance(part, VisionTransformer2D)).architecture
        self._element = 4 if config.train.precision == "fp32" else 2
        self._cost, self._shards = cache(model.cost), cache(self._count_shards)

    def work(self, layout: Layout) -> Work:
        config, hardware = self._config, self._hardware
        compiled = compiles(config.train.compile, "cuda" if hardware.is_gpu else "cpu")
        cut = Cut(layout.cols, layout.token_split, self._element, layout.saving, layout.recompute, compiled)
        if self.spec.drop_path_rate and not compiled:
            cut = replace(cut, samples=layout.samples_per_pass(config.train.batch_size))
        transport = Transport()
        if not hardware.is_gpu and config.parallel.transport != "native":
            hosts = [rank // hardware.per_node for rank in range(layout.processes)]
            transport = DirectTransport(hosts, layout.cols * layout.token_split)
        shards = self._shards(layout.rows, layout.cols)
        return Work(layout, config, hardware, self.spec, cut, self._cost(cut), shards, transport)

    def _count_shards(self, rows: int, cols: int) -> Shards:
        stored = cast = used_whole = 0
        sent, trainable = Counter[str](), Counter[str]()  # by layer
        for slot in self._slots:
            (first, *rest), parameter = slot.layout.stored_shape, slot.parameter
            if slot.layout.by_columns:
                rest[0] = math.ceil(rest[0] / cols)
            count, layer = math.ceil(first / rows) * math.prod(rest), re.sub(r"(blocks\.\d+)\..*", r"\1", slot.name)
            stored += count * parameter.dtype.itemsize
            # Under mixed precision FSDP2 gathers every floating-point weight in that.
            is_cast = parameter.is_floating_point() and self._element == 2
            sent[layer] += count * (2 if is_cast else parameter.dtype.itemsize)
            cast += 2 * count if is_cast and parameter.dtype.itemsize > 2 else 0
            trainable[layer] += count if parameter.requires_grad else 0
            if slot.declaration and slot.declaration.use is Use.WHOLE:
                used_whole += first * math.prod(rest) * self._element * (2 if parameter.requires_grad else 1)
        largest = (max(sent.values()), 4 * max(trainable.values()))
        return Shards(len(self._slots), trainable.total(), stored, sent.total(), cast, *largest, used_whole)
