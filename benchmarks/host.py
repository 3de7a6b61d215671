"""What a step costs the host: python -m benchmarks.host

One process plays a rank of four on torch's fake process group, with 12 blocks of next to no width. The arithmetic is
then nearly free, and what remains is the time that a GPU would wait for Python and the dispatcher.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tests.support.processes import on_ranks, simulate_peers
from vit2d.engine.config import load_config
from vit2d.engine.training.optimization import Optimization
from vit2d.models import Grid, create_model

from . import contenders
from .contenders import Contender, Workload
from .report import host_tables

Step = Callable[[], object]
NARROW = Workload(
    "ViT-B's 12 blocks at width 16",
    "vit_base_2d_patch16_224",
    batch=8,
    overrides={"embed_dim": 16, "num_heads": 2, "img_size": 8, "patch_size": 4, "num_classes": 10},
)


def steps(short: bool) -> dict[str, Step]:
    """The reference comes first."""
    ours = partial(contenders.vit2d, rows=2, cols=2, transport="native", device="cpu")
    dropping = replace(NARROW, overrides=NARROW.overrides | {"drop_path_rate": 0.1})
    variants = {"vit2d 2x2": partial(ours, NARROW)}
    if not short:
        variants["vit2d 2x2, drop-path"] = partial(ours, dropping)
        variants["vit2d 2x2, overlap 2"] = partial(ours, NARROW, overlap=2)
    built = {
        "timm + FSDP2": contenders.timm_fsdp2(NARROW, device="cpu"),
        "timm, one process": contenders.timm_alone(replace(NARROW, batch=NARROW.batch // 4), "cpu"),
        **{name: build() for name, build in variants.items()},
        **{f"{name}, compiled": build(compile=True) for name, build in variants.items()},
    }
    found: dict[str, Step] = {name: contenders.training_step(one, *NARROW.samples()) for name, one in built.items()}
    return found | {"vit2d 2x2, compiled, train.py's AdamW": with_own_optimizer(ours(NARROW, compile=True))}


def optimization_for(model: Any, optimizer: str) -> Optimization:
    config = load_config(None, given=NARROW.settings | {"optimizer": {"name": optimizer}})
    return Optimization(model, config, steps_per_epoch=100, total_steps=100)


def with_own_optimizer(contender: Contender) -> Step:
    optimization, samples = optimization_for(contender.model, "adamw"), NARROW.samples()

    def step() -> None:
        contender.loss(*samples).backward()
        optimization.update(1, wants_norm=False)

    return step


def updates() -> dict[str, Step]:
    """The trainer's whole update, on gradients that are ready."""
    grid = Grid(2, 2, transport="native", device="cpu")

    def update_with(optimizer: str) -> Step:
        model = create_model(NARROW.model, grid=grid, **NARROW.overrides)
        optimization = optimization_for(model, optimizer)
        gradients = {parameter: torch.ones_like(parameter) for parameter in model.parameters()}

        def update() -> None:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            optimization.update(1, wants_norm=False)

        return update

    return {"AdamW": update_with("adamw"), "LAMB": update_with("lamb")}


def in_turn(work: dict[str, Step], rounds: int) -> dict[str, list[float]]:
    """Seconds for each, round by round."""
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds + 1):
        for name, step in work.items():
            step()  # the others have emptied the processor's caches
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
    return {name: values[1:] for name, values in seconds.items()}


def measure(rounds: int, short: bool) -> dict[str, dict[str, list[float]]]:
    torch.set_num_threads(1)
    simulate_peers(4)
    return {"steps": in_turn(steps(short), rounds), "updates": in_turn(updates(), rounds)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--short", action="store_true", help="leave out drop-path and overlap")
    options = parser.parse_args()
    print(host_tables(on_ranks(1, measure, options.rounds, options.short, timeout=1800)[0]))
