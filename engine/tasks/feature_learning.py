"""What the tasks share whose result is a backbone: they are scored by their features, since a loss tells little."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models import VisionTransformer2D
from ...models.decoders import ViTFeatures
from ..data import Batch
from . import figures
from .neighbours import NeighbourBank
from .task import Example, Rows, Setup, Task

_NEIGHBOURS = 20
_MOST_FOR_THE_RANK = 8192  # validation samples that enter the singular value decomposition


class FeatureLearning(Task):
    """Trains on images alone. If the data has classes, validation scores them by the nearest training samples."""

    labels = "none"
    learns_features = True
    plans_whole_model = True
    is_capturable = False

    def set_up_scores(self, setup: Setup, backbone: VisionTransformer2D) -> None:
        """Names the ViT whose features are scored. Call it in `build`."""
        self._backbone = backbone
        self._bank = NeighbourBank(setup.grid, len(setup.names), _NEIGHBOURS) if self.labels == "class" else None

    def remember(self, model: nn.Module, batch: Batch) -> None:
        assert self._bank is not None
        self._bank.add(self._backbone.summary(batch.inputs), batch)

    def measure_features(self, features: ViTFeatures, batch: Batch) -> dict[str, Tensor]:
        rows = {"features": F.normalize(features.summaries, dim=1).half()}
        if self._bank is not None:
            rows["knn"] = self._bank.votes(features.summaries).argmax(1) == batch.targets["label"]
        return rows

    def scores(self, rows: Rows) -> dict[str, float]:
        scores = {"knn": 100 * float(rows["knn"].mean())} if "knn" in rows else {}
        return scores | {"effective_rank": effective_rank(rows["features"])}

    def predict_patches(self, features: ViTFeatures) -> list[dict[str, Any]]:
        """Returns each sample's patch features as a `picture`, with its three principal components as colours."""
        architecture = self._backbone.architecture
        _, rows, columns = architecture.tokens.patch_grid
        size = architecture.patch_size
        pictures = [_as_colours(patches).reshape(rows, columns, 3) for patches in features.patches.float().cpu()]
        return [{"picture": picture.repeat(size, 0).repeat(size, 1)} for picture in pictures]

    def pictures(self, examples: list[Example], rows: Rows) -> dict[str, np.ndarray]:
        shown = {
            "image": [example.image for example in examples],
            "patches": [example.prediction["picture"] for example in examples],
        }
        return {"patch_features": figures.compared(shown)}


def effective_rank(features: np.ndarray) -> float:
    """Returns the exponential of the entropy of the singular values, which is 1 if all samples are alike."""
    some = torch.from_numpy(features[:: math.ceil(len(features) / _MOST_FOR_THE_RANK)]).float()
    if not some.isfinite().all():
        return 1.0
    values = torch.linalg.svdvals(some)
    return float(torch.special.entr(values / values.sum()).sum().exp())


def _as_colours(patches: Tensor) -> np.ndarray:
    """Returns bytes [patches, 3]."""
    centred = (patches - patches.mean(0)).nan_to_num()
    components = torch.linalg.svd(centred, full_matrices=False).U[:, :3]
    components = components * components.pow(3).sum(0).sign()  # a sign that is alike from one validation to the next
    components = F.pad(components, (0, 3 - components.shape[1]))
    lowest, highest = components.aminmax(dim=0)
    return (255 * (components - lowest) / (highest - lowest).clamp(min=1e-9)).byte().numpy()
