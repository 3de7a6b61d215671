"""RandAugment and AutoAugment on the device. timm's policy draws each sample's operations, and torch applies them.

The host sorts a batch's operations by kind, so the number of launches does not grow with the batch.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as vision
from PIL import Image
from timm.data import auto_augment as timm_ops
from torch import Tensor

from ...models.architecture import Architecture
from ...models.parallel import to_device
from ...models.preprocessing import Preprocessing
from ..config import AugmentConfig
from .augment import create_policy, operations_of, warp_interpolation

# These change each level alike wherever it is, so timm's own function shows their table on a ramp.
_BY_TABLE = (timm_ops.invert, timm_ops.solarize, timm_ops.solarize_add, timm_ops.posterize, timm_ops.brightness)
_LEVELS = bytes(range(256))
_BY_STATISTICS = {
    timm_ops.auto_contrast: "auto_contrast",
    timm_ops.equalize: "equalize",
    timm_ops.contrast: "contrast",
    timm_ops.color: "colour",
    timm_ops.sharpness: "sharpness",
}


class Operation(NamedTuple):
    """One drawn change of a sample."""

    kind: str
    values: np.ndarray  # an affine map, a table of 256 levels, a factor, or nothing


class DevicePolicy:
    """Draws for a sample in the loader's worker, and changes a batch of bytes on the device."""

    def __init__(self, policy: Any, model: Architecture, preprocessing: Preprocessing, device: torch.device) -> None:
        self._policy = policy
        height, width = model.image_shape
        self._rows = torch.arange(0.5, height, device=device)[:, None, None]  # the pixels' centres
        self._columns = torch.arange(0.5, width, device=device)[:, None]
        self._interpolation = warp_interpolation(preprocessing)
        self._fill = torch.tensor(preprocessing.mean, device=device).mul(255).round().clamp(0, 255)[:, None, None]

    @classmethod
    def of(
        cls, model: Architecture, preprocessing: Preprocessing, augment: AugmentConfig, device: torch.device
    ) -> "DevicePolicy | None":
        """Returns the config's policy, or None if it has none that the device can run."""
        if not runs_on_device(model, preprocessing, augment):
            return None
        assert augment.auto_augment is not None
        policy = create_policy(augment.auto_augment, model, preprocessing)
        for operation in operations_of(policy):
            operation.aug_fn = partial(_record, operation.aug_fn, model.image_shape)
        return cls(policy, model, preprocessing, device)

    def draw(self) -> list[Operation]:
        """Returns a sample's operations in order, drawn from the global generators."""
        drawn: list[Operation] = self._policy([])
        return drawn

    def apply_(self, images: Tensor, each_drawn: Sequence[Sequence[Operation]]) -> None:
        """Changes bytes [samples, channels, height, width] in place. The host waits for nothing."""
        groups: defaultdict[tuple[int, str], list[tuple[int, np.ndarray]]] = defaultdict(list)
        for row, drawn in enumerate(each_drawn):
            for turn, operation in enumerate(drawn):
                groups[turn, operation.kind].append((row, operation.values))
        if not groups:
            return
        keys = sorted(groups)
        rows = np.array([row for key in keys for row, _ in groups[key]])
        values = [np.stack([one for _, one in groups[key]]) for key in keys]
        all_rows = to_device(torch.from_numpy(rows), images.device)
        all_values = to_device(torch.from_numpy(np.concatenate(values, None, dtype=np.float32)), images.device)
        each_rows = all_rows.split([len(table) for table in values])
        each_values = all_values.split([table.size for table in values])
        for (_, kind), indices, flat, table in zip(keys, each_rows, each_values, values, strict=True):
            changed = self._changed(kind, images.index_select(0, indices), flat.view(table.shape))
            images.index_copy_(0, indices, changed)

    def _changed(self, kind: str, images: Tensor, values: Tensor) -> Tensor:
        if kind == "table":
            return values.byte().gather(1, images.flatten(1).long()).view_as(images)
        if kind in ("warp", "shift"):
            return self._warped(images, values.view(-1, 2, 3), self._interpolation if kind == "warp" else "nearest")
        if kind == "auto_contrast":
            return vision.autocontrast(images)
        if kind == "equalize":
            return vision.equalize(images)
        pixels = images.float()
        weakened = {"contrast": _mean_grey, "colour": _grey, "sharpness": _smoothed}[kind](pixels)
        return torch.lerp(weakened, pixels, values[..., None, None]).clamp_(0, 255).byte()

    def _warped(self, images: Tensor, maps: Tensor, interpolation: str) -> Tensor:
        """Returns the images as sampled at `maps` of each pixel's position, with the mean colour outside them."""
        # affine_grid multiplies matrices, which TF32 would round by a tenth of a pixel.
        maps = maps[:, None, None]
        grid = maps[..., 0] * self._columns + maps[..., 1] * self._rows + (maps[..., 2] - 1)
        sampled = F.grid_sample(images.float(), grid, interpolation, "border", align_corners=False)
        is_inside = grid.abs().amax(-1)[:, None] <= 1
        return torch.where(is_inside, sampled.clamp_(0, 255), self._fill).round_().byte()


def runs_on_device(model: Architecture, preprocessing: Preprocessing, augment: AugmentConfig) -> bool:
    """Returns whether images that travel as bytes can leave their auto-augment policy to the device."""
    name = augment.auto_augment
    if not name or name.startswith("torchvision-") or augment.color_jitter:  # the jitter must follow the policy
        return False
    known = {*_BY_TABLE, *_BY_STATISTICS, *_AFFINE_MAPS}
    return all(operation.aug_fn in known for operation in operations_of(create_policy(name, model, preprocessing)))


def _record(
    function: Callable[..., Image.Image], shape: tuple[int, int], drawn: list[Operation], *levels: float, **_: Any
) -> list[Operation]:
    """Stands in for one of timm's functions. It gets the operations so far in the image's place, and adds its own."""
    if function in _BY_STATISTICS:
        return [*drawn, Operation(_BY_STATISTICS[function], np.array(levels))]
    if function in _BY_TABLE:
        ramp = Image.frombytes("L", (256, 1), _LEVELS)
        return [*drawn, Operation("table", np.frombuffer(function(ramp, *levels).tobytes(), np.uint8))]
    height, width = shape
    across, down = _AFFINE_MAPS[function](levels[0], width, height)
    is_shift = across[1] == down[0] == 0
    # grid_sample takes positions from -1 to 1.
    scaled = [2 * value / width for value in across] + [2 * value / height for value in down]
    return [*drawn, Operation("shift" if is_shift else "warp", np.array(scaled))]


def _rotation(degrees: float, width: int, height: int) -> list[tuple[float, float, float]]:
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    x = width / 2
    y = height / 2
    return [(cos, -sin, x - cos * x + sin * y), (sin, cos, y - sin * x - cos * y)]


# From a level and the image's width and height, the two rows of the map from an output's pixel to the input's.
_AFFINE_MAPS: dict[Callable[..., Any], Callable[[float, int, int], Sequence[tuple[float, float, float]]]] = {
    timm_ops.rotate: _rotation,
    timm_ops.shear_x: lambda factor, width, height: [(1, factor, 0), (0, 1, 0)],
    timm_ops.shear_y: lambda factor, width, height: [(1, 0, 0), (factor, 1, 0)],
    timm_ops.translate_x_abs: lambda pixels, width, height: [(1, 0, round(pixels)), (0, 1, 0)],
    timm_ops.translate_y_abs: lambda pixels, width, height: [(1, 0, 0), (0, 1, round(pixels))],
    timm_ops.translate_x_rel: lambda share, width, height: [(1, 0, round(share * width)), (0, 1, 0)],
    timm_ops.translate_y_rel: lambda share, width, height: [(1, 0, 0), (0, 1, round(share * height))],
}


def _grey(pixels: Tensor) -> Tensor:
    return vision.rgb_to_grayscale(pixels).round()


def _mean_grey(pixels: Tensor) -> Tensor:
    return _grey(pixels).mean((2, 3), keepdim=True).round_()


def _smoothed(pixels: Tensor) -> Tensor:
    """Returns Pillow's SMOOTH filter, which counts the centre five times and leaves the border as it is."""
    smoothed = pixels.clone()
    if min(pixels.shape[2:]) > 2:
        inner = smoothed[..., 1:-1, 1:-1]
        inner.mul_(4).add_(F.avg_pool2d(pixels, 3, 1, divisor_override=1)).div_(13).round_()
    return smoothed
