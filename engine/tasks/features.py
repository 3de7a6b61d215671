"""A ViT's features, without a head. Nothing is trained."""

from typing import Any

from torch import Tensor, nn

from ..data import Batch
from .protocol import Setup, Task, precise


class Features(Task):
    """What the head would read, or with `patches` each patch's token after the last norm."""

    labels = "none"

    def __init__(self, patches: bool = False) -> None:
        self._patches = patches

    def build(self, setup: Setup) -> nn.Module:
        self._backbone = setup.backbone(num_classes=0)
        return self._backbone

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        if not self._patches:
            return model(batch.inputs)
        return self._backbone.architecture.tokens.patches_of(self._backbone.forward_features(batch.inputs))

    def predict(self, outputs: Tensor, batch: Batch) -> list[dict[str, Any]]:
        return [{"features": features} for features in precise(outputs).cpu().numpy()]
