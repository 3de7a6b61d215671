"""A student ViT with linear maps to the width of a frozen teacher."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..layers import ColumnParallelLinear, at_least_fp32
from ..parallel import PartitionedLayer, compute_dtype
from ..vit import VisionTransformer2D


class ViTFeatures(NamedTuple):
    """What a ViT makes of a batch, at the whole width."""

    summaries: Tensor  # [samples, width]
    patches: Tensor  # [samples, patches, width]
    logits: Tensor | None


class Distiller(PartitionedLayer):
    """Predicts the teacher's features from the student's. The teacher is no submodule, and so is not saved.

    `centre` is the mean of the teacher's features so far: of its summaries, and of its patches.
    """

    gathered_as_one = False
    centre: Tensor
    teacher: VisionTransformer2D | None

    def __init__(
        self, backbone: VisionTransformer2D, teacher_width: int, teacher: VisionTransformer2D | None = None
    ) -> None:
        super().__init__(backbone.grid)
        self.backbone = backbone
        self.teacher_width = teacher_width
        self.to_summary = ColumnParallelLinear((backbone.embed_dim,), teacher_width, grid=backbone.grid)
        self.to_patches = ColumnParallelLinear((backbone.embed_dim,), teacher_width, grid=backbone.grid)
        self.register_buffer("centre", torch.zeros(2, teacher_width, dtype=torch.float64))
        vars(self)["teacher"] = teacher
        if not backbone.num_classes:
            backbone.freeze_pooling()

    def forward(self, images: Tensor) -> tuple[ViTFeatures, ViTFeatures]:
        """Returns the student's own features, and those that it predicts for the teacher."""
        own = features_of(self.backbone, images)
        summaries = self._mapped(self.to_summary, own.summaries)
        return own, ViTFeatures(summaries, self._mapped(self.to_patches, own.patches), own.logits)

    def _mapped(self, linear: ColumnParallelLinear, x: Tensor) -> Tensor:
        x = self.columns.all_reduce_gradient(x.to(compute_dtype(x)))
        return at_least_fp32(self.columns.all_gather_output(linear(x), self.teacher_width))


def features_of(vit: VisionTransformer2D, images: Tensor) -> ViTFeatures:
    """Returns a ViT's features, and its logits if it has a head, from one pass."""
    tokens, logits = vit.features_and_logits(images)
    tokens = at_least_fp32(tokens)
    patches = vit.architecture.tokens.patches_of(tokens)
    return ViTFeatures(vit.summary_of(tokens), patches, None if logits is None else at_least_fp32(logits))
