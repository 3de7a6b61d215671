"""What the device does to a row's samples: normalising, erasing and mixing. The loader draws all that is random."""

import torch
from timm.data import Mixup
from timm.data.random_erasing import RandomErasing
from torch import Tensor

from ...models.parallel import reseed_host
from ...models.preprocessing import Preprocessing
from ..config import AugmentConfig
from .decode.images import Size

Targets = dict[str, Tensor]
_ROWS, _COLUMNS = "erased rows", "erased columns"
# DeiT draws a mix for each GPU's batch. One draw for a large global batch would make its gradient noisier.
_POSITIONS_PER_DRAW = 64


class DeviceTransform:
    """Positions 2k and 2k+1 of the global batch are partners in mixup and CutMix."""

    def __init__(
        self, preprocessing: Preprocessing, shape: Size, device: torch.device, augment: AugmentConfig, seed: int = 0
    ) -> None:
        self._shape, self._augment, self._seed, self._channels = shape, augment, seed, len(preprocessing.mean)
        self._mean_and_std = torch.tensor([preprocessing.mean, preprocessing.std], device=device)[..., None, None]
        self.mixes = bool(augment.mixup or augment.cutmix)

    def draw_for_sample(self) -> Targets:
        """From the global generators. timm erases a blank picture, which shows the rectangle."""
        if not self._augment.random_erasing:
            return {}
        kept = RandomErasing(self._augment.random_erasing, device="cpu")(torch.ones(1, *self._shape, dtype=torch.uint8))
        is_erased = kept[0].numpy() == 0
        return {_ROWS: torch.from_numpy(is_erased.any(1)), _COLUMNS: torch.from_numpy(is_erased.any(0))}

    def draw_for_step(self, step: int, positions: range = range(1)) -> dict[str, Tensor]:
        """Draws what the samples at these positions of the global batch share. It does not depend on the grid."""
        drawn = {}
        if self._augment.random_erasing:
            reseed_host(self._seed, "noise", step)
            drawn["noise"] = torch.randn(self._channels, *self._shape)
        if self.mixes:
            first = positions.start // _POSITIONS_PER_DRAW
            last = max(first, (positions.stop - 1) // _POSITIONS_PER_DRAW)
            shares, weights = zip(*(self._draw_mix(step, group) for group in range(first, last + 1)), strict=True)
            drawn |= {"partners_share": torch.stack(shares), "own_weight": torch.stack(weights).double()}
        return drawn

    def _draw_mix(self, step: int, group: int) -> tuple[Tensor, Tensor]:
        """Returns the partner's share of each pixel, and the weight of a sample's own label.

        timm mixes a blank picture with a full one, which shows both.
        """
        augment = self._augment
        reseed_host(self._seed, "mix", step, group)
        mixup = Mixup(augment.mixup, augment.cutmix, prob=augment.mix_prob, label_smoothing=0, num_classes=2)
        mixed, weights = mixup(torch.arange(2.0).view(2, 1, 1, 1).repeat(1, 1, *self._shape), torch.arange(2))
        return mixed[0, 0], weights[0, 0]

    def finish(
        self, inputs: Tensor, targets: Targets, valid: Tensor, drawn: dict[str, Tensor], first_position: int = 0
    ) -> tuple[Tensor, Targets]:
        """Normalises, erases and mixes samples that start at an even position. The host waits for nothing here."""
        if inputs.dtype == torch.uint8:
            mean, std = self._mean_and_std
            inputs = (inputs / 255).sub_(mean).div_(std)
        if self._augment.random_erasing:
            is_erased = targets.pop(_ROWS)[:, None, :, None] & targets.pop(_COLUMNS)[:, None, None, :]
            torch.where(is_erased, drawn["noise"], inputs, out=inputs)
        if not self.mixes:
            return inputs, targets
        own = torch.arange(len(inputs), device=inputs.device)
        neighbours = (own ^ 1).clamp(max=len(inputs) - 1)
        partners = torch.where(valid & valid[neighbours], neighbours, own)
        of_partners = {f"partner_{name}": target[partners] for name, target in targets.items()}
        offset = first_position % _POSITIONS_PER_DRAW
        own_weight = torch.where(partners == own, 1, drawn["own_weight"][(own + offset) // _POSITIONS_PER_DRAW])
        for group, share in enumerate(drawn["partners_share"]):
            end = (group + 1) * _POSITIONS_PER_DRAW - offset
            rows = slice(max(0, end - _POSITIONS_PER_DRAW), end)
            inputs[rows].lerp_(inputs.index_select(0, partners[rows]), share)
        return inputs, targets | of_partners | {"own_weight": own_weight}
