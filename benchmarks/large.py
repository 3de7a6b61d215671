"""Training steps at full size on four ranks, from a file of random weights: python -m benchmarks.large {huge,7b} FOLDER

The folder needs 25 GB. Each rank reports the peak of its resident memory up to the last step, and with the saving that
follows, beside the planner's figure for tensors.
"""

import argparse
import json
import resource
import shutil
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import timm
import torch
from safetensors.torch import save_file
from timm.models._hub import save_config_for_hf

from tests.support.processes import on_ranks
from vit2d.engine.config import load_config
from vit2d.engine.monitoring.messages import RunLog
from vit2d.engine.planning import Hardware, estimate_for
from vit2d.engine.training.checkpoints import Checkpoints
from vit2d.engine.training.setup import opened_run, prepare
from vit2d.engine.training.trainer import Trainer
from vit2d.models.checkpoint import Manifest

from .report import markdown

CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "huge": ("vit_huge_patch14_224", {"train.batch_size": 4}),
    "7b": (
        "vit_7b_patch16_dinov3",
        {"train.batch_size": 2, "model.lora.rank": 8, "model.quantization": "int8", "train.recompute": True},
    ),
}
_STEPS = 2
_FILE_BYTES = 10**9


def write_weights(name: str, folder: Path) -> None:
    """A timm folder in bf16, in parts, so that the whole never has to be in memory."""
    with torch.device("meta"):
        model = timm.create_model(name, num_classes=0, img_size=224)
    folder.mkdir(parents=True)
    parts: list[list[str]] = [[]]
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    for key in shapes:
        if 2 * sum(shapes[earlier].numel() for earlier in parts[-1]) > _FILE_BYTES:
            parts.append([])
        parts[-1].append(key)
    files = {key: f"model-{number}.safetensors" for number, keys in enumerate(parts) for key in keys}
    for keys in parts:
        save_file({key: _random(key, shapes[key]) for key in keys}, folder / files[keys[0]])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    save_config_for_hf(model, folder / "config.json")


def _random(key: str, shape: torch.Size) -> torch.Tensor:
    values = torch.empty(shape).uniform_(-0.03, 0.03)
    return (values + 1 if "norm" in key and key.endswith("weight") else values).bfloat16()


def train(settings: dict[str, Any]) -> tuple[list[float], list[float]]:
    """The table's bytes, and the losses."""
    peaks, losses, save = [_peak_resident()], list[float](), Checkpoints.save

    def noting(checkpoints: Checkpoints, manifest: Manifest) -> None:
        peaks.append(_peak_resident())
        save(checkpoints, manifest)

    experiment = prepare(load_config(None, given={"recipe": "none", **settings}))
    with (
        RunLog() as run_log,
        opened_run(experiment, run_log, lambda record: losses.append(record["loss"])) as run,
        patch.object(Checkpoints, "save", noting),
    ):
        Trainer(run).train()
    hardware = Hardware.of(experiment.config.parallel, torch.device("cpu"), 4)
    return [
        *peaks[:2],
        _peak_resident(),
        estimate_for(experiment.task_model.model, experiment.config, hardware).memory,
    ], losses


def _peak_resident() -> float:
    return 1024.0 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    (name, own), output = CASES[options.case], options.folder / "run"
    if not (options.folder / name).exists():
        on_ranks(1, write_weights, name, options.folder / name, timeout=3600)
    samples = own["train.batch_size"]
    settings = own | {
        "model.weights": str(options.folder / name),
        "data": {"max_train_samples": samples, "max_val_samples": 2},
        "parallel": {"grid": "2x2", "memory": "saving", "timeout": 3600},
        "train.epochs": _STEPS,
        "train.eval_every_epochs": _STEPS,
        "train.log_every": 1,
        "optimizer.lr": 1e-5,
        "resume": "never",
        "output": str(output),
    }
    start = time.perf_counter()
    results = on_ranks(4, train, settings, timeout=7200)
    shutil.rmtree(output)
    print(f"{name}: losses {results[0][1]} on the same {samples} images; {time.perf_counter() - start:.0f} s in all")
    rows = [[str(rank), *(f"{size / 1e9:.2f}" for size in result[0])] for rank, result in enumerate(results)]
    print(
        markdown(
            [["Rank", "GB resident at the start", "Peak in training", "With saving", "The planner's tensors"], *rows]
        )
    )


if __name__ == "__main__":
    main()
