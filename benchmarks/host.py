"""What a step costs the host: python -m benchmarks.host

One process plays a rank of four on torch's fake process group, with 12 blocks of next to no width. The arithmetic is
then nearly free, and what remains is the time that a GPU would wait for Python and the dispatcher.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from tests.support.processes import on_ranks, simulate_peers
from vit2d.engine.config.loading import load_config
from vit2d.engine.optimization import Optimization
from vit2d.models import Grid, create_model

from . import contenders
from .contenders import Workload
from .report import markdown

Step = Callable[[], object]
REFERENCE = "timm + FSDP2"
NARROW = Workload(
    "ViT-B's 12 blocks at width 16",
    "vit_base_2d_patch16_224",
    batch=8,
    overrides={"embed_dim": 16, "num_heads": 2, "img_size": 8, "patch_size": 4, "num_classes": 10},
)


def steps(compiled: bool) -> dict[str, Step]:
    ours = partial(contenders.vit2d, rows=2, cols=2, transport="native", device="cpu")
    dropping = replace(NARROW, overrides=NARROW.overrides | {"drop_path_rate": 0.1})
    builds = {
        "timm, one process": partial(contenders.timm_alone, replace(NARROW, batch=NARROW.batch // 4), "cpu"),
        REFERENCE: partial(contenders.timm_fsdp2, NARROW, device="cpu"),
        "vit2d 2x2": partial(ours, NARROW),
        "vit2d 2x2, overlap 2": partial(ours, NARROW, overlap=2),
        "vit2d 2x2, drop-path": partial(ours, dropping),
    }
    if compiled:
        builds |= {f"{name}, compiled": partial(build, compile=True) for name, build in builds.items() if "2x2" in name}
    return {name: contenders.training_step(build(), *NARROW.samples()) for name, build in builds.items()}


def updates() -> dict[str, Step]:
    """The trainer's whole update, on gradients that are ready."""
    grid = Grid(2, 2, transport="native", device="cpu")

    def update_with(optimizer: str) -> Step:
        model = create_model(NARROW.model, grid=grid, **NARROW.overrides)
        config = load_config(None, given=NARROW.settings | {"optimizer": {"name": optimizer}})
        optimization = Optimization(model, config, steps_per_epoch=100, total_steps=100)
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


def measure(rounds: int, compiled: bool) -> dict[str, dict[str, list[float]]]:
    torch.set_num_threads(1)
    simulate_peers(4)
    return {"steps": in_turn(steps(compiled), rounds), "updates": in_turn(updates(), rounds)}


def tables(results: dict[str, dict[str, list[float]]]) -> str:
    def table(title: str, seconds: dict[str, list[float]], reference: str) -> str:
        rows = [[title, "Host ms", f"Against {reference}"]]
        for name, values in seconds.items():
            ratio = statistics.median(own / other for own, other in zip(values, seconds[reference], strict=True))
            rows.append([name, f"{1e3 * statistics.median(values):.1f}", f"{ratio:.2f}"])
        return markdown(rows)

    return table("A step", results["steps"], REFERENCE) + "\n\n" + table("An update", results["updates"], "AdamW")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--eager", action="store_true", help="leave out the compiled rows")
    parser.add_argument("--output", type=Path, help="also write the measurements to this JSON file")
    options = parser.parse_args()
    results = on_ranks(1, measure, options.rounds, not options.eager, timeout=1800)[0]
    if options.output:
        options.output.write_text(json.dumps(results) + "\n")
    print(tables(results))


if __name__ == "__main__":
    main()
