"""What the tasks with an answer for each pixel share: the decoder, its recipe, and the seam for blending windows."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from torch import Tensor, nn

from ...models import InputError
from ...models.decoders import DPT_LEVELS, PixelBands, Segmenter
from ..config import Config, OneOrMany, PositiveInt
from ..data import Batch
from .classification import CLASSIFICATION_KEYS, WHOLE_IMAGE_KEYS
from .recipe import TaskRecipe
from .task import Example, Setup, Task, require_whole_patches

# The types of the keys that each dense task declares.
Layers = Annotated[list[int], OneOrMany]
DecoderName = Literal["linear", "dpt"]
DptWidth = Annotated[PositiveInt, Field(ge=2)] | None

_DEFAULT_LAYER_COUNT = 4
_WIDEST_DEFAULT_DPT = 256
_LINEAR_RATE_FACTOR = 8


class DenseTask(Task):
    """A decoder on several blocks' outputs. A subclass turns its values into outputs, whose measures must add up.

    Where windows overlap, the engine blends their values, and hands the result to `outputs_of` piece by piece.
    """

    predicts_images = True
    plans_whole_model = True
    unused_keys = CLASSIFICATION_KEYS | WHOLE_IMAGE_KEYS
    recipe_keys = ("decoder",)
    model: Segmenter

    @classmethod
    def default_recipe(cls, config: Config) -> TaskRecipe:
        """Returns a recipe with a small batch and a fast decoder, since each image gives thousands of labels."""
        if config.task.given_keys.get("decoder") == "dpt":
            return TaskRecipe(largest_batch_size=16, uses_drop_path=True)
        values: dict[str, Any] = {}
        is_cheap = config.train.freeze_backbone or config.model.overrides.get("lora")
        if config.model.weights is not None and not is_cheap:
            # The body's gradient grows with the new decoder. Clipping would scale the decoder's down with it, and Adam,
            # which remembers the first steps, would then hardly move the decoder.
            values["train.clip_grad_norm"] = None
        return TaskRecipe(
            values,
            head_lr_factor=_LINEAR_RATE_FACTOR,
            largest_batch_size=16,
            uses_drop_path=True,
            shrinks_new_head=True,
        )

    def build_decoder(self, setup: Setup, keys: Any) -> Segmenter:
        """Returns the model that the task's `Keys` describe, with an output for each of the data's names."""
        backbone = setup.backbone(num_classes=0)
        architecture = backbone.architecture
        require_whole_patches(architecture, setup.config.task.name, allows_frames=True)
        layers = _block_indices(keys.layers, architecture.depth)
        dpt_width = None
        if keys.decoder == "dpt":
            if len(layers) != DPT_LEVELS:
                raise InputError(f"task.decoder dpt reads {DPT_LEVELS} different blocks, and task.layers is {layers}")
            dpt_width = keys.dpt_width or min(_WIDEST_DEFAULT_DPT, 16 * math.ceil(architecture.embed_dim / 96))
        unread = "detail" if keys.decoder == "dpt" else "dpt_width"
        if unread in setup.config.task.given_keys:
            raise InputError(f"task.{unread} would have no effect with task.decoder {keys.decoder}. Leave it out.")
        self.names = setup.names
        self.takes_volumes = bool(architecture.num_frames)
        self.model = Segmenter(backbone, len(setup.names), layers, min(keys.detail, architecture.patch_size), dpt_width)
        return self.model

    def state(self) -> dict[str, Any]:
        model = self.model
        state: dict[str, Any] = {"layers": model.layers, "detail": model.detail}
        return state if model.dpt_width is None else state | {"decoder": "dpt", "dpt_width": model.dpt_width}

    def rate_factors(self, step: int) -> Mapping[str, float]:
        """Gives DPT's first and last layers the linear head's rate, at which its convolutions would learn nothing."""
        if self.model.dpt_width is None:
            return {}
        return dict.fromkeys(("decoder.projections", "decoder.pred"), _LINEAR_RATE_FACTOR)

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        return self.outputs_of(model(batch.inputs), batch, self.model.bands)

    def outputs_of(self, values: Tensor, batch: Batch, bands: PixelBands) -> Any:
        """Returns what `loss`, `measure` and `predict` get, from this rank's band of [samples, outputs, *sides]."""
        raise NotImplementedError

    def example(self, images: list[np.ndarray], targets: dict[str, np.ndarray], prediction: dict[str, Any]) -> Example:
        """Returns the example of a volume's most varied frame. `images` has each frame."""
        first = next(iter(targets.values()))
        frame = int(np.moveaxis(first, -3, 0).reshape(len(images), -1).std(1).argmax())
        return Example(
            images[frame],
            {name: values[..., frame, :, :] for name, values in targets.items()},
            {name: values[..., frame, :, :] for name, values in prediction.items()},
        )


def _block_indices(layers: list[int], depth: int) -> list[int]:
    """Returns `task.layers` in order and counted from 0, or else evenly spaced blocks up to the last."""
    if not layers:
        parts = range(1, _DEFAULT_LAYER_COUNT + 1)
        layers = [math.ceil(depth * part / _DEFAULT_LAYER_COUNT) - 1 for part in parts]
    if not all(-depth <= layer < depth for layer in layers):
        raise InputError(f"task.layers is {layers}, and the model's blocks are 0 to {depth - 1}")
    return sorted({layer % depth for layer in layers})
