"""Learning without labels from two views of each image and a moving-average teacher, after MoCo v3 (Chen et al., 2021).

The student's embedding of one view must find the teacher's embedding of the other view among the whole batch.
Score the features afterwards with `vit2d eval RUN --knn 20`. docs/extending.md explains each method.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vit2d.engine import Batch, Setup, Task

EMBEDDING_WIDTH = 64
TEMPERATURE = 0.2
FIRST_MOMENTUM = 0.99


class TwoViews(Task):
    labels = "none"

    def build(self, setup: Setup) -> nn.Module:
        self.grid = setup.grid
        self.steps = setup.steps
        # Both start with the same weights. The first is the one that `embed` and `export` take.
        student = setup.backbone(num_classes=EMBEDDING_WIDTH)
        teacher = setup.backbone(num_classes=EMBEDDING_WIDTH, drop_path_rate=0.0)
        return nn.ModuleDict({"student": student, "teacher": teacher.requires_grad_(False)})

    def transform(self, setup: Setup, training: bool) -> Callable[[dict], dict]:
        # Validation needs views that differ, too.
        augmented = super().transform(setup, training=not setup.predicting)
        return lambda sample: augmented(sample) | {"other_view": augmented(sample)["image"]}

    def forward(self, model: Any, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        views = [batch.inputs, batch.targets["other_view"]]
        queries = [model["student"](view) for view in views]
        with torch.no_grad():
            keys = [model["teacher"](view) for view in views]
        return queries, keys

    def loss(self, outputs: tuple[list[Tensor], list[Tensor]], batch: Batch) -> dict[str, Tensor]:
        queries, keys = outputs
        return {
            "first_view": self.contrastive_loss(queries[0], keys[1], batch),
            "second_view": self.contrastive_loss(queries[1], keys[0], batch),
        }

    def contrastive_loss(self, queries: Tensor, keys: Tensor, batch: Batch) -> Tensor:
        all_keys = self.grid.gather(F.normalize(keys.float(), dim=1))
        logits = F.normalize(queries.float(), dim=1) @ all_keys.T / TEMPERATURE
        own_keys = batch.first_sample + torch.arange(len(queries), device=queries.device)
        return F.cross_entropy(logits, own_keys, reduction="none")

    def predict(self, outputs: tuple[list[Tensor], list[Tensor]], batch: Batch) -> list[dict[str, Any]]:
        queries, _ = outputs
        return [{"embedding": embedding} for embedding in queries[0].tolist()]

    def after_step(self, model: Any, step: int) -> None:
        momentum = 1 - (1 - FIRST_MOMENTUM) * (1 + math.cos(math.pi * step / self.steps)) / 2
        # Both models are sharded alike, so each rank updates its own shards.
        for teacher, student in zip(model["teacher"].parameters(), model["student"].parameters(), strict=True):
            teacher.lerp_(student, 1 - momentum)


base = "quickstart.yaml"
task = TwoViews()
augment = {"crop": "resized", "scale": [0.5, 1.0]}
