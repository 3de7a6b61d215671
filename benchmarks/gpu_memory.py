"""The planner's memory against the peak that CUDA's allocator reserves: python -m benchmarks.gpu_memory

For each job the planner chooses a layout. The trainer then takes steps in it and validates, at full size, as rank 0 on
the simulated GPU. That runs torch's real allocator, and needs no GPU. The command fails if a figure is off by more than
10% and by more than two of the allocator's pages, or a job runs out of memory.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import warnings
from dataclasses import dataclass, replace
from itertools import product
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from tests.support.fake_cuda import Simulator, what_is_missing
from tests.support.processes import collect_garbage_seldom, on_ranks
from tests.support.runs import run_to_end
from vit2d.engine.config import Config, load_config
from vit2d.engine.model_builder import ModelBuilder
from vit2d.engine.placement import planned_model
from vit2d.engine.planning import Estimate, Hardware, plan, recommend
from vit2d.engine.tasks import task_for
from vit2d.engine.training import frozen_base
from vit2d.engine.training.checkpoints import Checkpoints
from vit2d.engine.training.setup import prepare
from vit2d.engine.training.trainer import Trainer
from vit2d.models import InputError
from vit2d.models.parallel import Init

from .report import markdown

TOLERANCE = 0.1
SLACK_BYTES = 40 * 2**20  # two of the allocator's pages, which are more than 10% of a tiny job
OUTSIDE_THE_ALLOCATOR_GB = 2  # left to CUDA's context, its libraries and NCCL
_STEPS = 5
_BF16 = "data.source=folder train.precision=bf16 model.num_classes=1000"
_SMALL_FINE_TUNING = "model.img_size=112 train.batch_size=20 train.clip_grad_norm=1"
_FOR_SPEED = {
    "automatic recomputation": "train.recompute=auto train.compile=false train.batch_size=256 train.accumulation=1",
    "automatic recomputation, compiled": "train.recompute=auto train.batch_size=1280 train.accumulation=1",
    "selective and compiled": "train.recompute=selective",
    "Muon and patch dropout": "optimizer.name=muon model.patch_drop_rate=0.5 train.compile=false",
    "CUDA graph": "train.cuda_graph=true train.compile=false",
}
_DINO_7B = "task=dino task.centring=sinkhorn task.head_dim=8192 task.bottleneck_dim=512 task.prototypes=262144"
_DINOV3 = "rope_type=dinov3 pos_embed=none reg_tokens=4 mlp_layer=swiglu act_layer=silu key_bias=false init_values=1"


@dataclass(frozen=True)
class Job:
    config: str | None
    settings: str = ""
    gpus: tuple[int, ...] = (1, 8, 64)
    gigabytes: tuple[int, ...] = (24, 40, 80)

    def load(self, options: str = "", **given: Any) -> Config:
        return load_config(self.config, f"recipe=none {self.settings} {options}".split(), given)


def _model(name: str, keys: str = "") -> str:
    return " ".join(f"model.{key}" for key in f"name={name} {keys}".split())


# The planner's formulas and constants were set with these in view.
FOR_TUNING = {
    "vit_tiny.yaml": Job("vit_tiny.yaml"),
    "vit_small.yaml": Job("vit_small.yaml"),
    "vit_base.yaml": Job("vit_base.yaml"),
    "vit_large.yaml": Job("vit_large.yaml"),
    "vit_large.yaml, not compiled": Job("vit_large.yaml", "train.compile=false"),
    "vit_large_finetune.yaml": Job("vit_large_finetune.yaml", "model.weights=null"),
    "cifar10.yaml": Job("cifar10.yaml"),
    "ViT-H": Job(None, f"{_BF16} {_model('vit_huge_2d_patch14_224', 'drop_path_rate=0.3')} train.batch_size=1024"),
    "7B": Job(None, f"{_BF16} {_model('vit_7b_2d_patch16_224')} train.batch_size=512"),
    "7B, LoRA over int8": Job(
        None, f"{_BF16} {_model('vit_7b_2d_patch16_224', 'lora.rank=8 quantization=int8')} train.batch_size=256"
    ),
    **{
        f"ViT-L, {name}": Job("vit_large.yaml", f"{settings} parallel.device_memory_gb=24", (1, 8), (24,))
        for name, settings in _FOR_SPEED.items()
    },
    "DINO, vit_large_dino.yaml": Job("vit_large_dino.yaml", "", (8, 64), (80,)),
    "DINO, 7B with LoRA over int8": Job(
        None,
        f"{_BF16} {_model('vit_7b_2d_patch16_224', 'lora.rank=8 quantization=int8')} train.batch_size=256 {_DINO_7B}",
        (4,),
        (40,),
    ),
    "finetune.yaml": Job("finetune.yaml", _SMALL_FINE_TUNING),
    "lora.yaml": Job("lora.yaml", _SMALL_FINE_TUNING),
    **{
        f"{name}.yaml": Job(f"{name}.yaml")
        for name in (
            "quickstart",
            "fashion_mnist",
            "multilabel",
            "regression",
            "segmentation",
            "mae",
        )
    },
}
HELD_OUT = {
    "ViT-g, LAMB, average": Job(
        None,
        f"{_BF16} {_model('vit_giant_2d_patch14_224', 'drop_path_rate=0.4 init_values=1e-5')} train.batch_size=768 "
        "optimizer.name=lamb train.ema_decay=0.999",
    ),
    "ViT-L at 518 pixels, DINOv3's block": Job(
        None,
        f"{_BF16} {_model('vit_large_2d_patch16_224', f'patch_size=14 img_size=518 {_DINOV3}')} train.batch_size=96",
    ),
    "ViT-B segmentation at 1,024 pixels": Job(
        None,
        f"{_BF16} {_model('vit_base_2d_patch16_224', 'img_size=1024 num_classes=19')} task=segmentation "
        "train.batch_size=16",
    ),
    "ViT-L, DPT for depth at 512 pixels": Job(
        None,
        f"{_BF16} {_model('vit_large_2d_patch16_224', 'img_size=512 num_classes=1')} task=pixel_regression "
        "task.decoder=dpt train.batch_size=32",
        gpus=(1, 8),
        gigabytes=(24, 80),
    ),
    "ViT-L MAE": Job(None, f"{_BF16} {_model('vit_large_2d_patch16_224')} task=mae train.batch_size=2048"),
    "ViT-B in fp32, SGD": Job(
        None,
        f"{_BF16} {_model('vit_base_2d_patch16_384')} train.precision=fp32 optimizer.name=sgd train.batch_size=512",
    ),
    "ViT-H, LoRA over bf16, compiled": Job(
        None,
        f"{_BF16} {_model('vit_huge_2d_patch14_224', 'lora.rank=16 bf16_weights=*')} train.batch_size=384 "
        "train.compile=true",
        gpus=(1, 8),
    ),
}


class _Blanks:
    """Samples that are never read, but for the first few."""

    def __init__(self, config: Config, count: int) -> None:
        self._count = count
        self._task = config.task.name
        self._classes = len(config.data.classes)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[np.ndarray, Any]:
        labels = {
            "segmentation": np.arange(64, dtype=np.uint8).reshape(8, 8) % 2,
            "pixel_regression": np.arange(64.0).reshape(8, 8),
            "multilabel": np.arange(self._classes) % 2 == index % 2,
            "regression": np.full(self._classes, float(index)),
        }
        return np.zeros((8, 8, 3), np.uint8), labels.get(self._task, index % self._classes)


def choose(job: Job, gpus: int, gigabytes: int) -> Estimate | None:
    """Returns what `vit2d plan` recommends, or None if it finds that nothing fits."""
    config = job.load(f"parallel.device_memory_gb={gigabytes}")
    model = planned_model(ModelBuilder.for_training(config), task_for(config.task), [])
    try:
        return recommend(plan(model, config, gpus, Hardware.of(config.parallel)), config)
    except InputError:
        return None


def peaks(job: Job, options: str) -> tuple[int, int] | None:
    """Trains on blank samples, and returns the most bytes reserved and allocated. None means out of memory."""
    collect_garbage_seldom()
    config = job.load()
    outputs = ModelBuilder.for_training(config).outline().num_classes
    classes = {"segmentation": config.model.num_classes or 20, "mae": 2}.get(config.task.name, outputs)
    config = job.load(data={"classes": list(map(str, range(classes)))})
    size = config.train.batch_size
    data = {"classes": config.data.classes, "train": _Blanks(config, _STEPS * size), "val": _Blanks(config, size)}
    if config.task.name == "dino":  # without values, a validation has no neighbours
        options += " task.knn_samples=0"
    limits = "data.max_train_samples=null data.max_val_samples=null data.root=null data.workers=0"
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        # Drawing, loading and saving billions of values takes the host minutes, and the device no memory.
        patch.object(Init, "fill", lambda _, shard, *__: shard.fill_(0.001)),
        patch.object(frozen_base, "load_pretrained"),
        patch.object(Checkpoints, "save"),
        patch.object(Trainer, "_save_final_weights"),
    ):
        settings = f"{options} data.source=custom {limits} train.max_steps={_STEPS} output={folder}"
        try:
            experiment = prepare(job.load(settings, data=data))
            for batches in (experiment.batches, experiment.validation.batches):
                batches.read = lambda _, blank=batches.blank: blank  # type: ignore[misc]
            vars(experiment.task_model.task)["pictures"] = lambda *_: {}
            vars(experiment.task_model.task)["scores"] = lambda *_: {}
            run_to_end(experiment)
        except torch.OutOfMemoryError:
            return None
    return torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()


def peaks_on_a_gpu(job: Job, options: str, gigabytes: float) -> tuple[int, int] | None:
    torch.cuda.set_per_process_memory_fraction(gigabytes * 1e9 / torch.cuda.mem_get_info()[1])
    return peaks(job, options)


def check(simulator: Simulator | None, name: str, job: Job) -> list[tuple[list[str], bool]]:
    """Returns the job's rows of the table, each with whether it holds. A layout runs once, on the smallest device.

    Without a simulator it runs on this machine's GPU.
    """
    sizes_by_choice: dict[tuple[int, str | None], list[int]] = {}
    estimates = {}
    for gpus, gigabytes in product(job.gpus, job.gigabytes):
        estimate = choose(job, gpus, gigabytes)
        options = None if estimate is None else estimate.layout.options(job.load()).replace("--set ", "")
        sizes_by_choice.setdefault((gpus, options), []).append(gigabytes)
        estimates[gpus, options] = estimate
    rows = []
    for (gpus, options), sizes in sizes_by_choice.items():
        row = [name, str(gpus), ", ".join(map(str, sizes))]
        if (estimate := estimates[gpus, options]) is None:
            rows.append(([*row, "nothing fits", "-", "-", "-", "-"], True))
            continue
        layout = estimate.layout
        how = [layout.name, layout.mode, f"{layout.accumulation} x"]
        if layout.recompute:
            how.append(f"recompute {layout.recompute}")
        row += [", ".join(how), f"{estimate.memory / 1e9:.2f}"]
        free = min(sizes) - OUTSIDE_THE_ALLOCATOR_GB
        if simulator is None:
            found = on_ranks(1, peaks_on_a_gpu, job, options, free, timeout=1800)[0]
        else:
            device = {"values": False, "triton": False, "world": gpus, "memory_gb": free, "sm": 90}
            found = simulator(peaks, job, options, timeout=1800, **device)
        if found is None:
            rows.append(([*row, "out of memory", "-", "-"], False))
        else:
            reserved, allocated = found
            error = estimate.memory - reserved
            cells = [f"{reserved / 1e9:.2f}", f"{allocated / 1e9:.2f}", f"{error / reserved:+.1%}"]
            rows.append(([*row, *cells], abs(error) <= max(TOLERANCE * reserved, SLACK_BYTES)))
        print(" | ".join(rows[-1][0]), file=sys.stderr, flush=True)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--held-out", action="store_true", help="the jobs that set none of the planner's constants")
    parser.add_argument("--only", default="", help="part of a job's name")
    parser.add_argument("--real", type=int, metavar="GB", help="run the jobs for one GPU of this size on a real GPU")
    options = parser.parse_args()
    jobs = {name: job for name, job in (HELD_OUT if options.held_out else FOR_TUNING).items() if options.only in name}
    if options.real and not torch.cuda.device_count():
        raise SystemExit("error: --real needs a GPU")
    if options.real:
        jobs = {name: replace(job, gpus=(1,), gigabytes=(options.real,)) for name, job in jobs.items()}
    elif missing := what_is_missing():
        raise SystemExit(f"error: {missing}")
    with contextlib.nullcontext() if options.real else contextlib.closing(Simulator()) as simulator:
        rows = [row for name, job in jobs.items() for row in check(simulator, name, job)]
    header = ["Job", "GPUs", "GB each", "The planner's choice", "Planned GB", "Reserved", "Allocated", "Error"]
    print(markdown([header, *(cells for cells, _ in rows)]))
    misses = sum(not holds for _, holds in rows)
    print(f"\n{len(rows) - misses} of {len(rows)} hold.")
    return int(misses > 0)


if __name__ == "__main__":
    from benchmarks import gpu_memory  # so that the simulator's processes can find `Job` by its module's name

    sys.exit(gpu_memory.main())
