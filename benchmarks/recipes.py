"""How good the default recipe is: python -m benchmarks.recipes --photographs FOLDER --camvid FOLDER --kvasir FOLDER

Each job gives only weights, data and a length. It is set against a linear model on the frozen features, and against
a small sweep. Runs are kept by their settings, so a second call trains only what has changed.
"""

import argparse
import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from vit2d.engine import train
from vit2d.engine.config import Config, load_config
from vit2d.engine.loaders import build_eval_loader
from vit2d.engine.model_builder import join_world
from vit2d.engine.tasks import Classification
from vit2d.engine.training.changes import changed_settings
from vit2d.engine.training.setup import prepare
from vit2d.engine.training.training_data import open_training_data
from vit2d.models import load_model

Settings = dict[str, Any]
BACKBONES = {
    "DINOv2-S": ("facebook/dinov2-small", 14),
    "ViT-Ti": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 16),
}
EPOCHS = 4
_RATE_FACTORS = {"rates / 3": 1 / 3, "rates x 3": 3}


@dataclass(frozen=True)
class Job:
    settings: Settings  # all but the weights and the input's size
    patches: tuple[int, int]  # few, so that two cores can run it all
    score: str


def jobs(photographs: str, camvid: str, kvasir: str) -> dict[str, Job]:
    few = {"data.max_train_samples": 400, "data.max_val_samples": 1000}
    folder = {"data.source": "folder", "data.root": photographs, "data.val_fraction": 0.4}
    masks = {"task": "segmentation", "data.source": "masks", "data.fit": "resize"}
    return {
        "photographs": Job(folder | few, (7, 7), "val_top1"),
        "Fashion-MNIST": Job({"data.source": "fashion_mnist"} | few, (7, 7), "val_top1"),
        "CamVid": Job(masks | {"data.root": camvid, "data.ignore_value": 11}, (6, 8), "val_miou"),
        "Kvasir-SEG": Job(masks | few | {"data.root": kvasir}, (7, 7), "val_miou"),
    }


def settings_of(job: Job, backbone: str) -> Settings:
    weights, patch_size = BACKBONES[backbone]
    model = {"model.weights": weights, "model.img_size": [count * patch_size for count in job.patches]}
    return job.settings | model | {"train.epochs": EPOCHS, "train.eval_every_epochs": EPOCHS, "data.workers": 0}


def completed(settings: Settings) -> Config:
    """Returns all of a new run's settings, with those that its recipe chooses."""
    return prepare(load_config(None, given=settings | {"resume": "never"})).config


def trained_score(settings: Settings, score: str, runs: Path) -> float:
    differences = changed_settings({}, completed(settings))
    key = hashlib.sha256(json.dumps([settings.get("data.root"), differences], sort_keys=True).encode()).hexdigest()[:12]
    kept = runs / f"{key}.json"
    if not kept.exists():
        result = train({}, settings | {"output": runs / key})
        if not result.finished:
            raise SystemExit("Stopped. The same command continues.")
        kept.write_text(json.dumps(result.scores))
    return float(json.loads(kept.read_text())[score])


def logistic_regression(settings: Settings) -> float:
    """Returns the top-1 on frozen features, with whichever penalty suits the validation samples best."""
    config = load_config(None, given=settings | {"resume": "never"})
    splits = open_training_data(config, join_world(config), Classification(), None).splits
    task_model = prepare(config).task_model
    model, _ = load_model(
        settings["model.weights"], img_size=tuple(settings["model.img_size"]), num_classes=0, quiet=True
    )
    features, labels = [], []
    with torch.no_grad():
        for samples in (splits.train, splits.val):
            batches = build_eval_loader(task_model, samples).batches.one_epoch()
            pairs = [(model.eval()(batch.inputs).numpy(), batch.targets["label"].numpy().copy()) for batch in batches]
            features.append(np.concatenate([pair[0] for pair in pairs]))
            labels.append(np.concatenate([pair[1] for pair in pairs]))
    scaler = StandardScaler().fit(features[0])
    of_training, of_validation = map(scaler.transform, features)
    fitted = (LogisticRegression(C=c, max_iter=2000).fit(of_training, labels[0]) for c in np.logspace(-3, 2, 6))
    return 100 * max(float(one.score(of_validation, labels[1])) for one in fitted)


def row(job: Job, backbone: str, runs: Path) -> dict[str, float]:
    settings = settings_of(job, backbone)
    frozen = settings | {"train.freeze_backbone": True}
    scores = {"default": trained_score(settings, job.score, runs)}
    if job.score == "val_top1":
        scores["linear"] = logistic_regression(settings)
    else:  # the decoder is linear
        rates = (completed(frozen).optimizer.lr * factor for factor in (1, 3))
        scores["linear"] = max(trained_score(frozen | {"optimizer.lr": rate}, job.score, runs) for rate in rates)
    chosen = completed(settings).optimizer
    for name, factor in _RATE_FACTORS.items():
        rates_set = {f"optimizer.{key}": float(f"{getattr(chosen, key) * factor:.2g}") for key in ("lr", "head_lr")}
        scores[name] = trained_score(settings | rates_set, job.score, runs)
    scores["LoRA"] = trained_score(settings | {"model.lora": {"rank": 8, "alpha": 16}}, job.score, runs)
    scores["frozen"] = trained_score(frozen, job.score, runs)
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photographs", required=True, help="a folder of classes, such as TrashNet's")
    parser.add_argument("--camvid", required=True, help="SegNet's CamVid, as train/ and val/ with images/ and masks/")
    parser.add_argument("--kvasir", required=True, help="Kvasir-SEG, as train/ and validation/ in the same layout")
    parser.add_argument("--only", default="", help="the rows whose title has this text")
    parser.add_argument("--runs", type=Path, default=Path("runs/recipes"))
    options = parser.parse_args()
    options.runs.mkdir(parents=True, exist_ok=True)
    logging.getLogger("vit2d").addHandler(logging.NullHandler())
    for data, one_job in jobs(options.photographs, options.camvid, options.kvasir).items():
        for name in BACKBONES:
            if options.only in f"{data}, {name}":
                cells = ", ".join(f"{title} {value:.1f}" for title, value in row(one_job, name, options.runs).items())
                print(f"{data}, {name}: {cells}", flush=True)
