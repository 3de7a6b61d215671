"""The costs around a training job: python -m benchmarks.jobs [every-model|saving|drift|loading]"""

import argparse
import gc
import json
import os
import re
import statistics
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.support.processes import on_ranks
from tests.support.runs import run_to_end
from vit2d.engine.config import load_config
from vit2d.engine.training.setup import prepare
from vit2d.models import Grid, create_model, list_models, load_weights
from vit2d.models.parallel import local

from .measuring import heap_bytes, resident_bytes, sampling_peak


def _step_each_model() -> None:
    grid = Grid(2, 2)
    for name in (name for name in list_models() if not re.search("video|huge|giant|7b", name)):
        model = create_model(name, grid=grid)
        images = torch.randn(2, *model.architecture.sample_shape, generator=torch.Generator().manual_seed(0))
        optimizer, before = (
            torch.optim.SGD(model.parameters(), lr=0.01),
            local(model.blocks[0].get_parameter("attn.qkv.weight")).clone(),
        )
        loss = F.cross_entropy(model(grid.split(images)), grid.split(torch.tensor([1, 2])))
        loss.backward()
        optimizer.step()
        assert loss.isfinite()
        assert not torch.equal(before, local(model.blocks[0].get_parameter("attn.qkv.weight")))
        if grid.rank == 0:
            print(f"{name}: took a step on 2x2, loss {loss.item():.2f}", flush=True)
        del model, optimizer, loss
        gc.collect()


def every_model(scratch: Path) -> None:
    on_ranks(4, _step_each_model, timeout=1800)


def _time_steps(config: str, settings: list[str]) -> list[tuple[float, int]]:
    """The time and resident memory at the end of each step's update."""
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        experiment = prepare(load_config(config, settings))
        between, marks = experiment.batches.between, []

        def marking(*span: int) -> Any:
            for batch in between(*span):
                marks.append((time.perf_counter(), resident_bytes()))
                yield batch

        experiment.batches.between = marking  # type: ignore[method-assign, assignment]
        run_to_end(experiment)
    return marks


def saving(scratch: Path) -> None:
    settings = ["train.max_steps=13", "checkpoint.every_steps=4", "data.max_val_samples=2", f"output={scratch}"]
    times = [mark for mark, _ in on_ranks(4, _time_steps, "vit_base_2d.py", settings, timeout=900)[0]]
    seconds = {step: times[step] - times[step - 1] for step in range(1, 13)}
    plain = statistics.median(seconds[step] for step in (2, 3, 7, 11))
    print(f"ViT-B on 2x2 at batch 8: {plain:.2f} s a step")
    for step in (4, 8):
        slowed = sum(seconds[later] - plain for later in (step + 1, step + 2))
        held_up = seconds[step] - plain
        print(f"the save at step {step} held training up for {held_up:.2f} s, and slowed two steps by {slowed:.2f} s")


def drift(scratch: Path) -> None:
    ranks = on_ranks(4, _time_steps, "quickstart.yaml", ["train.epochs=44", f"output={scratch}"], timeout=900)
    for step in (100, 400, 700, 1000):
        print(f"step {step}: resident MB by rank {[round(marks[step - 1][1] / 1e6) for marks in ranks]}")


def _load(path: Path) -> dict[str, int]:
    grid = Grid(2, 2, device="cpu")
    create_model("vit_micro_2d_patch4_8", grid=grid)  # the first model imports much of torch
    heap, resident = heap_bytes(), resident_bytes()
    with sampling_peak(heap_bytes) as heap_peak, sampling_peak(resident_bytes) as resident_peak:
        model = create_model("vit_large_2d_patch16_224", grid=grid)
        load_weights(model, path, quiet=True)
    return {
        "own shard": sum(local(parameter).nbytes for parameter in model.parameters()),
        "largest tensor": max(4 * parameter.numel() for parameter in model.parameters()),
        "peak allocated": heap_peak[0] - heap,
        "peak resident, with the file's pages": resident_peak[0] - resident,
    }


def loading(scratch: Path) -> None:
    with torch.device("meta"):
        shapes = timm.create_model("vit_large_patch16_224").state_dict()
    save_file({name: torch.ones(tensor.shape) for name, tensor in shapes.items()}, scratch / "large.safetensors")
    for rank, sizes in enumerate(on_ranks(4, _load, scratch / "large.safetensors")):
        print(f"rank {rank}, MB:", json.dumps({name: round(size / 1e6, 1) for name, size in sizes.items()}))


if __name__ == "__main__":
    measurements = {job.__name__.replace("_", "-"): job for job in (every_model, saving, drift, loading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements, nargs="+")
    for chosen in parser.parse_args().measurement:
        with tempfile.TemporaryDirectory() as folder:
            measurements[chosen](Path(folder))
