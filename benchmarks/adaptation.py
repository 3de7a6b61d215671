"""What dino.yaml gains in kNN: python -m benchmarks.adaptation FOLDER, where FOLDER has a subfolder for each class.

The peer is lightly's pieces around timm, with the same views and steps. Its whole body trains from the first step, with
running centring, at the rate of DINOv2's long recipe. No contender trains on the labels.
"""

import argparse
import copy
import math
import statistics
import tempfile
import time
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import VisionTransformer
from torch import Tensor

from tests.support.dino import LightlyDino, LightlyLoss
from vit2d.engine import train
from vit2d.engine.config import load_config
from vit2d.engine.loaders import EvalLoader
from vit2d.engine.pretrained import load_pretrained
from vit2d.engine.tasks.neighbours import NeighbourBank
from vit2d.engine.training.setup import prepare
from vit2d.models import full_state_dict

from .report import markdown

_SCORING = {"task.knn_samples": 2000, "data.max_val_samples": 1000, "data.val_fraction": 0.3}
_VALIDATE_EVERY = 50


def _settings(root: str, seed: int, output: str) -> dict[str, Any]:
    return _SCORING | {"data.root": root, "seed": seed, "output": output, "train.eval_every_steps": _VALIDATE_EVERY}


def ours(root: str, seed: int, output: str) -> list[float]:
    """Returns the kNN of each validation, from step 0."""
    records: list[dict[str, Any]] = []
    train("dino.yaml", overrides=_settings(root, seed, output), on_log=records.append)
    return [record["val_knn"] for record in records if "val_knn" in record]


def lightlys(root: str, seed: int, output: str) -> list[float]:
    experiment = prepare(
        load_config("dino.yaml", [f"{key}={value}" for key, value in _settings(root, seed, output).items()])
    )
    task_model = experiment.task_model
    load_pretrained(task_model)
    assert task_model.backbone is not None
    state = full_state_dict(task_model.backbone, mask_token=True)
    keys = task_model.task.state()
    torch.manual_seed(seed)
    vit = VisionTransformer(**task_model.architecture.timm_arguments() | {"dynamic_img_size": True})
    student = LightlyDino(vit, keys["head_dim"], keys["bottleneck_dim"], keys["prototypes"])
    student.backbone.mask_token.data.copy_(state.pop("mask_token"))
    vit.load_state_dict(state)
    teacher = LightlyDino(copy.deepcopy(vit), keys["head_dim"], keys["bottleneck_dim"], keys["prototypes"])
    teacher.load_state_dict(student.state_dict())
    criterion = LightlyLoss(keys["prototypes"])
    steps = experiment.cadence.last_step
    rate = 2e-4 * math.sqrt(task_model.config.train.batch_size / 1024)
    optimizer = torch.optim.AdamW(student.parameters(), rate, weight_decay=0.04, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.1, cycle_momentum=False)

    @torch.no_grad()
    def knn(loader: EvalLoader) -> float:
        def features(images: Tensor) -> Tensor:
            return F.normalize(teacher.backbone.encode(images)[:, 0])

        assert loader.references is not None
        bank = NeighbourBank(task_model.grid, len(task_model.names), 20)
        for batch in loader.references.batches.one_epoch():
            bank.add(features(batch.inputs), batch)
        batches = loader.batches.one_epoch()
        hits = [bank.votes(features(batch.inputs)).argmax(1) == batch.targets["label"] for batch in batches]
        return 100 * torch.cat(hits).double().mean().item()

    scores = [knn(experiment.validation)]
    for batch in experiment.batches.between(1, steps):
        terms, _ = criterion(
            student, teacher, batch.inputs, batch.targets["local_crops"], batch.targets["masked"], 0.04
        )
        torch.stack(list(terms.values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 3.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        for average, weight in zip(teacher.parameters(), student.parameters(), strict=True):
            average.data.lerp_(weight.data, 1 - task_model.task.teacher_momentum(batch.step))
        if batch.step % _VALIDATE_EVERY == 0:
            scores.append(knn(experiment.validation))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=1)
    options = parser.parse_args()
    rows = [["Contender", "Seed", "kNN at step 0", "Best", "Last", "Minutes"]]
    for name, contender, seeds in (("vit2d", ours, options.seeds), ("lightly", lightlys, options.peer_seeds)):
        gains = []
        for seed in range(seeds):
            start = time.perf_counter()
            with tempfile.TemporaryDirectory() as output:
                scores = contender(options.folder, seed, output)
            figures = (scores[0], max(scores), scores[-1], (time.perf_counter() - start) / 60)
            rows.append([name, str(seed), *(f"{figure:.1f}" for figure in figures)])
            gains.append(scores[-1] - scores[0])
        if gains:
            print(f"{name} gains {statistics.fmean(gains):.1f} points at the last step.", flush=True)
    print(markdown(rows))


if __name__ == "__main__":
    main()
