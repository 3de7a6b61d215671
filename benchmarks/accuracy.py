"""Workload F, the time to 87% on Fashion-MNIST from scratch: python -m benchmarks.accuracy

Each contender runs its whole schedule on four CPU ranks, and is then scored on the 10,000 test images. The time is
that of the steps, with their loading. The peer is timm's ViT and Muon under DDP, with the shipped recipe and the same
matrix kernel. The command fails if the shipped recipe misses 87%, or the peer's mean score is a point or more from it.
"""

import argparse
import io
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from statistics import fmean
from typing import Any
from unittest.mock import patch

import timm.optim.muon
import torch
import torch.distributed as dist
import torch.nn.functional as F
from timm.models import VisionTransformer
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tests.support.processes import on_ranks
from tests.support.runs import metrics, run_to_end
from vit2d.engine.config import load_config
from vit2d.engine.training.setup import Experiment, prepare
from vit2d.models.parallel.cpu.products import linear

from .report import markdown

GOAL = 87.0
RANKS = 4
RECIPE = "fashion_mnist_muon.yaml"


def _experiment(config: str, folder: str, seed: int) -> Experiment:
    settings = [f"seed={seed}", f"output={folder}", "train.eval_every_epochs=100", "checkpoint.every_steps=null"]
    return prepare(load_config(config, settings))


def ours(config: str, folder: str, seed: int) -> tuple[float, float]:
    """Returns the seconds of train.py's steps, and the final top-1."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        experiment = _experiment(config, folder, seed)
        between = experiment.batches.between
        starts = []

        def noting_times(first: int, last: int) -> Any:
            starts.append(time.perf_counter())
            yield from between(first, last)

        def validation_after_the_steps(*steps: int) -> Any:
            starts.append(time.perf_counter())
            return validation(*steps)

        validation = experiment.validation.batches.between
        with (
            patch.object(experiment.batches, "between", noting_times),
            patch.object(experiment.validation.batches, "between", validation_after_the_steps),
        ):
            run_to_end(experiment)
    return starts[1] - starts[0], metrics(folder)[-1]["val_top1"] if dist.get_rank() == 0 else 0.0


def timm_ddp(folder: str, seed: int) -> tuple[float, float]:
    """The same for the peer, which takes its batches from vit2d's loader."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        experiment = _experiment(RECIPE, folder, seed)
    config = experiment.config
    steps = experiment.cadence.last_step
    torch.manual_seed(seed)
    model = VisionTransformer(**experiment.task_model.architecture.timm_arguments())
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            vars(layer)["forward"] = partial(linear, weight=layer.weight, bias=layer.bias)
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
    groups = param_groups_weight_decay(model, config.optimizer.weight_decay, model.no_weight_decay())
    optimizer = timm.optim.Muon(
        groups, config.optimizer.lr, momentum=config.optimizer.momentum, betas=config.optimizer.betas
    )
    warmup = round(config.schedule.warmup_epochs * experiment.batches.order.steps_per_epoch)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (warmup + 1), (steps - step) / (steps - warmup))
    )
    # timm's default, bf16, can make the whole step three times as slow on a CPU.
    iterate = partial(timm.optim.muon.zeropower_via_newtonschulz, dtype=torch.float32)

    start = time.perf_counter()
    with patch.object(timm.optim.muon, "zeropower_via_newtonschulz", iterate):
        for batch in experiment.batches.between(1, steps):
            logits = parallel(batch.inputs)
            F.cross_entropy(logits, batch.targets["label"], label_smoothing=config.train.label_smoothing).backward()
            nn.utils.clip_grad_norm_(model.parameters(), config.train.clip_grad_norm or torch.inf)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return time.perf_counter() - start, _top1(model.eval(), experiment)


@torch.no_grad()
def _top1(model: nn.Module, experiment: Experiment) -> float:
    batches = experiment.validation.batches
    right: Tensor = torch.zeros(())
    for batch in batches.one_epoch():
        right += (model(batch.inputs).argmax(1) == batch.targets["label"]).sum()
    dist.all_reduce(right)
    return 100 * right.item() / batches.order.size


CONTENDERS = {
    "vit2d": partial(ours, RECIPE),
    "timm + DDP": timm_ddp,
    "fashion_mnist.yaml": partial(ours, "fashion_mnist.yaml"),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of those to run beside vit2d")
    options = parser.parse_args()
    names = [name for name in CONTENDERS if name == "vit2d" or any(part in name for part in options.only)]
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for seed in range(options.seeds):
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                results[name].append(on_ranks(RANKS, CONTENDERS[name], f"{folder}/run", seed, timeout=3600)[0])
            print(f"seed {seed}, {name}: {results[name][-1]}", file=sys.stderr, flush=True)

    seconds = {name: fmean(time for time, _ in runs) for name, runs in results.items()}
    scores = {name: [score for _, score in runs] for name, runs in results.items()}
    rows = [["Contender", "Seconds", "Against vit2d", "Top-1 of each seed"]]
    for name in names:
        each = ", ".join(f"{score:.2f}" for score in scores[name])
        rows.append([name, f"{seconds[name]:.0f}", f"{seconds[name] / seconds['vit2d']:.2f}", each])
    print(markdown(rows))
    peers_agree = all(abs(fmean(scores[name]) - fmean(scores["vit2d"])) < 1 for name in names if "timm" in name)
    return 0 if peers_agree and min(scores["vit2d"]) >= GOAL else 1


if __name__ == "__main__":
    sys.exit(main())
