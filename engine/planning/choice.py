"""Estimating every layout, and choosing among them."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

from torch import nn

from ...models import Grid, InputError
from ...models.layer_settings import Recomputation
from ...models.parallel import check_token_split, divisors, grid_of, grids_for
from ..config import Config
from .hardware import Hardware
from .memory import device_bytes, host_bytes
from .timing import step_seconds
from .traffic import Traffic
from .work import CostModel, ParallelPlan, Work

MAX_PROCESSES = 65_536
_AS_FAST = 1.02  # a step that takes at most this factor longer counts as a tie
_FULL = Recomputation.of(True)


@dataclass(frozen=True)
class Estimate:
    """What one step in a layout costs the busiest rank."""

    layout: ParallelPlan
    memory: float
    host_memory: float
    bytes_sent: float
    seconds: float
    device_seconds: float  # less than `seconds` where the device waits for the host
    fits: bool
    wastes_columns: bool  # they outnumber the heads, or straddle nodes

    @classmethod
    def of(cls, work: Work) -> "Estimate":
        layout = work.layout
        memory = device_bytes(work)
        traffic = Traffic.of(work)
        seconds, device_seconds = step_seconds(work, traffic)
        columns_per_node = work.hardware.neighbours(layout.cols, 1, layout.processes)
        return cls(
            layout=layout,
            memory=memory,
            host_memory=host_bytes(work),
            bytes_sent=traffic.total,
            seconds=seconds,
            device_seconds=device_seconds,
            fits=memory <= work.hardware.usable_memory,
            wastes_columns=layout.cols > min(work.spec.num_heads, columns_per_node),
        )


def plan(model: nn.Module, config: Config, processes: int, hardware: Hardware) -> list[Estimate]:
    """Returns an estimate for each layout of so many processes.

    It tries more accumulation and activation checkpointing only if no layout fits with the config's. Under
    `train.recompute: auto`, each layout recomputes as little as it must, and accumulation is tried in place of that.
    """
    if not 1 <= processes <= MAX_PROCESSES:
        raise InputError(f"the planner takes from 1 to {MAX_PROCESSES:,} processes")
    cost_model = CostModel(model, config, hardware)
    layouts = list(_layouts(config, processes, cost_model.spec.tokens.count))
    estimates = [_estimate(cost_model, config, layout) for layout in layouts]
    fitting = [estimate for estimate in estimates if estimate.fits]
    if fitting and config.train.recompute == "auto" and not config.is_set("train.accumulation"):
        recomputing = [layout for layout, one in zip(layouts, estimates, strict=True) if one.layout.recompute]
        return estimates + [_with_enough_accumulation(cost_model, layout) for layout in recomputing]
    if fitting:
        return estimates
    checkpointed = [replace(layout, recompute=_FULL) for layout in layouts if layout.recompute != _FULL]
    return [_with_enough_accumulation(cost_model, layout) for layout in layouts + checkpointed]


def recommend(estimates: list[Estimate], config: Config | None = None) -> Estimate:
    """Returns the least split layout among those that fit and are within 2% of the fastest."""
    candidates = [estimate for estimate in estimates if estimate.fits]
    if not candidates:
        least = min(estimates, key=lambda estimate: estimate.memory)
        raise InputError(
            f"no grid fits the device's memory, even with accumulation and recomputation: the least is "
            f"{least.memory / 1e9:.3g} GB a rank, on {least.layout.name}. "
            f"Try {', '.join(_ways_to_shrink(config))} or more devices."
        )
    # The host's time is the least certain, so it cannot make up for wasted columns, and the device's breaks its ties.
    fastest_on_device = min(estimate.device_seconds for estimate in candidates)
    candidates = [one for one in candidates if not one.wastes_columns or one.device_seconds == fastest_on_device]
    for seconds in (attrgetter("seconds"), attrgetter("device_seconds")):
        fastest = min(map(seconds, candidates))
        candidates = [estimate for estimate in candidates if seconds(estimate) <= _AS_FAST * fastest]

    def splitting(estimate: Estimate) -> tuple[float, ...]:
        layout = estimate.layout
        return layout.saves_memory, layout.token_split, layout.rows * layout.cols, estimate.seconds

    return min(candidates, key=splitting)


def _ways_to_shrink(config: Config | None) -> list[str]:
    if config is None:
        return ["a smaller model"]
    is_untried = {
        "model.lora": config.model.lora is None and not config.train.freeze_backbone,
        "model.quantization=int8": config.model.quantization is None,
        "parallel.offload": not config.parallel.offload,
        "a smaller model.img_size": True,
    }
    return [way for way, applies in is_untried.items() if applies]


def estimate_for(model: nn.Module, config: Config, hardware: Hardware, grid: Grid | None = None) -> Estimate:
    """Returns the estimate for a model on this grid, or on the one that it already has."""
    mesh = grid or grid_of(model)
    layout = ParallelPlan(
        replicas=mesh.replicas,
        rows=mesh.rows,
        cols=mesh.cols,
        token_split=mesh.token_split,
        mode=config.parallel.memory or "fast",
        accumulation=config.train.accumulation,
        recompute=config.train.recomputation,
    )
    return _estimate(CostModel(model, config, hardware), config, layout)


def _estimate(cost_model: CostModel, config: Config, layout: ParallelPlan) -> Estimate:
    """Returns the layout's estimate. Under `train.recompute: auto` it has the fastest mix that fits, if any does."""

    def with_mix(recomputation: Recomputation) -> Estimate:
        return Estimate.of(cost_model.work(replace(layout, recompute=recomputation)))

    as_given = with_mix(layout.recompute)
    if config.train.recompute != "auto" or as_given.fits:
        return as_given
    # Two sequences of mixes that keep ever less. The second is for adapters, whose selective pass redoes products.
    depth = cost_model.most_blocks
    selective_first = [Recomputation(selective=count) for count in range(1, depth)] + [Recomputation.of("selective")]
    selective_first += [Recomputation(count, depth - count) for count in range(1, depth)]
    full_alone = [Recomputation(full=count) for count in range(1, depth)]
    least_that_fit = []
    for mixes in (selective_first, full_alone):
        index = bisect_left(mixes, True, key=lambda mix: with_mix(mix).fits)
        least_that_fit.append(with_mix(mixes[index] if index < len(mixes) else _FULL))
    fitting = [estimate for estimate in least_that_fit if estimate.fits]
    if not fitting:
        return min(as_given, with_mix(Recomputation.of("selective")), with_mix(_FULL), key=attrgetter("memory"))
    return min(fitting, key=attrgetter("seconds", "device_seconds"))


def _layouts(config: Config, processes: int, tokens: int) -> Iterator[ParallelPlan]:
    """Yields every grid, with each token split and memory mode that the config allows."""
    wanted_split = config.parallel.token_split
    if wanted_split != "auto":
        check_token_split(processes, 1, wanted_split)
    modes = [config.parallel.memory] if config.parallel.memory else ["fast", "saving"]
    for rows, cols in grids_for(processes):
        replicas = processes // (rows * cols)
        for split in divisors(rows):
            if split == wanted_split or (wanted_split == "auto" and split <= tokens):
                for mode in modes:
                    yield ParallelPlan(
                        replicas, rows, cols, split, mode, config.train.accumulation, config.train.recomputation
                    )


def _with_enough_accumulation(cost_model: CostModel, layout: ParallelPlan) -> Estimate:
    """Doubles the accumulation until the layout fits, or a micro-batch has one sample."""
    while True:
        work = cost_model.work(layout)
        estimate = Estimate.of(work)
        if estimate.fits or work.micro_batch_size <= 1:
            return estimate
        layout = replace(layout, accumulation=min(2 * layout.accumulation, work.samples))
