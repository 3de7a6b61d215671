"""Estimating every layout, and choosing among them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

from torch import nn

from ...models import InputError
from ...models.parallel import check_token_split, divisors, grid_of, grids_for
from ..config import Config
from .hardware import Hardware
from .memory import device_bytes, host_bytes
from .timing import step_seconds
from .traffic import Traffic
from .work import CostModel, Layout, Work

MOST_PROCESSES = 65_536
_AS_FAST = 1.02


@dataclass(frozen=True)
class Estimate:
    """For the busiest rank."""

    layout: Layout
    memory: float
    host_memory: float
    bytes_sent: float
    seconds: float
    device_seconds: float  # less than `seconds` where the device waits for the host
    fits: bool
    wastes_columns: bool  # they outnumber the heads, or straddle nodes

    @classmethod
    def of(cls, work: Work) -> "Estimate":
        memory, traffic = device_bytes(work), Traffic.of(work)
        fits = memory <= work.hardware.usable_memory
        layout = work.layout
        wastes = layout.cols > min(work.spec.num_heads, work.hardware.neighbours(layout.cols, 1, layout.processes))
        return cls(layout, memory, host_bytes(work), traffic.total, *step_seconds(work, traffic), fits, wastes)


def plan(model: nn.Module, config: Config, processes: int, hardware: Hardware) -> list[Estimate]:
    """Only if no layout fits with the config's accumulation and recomputation does it try more of them."""
    if not 1 <= processes <= MOST_PROCESSES:
        raise InputError(f"the planner takes from 1 to {MOST_PROCESSES:,} processes")
    cost_model = CostModel(model, config, hardware)
    layouts = list(_layouts(config, processes, cost_model.spec.tokens.count))
    estimates = [Estimate.of(cost_model.work(layout)) for layout in layouts]
    if any(estimate.fits for estimate in estimates):
        return estimates
    recomputing = [replace(layout, recompute=True) for layout in layouts if not layout.recompute]
    return [_in_enough_passes(cost_model, layout) for layout in layouts + recomputing]


def recommend(estimates: list[Estimate], config: Config | None = None) -> Estimate:
    """Of those that fit and are within 2% of the fastest, the one that splits least."""
    fitting = [estimate for estimate in estimates if estimate.fits]
    if not fitting:
        least = min(estimates, key=lambda estimate: estimate.memory)
        raise InputError(
            f"no grid fits the device's memory, even with accumulation and recomputation: the least is "
            f"{least.memory / 1e9:.3g} GB a rank, on {least.layout.name}. "
            f"Try {', '.join(_ways_to_shrink(config))} or more devices."
        )
    # The host's time is the least certain, so it cannot make up for wasted columns, and the device's breaks its ties.
    soonest = min(estimate.device_seconds for estimate in fitting)
    fitting = [one for one in fitting if not one.wastes_columns or one.device_seconds == soonest]
    for seconds in (attrgetter("seconds"), attrgetter("device_seconds")):
        fastest = min(map(seconds, fitting))
        fitting = [estimate for estimate in fitting if seconds(estimate) <= _AS_FAST * fastest]

    def splitting(estimate: Estimate) -> tuple[float, ...]:
        layout = estimate.layout
        return layout.saves_memory, layout.token_split, layout.rows * layout.cols, estimate.seconds

    return min(fitting, key=splitting)


def _ways_to_shrink(config: Config | None) -> list[str]:
    if config is None:
        return ["a smaller model"]
    model = config.model
    is_open = {
        "model.lora": model.lora is None and not config.train.freeze_backbone,
        "model.quantization=int8": model.quantization is None,
        "parallel.offload": not config.parallel.offload,
        "a smaller model.img_size": True,
    }
    return [way for way, applies in is_open.items() if applies]


def estimate_for(model: nn.Module, config: Config, hardware: Hardware) -> Estimate:
    """For a model on its grid."""
    grid, train = grid_of(model), config.train
    shape = (grid.replicas, grid.rows, grid.cols, grid.token_split)
    layout = Layout(*shape, config.parallel.memory or "fast", train.accumulation, train.recompute)
    return Estimate.of(CostModel(model, config, hardware).work(layout))


def _layouts(config: Config, processes: int, tokens: int) -> Iterator[Layout]:
    parallel, train = config.parallel, config.train
    if parallel.token_split != "auto":
        check_token_split(processes, 1, parallel.token_split)
    for rows, cols in grids_for(processes):
        for split in divisors(rows):
            if split == parallel.token_split or (parallel.token_split == "auto" and split <= tokens):
                for mode in [parallel.memory] if parallel.memory else ["fast", "saving"]:
                    replicas = processes // (rows * cols)
                    yield Layout(replicas, rows, cols, split, mode, train.accumulation, train.recompute)


def _in_enough_passes(cost_model: CostModel, layout: Layout) -> Estimate:
    """Doubles the accumulation until the layout fits, or a pass has one sample."""
    work = cost_model.work(layout)
    while not (estimate := Estimate.of(work)).fits and work.micro_batch_size > 1:
        work = cost_model.work(replace(work.layout, accumulation=min(2 * work.layout.accumulation, work.samples)))
    return estimate
