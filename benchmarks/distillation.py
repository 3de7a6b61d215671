"""What distill.yaml is worth with few labels: python -m benchmarks.distillation FOLDER, a folder of classes.

One small ViT is distilled, or pretrained as a masked autoencoder, or left random, and then fine-tuned on the same few
labels. The other two get as many seconds of steps as the distillation took, its teacher included.
All stages use distill.yaml's optimizer.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from vit2d.engine import train
from vit2d.engine.config import load_config

from .report import markdown

_LABELS = 200
_TUNING_STEPS = 300
_RATES = (3e-4, 1e-3, 4e-3)  # each start gets its best
_DECODER = {"decoder_dim": 64, "decoder_depth": 1, "decoder_heads": 4}


def run(task: Any, steps: int, output: Path, overrides: dict[str, Any]) -> tuple[float, dict[str, float]]:
    """Trains distill.yaml's model with this task. Returns the seconds of its steps, and its last scores."""
    shipped = load_config("distill.yaml")
    model = {"name": shipped.model.name, **shipped.model.overrides}
    batch_size = shipped.train.batch_size
    config = {
        "task": task or shipped.task.given_keys | {"name": "distill"},
        "model": model,
        "data": {"source": "folder"},
    }
    length = {"train.max_steps": steps, "train.eval_every_steps": steps, "train.log_every": steps}
    records: list[dict[str, Any]] = []
    settings = {"train.batch_size": batch_size, "output": str(output), "data.max_val_samples": 2000}
    settings |= {"optimizer.name": shipped.optimizer.name, "optimizer.lr": shipped.optimizer.lr}
    result = train(config, overrides=settings | length | overrides, on_log=records.append)
    return steps * batch_size / records[-1]["images_per_second"], result.scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    rows = [["Start", "Seed", "Seconds before tuning", *(f"Top-1 at {rate:g}" for rate in _RATES)]]
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            rows += _compare(Path(scratch), {"data.root": options.folder, "seed": seed})
    print(markdown(rows))


def _compare(folder: Path, common: dict[str, Any]) -> list[list[str]]:
    few = common | {"data.max_train_samples": _LABELS, "augment.hflip": 0.5}
    mae = {"name": "mae", **_DECODER}
    steps = load_config("distill.yaml").train.max_steps
    assert steps is not None
    budget, _ = run(None, steps, folder / "distilled", common | {"task.knn_samples": 0, "data.max_val_samples": 32})
    spent = {"distilled": budget}
    # Both other starts train for the same time, by the speed of a short trial.
    for name, task, settings in (("autoencoder", mae, common), ("random", "classification", few)):
        trial, _ = run(task, 200, folder / f"{name} trial", settings)
        spent[name], scores = run(task, round(200 * budget / trial), folder / name, settings)

    rows = [["random, with that time spent on the labels", str(common["seed"]), f"{spent['random']:.0f}"]]
    rows[0] += [f"{scores['val_top1']:.1f} at the shipped rate", "", ""]
    for name in ("distilled", "autoencoder", "random"):
        start = {} if name == "random" else {"model.weights": str(folder / name)}
        top1 = [
            run("classification", _TUNING_STEPS, folder / f"{name} {rate}", few | start | {"optimizer.lr": rate})[1]
            for rate in _RATES
        ]
        seconds = 0 if name == "random" else spent[name]
        rows.append([name, str(common["seed"]), f"{seconds:.0f}", *(f"{one['val_top1']:.1f}" for one in top1)])
    return rows


if __name__ == "__main__":
    main()
