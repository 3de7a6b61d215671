"""What tasks that give a value for each pixel need of a model."""

from ...models import InputError, VisionTransformer2D
from ...models.architecture import Architecture


def whole_patches(backbone: VisionTransformer2D, task: str) -> Architecture:
    spec = backbone.architecture
    if spec.num_frames:
        raise InputError(f"{task} works on images, and model.num_frames makes this a video model")
    if any(side % spec.patch_size for side in spec.image_shape):
        raise InputError(
            f"{task} needs whole patches, and model.img_size {spec.img_size} is no multiple of {spec.patch_size}"
        )
    return spec
