"""Progressive resizing: `train.image_sizes` gives each equal part of the run its own image size."""

from dataclasses import replace

import torch.nn.functional as F

from ...models import InputError
from ..build import TaskModel
from ..data import Batch
from ..tasks import has_own_transform


class ImageSizes:
    """Shrinks training batches on the device. The loader and validation keep the model's own size."""

    def __init__(self, task_model: TaskModel, steps: int) -> None:
        self._steps = steps
        self._shapes = [_shape_for(task_model, height) for height in task_model.config.train.image_sizes]
        if not self._shapes:
            return
        if task_model.backbone is None or has_own_transform(task_model.task) or task_model.fields.main.is_dense:
            raise InputError(
                "train.image_sizes resizes only the input of one ViT. It is not for a Task without `setup.backbone`, "
                "with masks, or with a `transform` of its own."
            )
        task_model.backbone.takes_other_sizes = True

    def resized(self, batch: Batch) -> Batch:
        """Returns the batch at its step's size."""
        if not self._shapes:
            return batch
        shape = self._shapes[(batch.step - 1) * len(self._shapes) // self._steps]
        if shape == batch.inputs.shape[-2:]:
            return batch
        planes = batch.inputs.flatten(1, -3)  # a clip's frames count as channels
        planes = F.interpolate(planes, shape, mode="bilinear", antialias=True)
        return replace(batch, inputs=planes.view(*batch.inputs.shape[:-2], *shape))


def _shape_for(task_model: TaskModel, height: int) -> tuple[int, int]:
    """Returns the height, and the width in whole patches that is nearest to the model's proportions."""
    full_height, full_width = task_model.architecture.image_shape
    patch = task_model.architecture.patch_size
    if height == full_height:
        return full_height, full_width
    if height > full_height or height % patch:
        raise InputError(
            f"train.image_sizes should be multiples of the patch size, {patch}, up to the model's height, "
            f"{full_height}, and {height} is not"
        )
    return height, patch * max(1, round(full_width * height / full_height / patch))
