"""Estimates of memory, traffic and step time on each possible grid. docs/planner.md gives the model and its errors."""

import math
import os
from collections import Counter
from dataclasses import dataclass
from statistics import fmean

import torch

from ...models import InputError, VisionTransformer2D
from ...models.building import compiles
from ...models.parallel import Transport, grid_name, grids_for, named_by, slots
from ..config import Config, ParallelConfig

MOST_PROCESSES = 65_536
_CPU_COPY_RATE = 625e6  # bytes a second through a socket
_HIDDEN_SHARE = 0.8  # of the computing time, behind which weight and gradient traffic can travel
_NEVER_HIDDEN = 0.1  # of that traffic: the first gather, the last reduction, and copying


@dataclass(frozen=True)
class Hardware:
    memory: float  # bytes a device
    flops: float  # sustained, a device
    bandwidth: float  # bytes a second that a device can send

    @classmethod
    def of(cls, parallel: ParallelConfig, device: torch.device | None = None) -> "Hardware":
        """What the config leaves out comes from `device`, or is that of a current data-centre GPU."""
        gigabytes, tflops, gigabits = 80.0, 400.0, 400.0
        if device is not None and device.type == "cuda":
            gigabytes = torch.cuda.get_device_properties(device).total_memory / 1e9
        elif device is not None:
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            gigabytes, tflops, gigabits = memory / 1e9 / int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 0.03, 5.0
        return cls(
            1e9 * (parallel.device_memory_gb or gigabytes),
            1e12 * (parallel.device_tflops or tflops),
            1e9 / 8 * (parallel.bandwidth_gbit or gigabits),
        )

    @property
    def memory_bandwidth(self) -> float:
        """A GPU does about 150 operations in the time that it reads a byte, and a CPU core about 7."""
        return self.flops / (150 if self.is_gpu else 7)

    @property
    def latency(self) -> float:
        """Seconds for a hop, of which a collective among n ranks takes log2(n). CPU ranks wait for a shared core."""
        return 10e-6 if self.is_gpu else 5e-3

    @property
    def is_gpu(self) -> bool:
        return self.flops > 1e12


@dataclass(frozen=True)
class Estimate:
    """For the busiest rank."""

    replicas: int
    rows: int
    cols: int
    mode: str
    memory: float
    host_memory: float
    bytes_sent: float
    seconds: float
    fits: bool

    @property
    def name(self) -> str:
        return grid_name(self.replicas, self.rows, self.cols)


@dataclass(frozen=True)
class _Shards:
    """One rank's parameters, with the padding that rows add."""

    trainable: int  # elements
    stored: int  # bytes
    sent: int  # bytes, in the precision in which they are gathered
    largest_layer: int  # bytes, likewise


def plan(outline: VisionTransformer2D, config: Config, processes: int, hardware: Hardware) -> list[Estimate]:
    if not 1 <= processes <= MOST_PROCESSES:
        raise InputError(f"the planner takes from 1 to {MOST_PROCESSES:,} processes")
    modes = [config.parallel.memory] if config.parallel.memory else ["fast", "saving"]
    estimates = []
    for rows, cols in grids_for(processes):
        shards = _count_shards(outline, config, rows, cols)
        estimates += [
            _estimate(outline, config, hardware, shards, processes // (rows * cols), rows, cols, m) for m in modes
        ]
    return estimates


def recommend(estimates: list[Estimate]) -> Estimate:
    """Of those that fit and are within 2% of the fastest, the one that splits the model least."""
    fitting = [estimate for estimate in estimates if estimate.fits]
    if not fitting:
        least = min(estimates, key=lambda estimate: estimate.memory)
        raise InputError(
            f"no grid fits the device's memory: the least is {size_text(least.memory)} a rank, on {least.name}. "
            "Try train.recompute, train.accumulation, train.precision=bf16, parallel.offload or more devices."
        )
    fastest = min(estimate.seconds for estimate in fitting)
    near = [estimate for estimate in fitting if estimate.seconds <= 1.02 * fastest]
    return min(near, key=lambda estimate: (estimate.mode == "saving", estimate.rows * estimate.cols, estimate.seconds))


def estimate_for(model: VisionTransformer2D, config: Config) -> Estimate:
    grid = model.grid
    hardware, shards = Hardware.of(config.parallel, grid.device), _count_shards(model, config, grid.rows, grid.cols)
    return _estimate(model, config, hardware, shards, grid.replicas, grid.rows, grid.cols, str(model.options["memory"]))


def table(estimates: list[Estimate]) -> str:
    lines = [f"{'grid':<24}{'mode':<8}{'memory/rank':>12}{'in host':>10}{'sent/step':>11}{'step':>11}"]
    for one in sorted(estimates, key=lambda estimate: (not estimate.fits, estimate.seconds)):
        sizes = f"{size_text(one.memory):>12}{size_text(one.host_memory):>10}{size_text(one.bytes_sent):>11}"
        lines.append(f"{one.name:<24}{one.mode:<8}{sizes}{one.seconds:>9.3g} s{'' if one.fits else '  does not fit'}")
    return "\n".join(lines)


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.{0 if size >= 1e7 or not size else 1}f} MB"


def _computed_share(drop_rate: float) -> float:
    """Of a block's samples. Attention, which is half of it, rounds those that it keeps up to a quarter of them."""
    return 1 - drop_rate + min(drop_rate, 1 / 8) / 2


def _count_shards(model: VisionTransformer2D, config: Config, rows: int, cols: int) -> _Shards:
    every = list(slots(model))
    frozen = {slot.name for slot in named_by(every, config.train.freeze)}
    trainable = stored = 0
    by_unit: Counter[str] = Counter()
    for slot in every:
        first, *rest = slot.layout.stored_shape
        if slot.layout.by_columns:
            rest[0] = math.ceil(rest[0] / cols)
        count, dtype = math.ceil(first / rows) * math.prod(rest), slot.parameter.dtype
        trainable += count * (slot.parameter.requires_grad and slot.name not in frozen)
        stored += count * dtype.itemsize
        unit = ".".join(slot.name.split(".")[:2])
        by_unit[unit] += count * min(dtype.itemsize, 4 if config.train.precision == "fp32" else 2)
    return _Shards(trainable, stored, by_unit.total(), max(by_unit.values()))


def _estimate(
    model: VisionTransformer2D,
    config: Config,
    hardware: Hardware,
    shards: _Shards,
    replicas: int,
    rows: int,
    cols: int,
    mode: str,
) -> Estimate:
    spec, train, offload = model.architecture, config.train, config.parallel.offload
    saving, element = mode == "saving", 4 if train.precision == "fp32" else 2
    samples = math.ceil(train.batch_size / (replicas * rows))
    width, pixels = spec.embed_dim, math.prod(spec.sample_shape)
    own_width, own_hidden = math.ceil(width / cols), math.ceil(spec.hidden_dim / cols)
    own_heads = math.ceil(spec.num_heads / cols) * width // spec.num_heads
    shortened = spec.global_pool == "token"  # the last block then works on one token
    compiled = compiles(train.compile, "cuda" if hardware.is_gpu else "cpu")
    trains_body = any(p.requires_grad for p in model.blocks.parameters())
    kept = 1.0 if compiled else fmean(_computed_share(rate) for rate in spec.drop_path_rates())
    full_blocks = spec.depth - shortened

    # Memory. Per token, a block keeps q, k, v, the attention's output and two tensors of the MLP's middle.
    tokens = math.ceil(samples / train.accumulation) * spec.tokens.count
    middle = element * (4 * own_heads + (2 if spec.mlp_layer == "mlp" else 4) * own_hidden)
    branch_input = 4 * own_width if saving else 2 * element * width
    block = middle + 2 * branch_input + (2 * element * own_width if spec.init_values else 0)
    saved = (
        spec.depth * 4 * own_width + block if train.recompute else kept * full_blocks * block + shortened * branch_input
    )
    working = element * (own_hidden + 2 * width)
    activations = tokens * (trains_body * saved + working + element * spec.patch_volume) + 4 * samples * pixels
    moments = {"sgd": 1 if config.optimizer.momentum else 0}.get(config.optimizer.name, 2) + bool(train.ema_decay)
    state, gradients = shards.stored + 4 * moments * shards.trainable, 4 * shards.trainable
    gathered = buffers = 0.0
    if replicas * rows > 1 or offload:
        blocks = 1
        if not saving and (hardware.is_gpu or config.parallel.transport == "native"):
            blocks = Transport().blocks_a_unit(rows * shards.largest_layer // element, spec.depth)
        gathered = rows * (2 * shards.largest_layer if saving else shards.sent)
        buffers = rows * blocks * shards.largest_layer * (4 / element if rows > 1 else 0.5)
    unreduced = rows * gradients if train.accumulation > 1 and not saving else 0
    on_device = not offload
    after_forward = activations + gathered + (unreduced or (train.accumulation > 1) * on_device * gradients)
    after_backward = on_device * gradients + buffers * (1 if saving else 3) + saving * gathered
    memory = on_device * state + buffers + max(after_forward, after_backward)

    # Traffic. Each of a block's transfers moves the narrow side of all its tokens.
    transfers = 11 if train.recompute else 10 if saving else 8
    last_transfers = 3 if train.recompute or saving else 2
    moved = (
        kept * (full_blocks * transfers + shortened * last_transfers) * samples * spec.tokens.count * width * element
    )
    across = (cols - 1) / cols * (moved + 4 * samples * pixels)
    rounds = train.accumulation if saving else 1
    gathers = 2 * rounds if saving else 1
    in_rows = (rows - 1) * (gathers * shards.sent + rounds * gradients)
    down = in_rows + 2 * (replicas - 1) / replicas * rounds * gradients

    # Time.
    per_token = 4 * width * own_heads + spec.mlp_matrices * width * own_hidden + 2 * spec.tokens.count * own_heads
    products = (8 if train.recompute else 6) * kept * full_blocks * per_token + 4 * spec.patch_volume * own_width
    computing = samples * spec.tokens.count * products / hardware.flops
    # Every column normalises the whole width, and the update reads and writes all of a rank's state.
    passes = samples * spec.tokens.count * spec.depth * 12 * width * element + 2 * (state + gradients)
    hops = transfers * train.accumulation * math.log2(cols) + (gathers + rounds) * math.log2(rows)
    to_host = (gathers * shards.stored + rounds * gradients) / 25e9 + 2 * (state + gradients) / 20e9 if offload else 0
    along_rows = down / hardware.bandwidth
    never_hidden = _NEVER_HIDDEN * along_rows
    if not hardware.is_gpu:  # the core copies every byte itself, and waits for gloo's reduction over replicas
        never_hidden = min(along_rows, in_rows / _CPU_COPY_RATE + (down - in_rows) / hardware.bandwidth)
    exposed = max(never_hidden, along_rows - _HIDDEN_SHARE * computing)
    seconds = computing + passes / hardware.memory_bandwidth + across / hardware.bandwidth + exposed + to_host
    seconds += spec.depth * (hops + rounds * math.log2(replicas)) * hardware.latency
    fits = memory <= 0.9 * hardware.memory
    return Estimate(replicas, rows, cols, mode, memory, offload * (state + gradients), across + down, seconds, fits)
