"""What the device does to a row's samples: normalising, erasing and mixing. The loader draws all that is random."""

import torch
from timm.data import Mixup
from timm.data.random_erasing import RandomErasing
from torch import Tensor

from ...models.parallel import reseed_host
from ...models.preprocessing import Preprocessing
from ..config import AugmentConfig
from .images import Size

Targets = dict[str, Tensor]
_ROWS, _COLUMNS = "erased rows", "erased columns"


class Finishing:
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

    def draw_for_step(self, step: int) -> dict[str, Tensor]:
        """The same on every rank. timm mixes a blank picture with a full one, which shows each pixel's share."""
        augment, drawn = self._augment, {}
        if augment.random_erasing:
            reseed_host(self._seed, "noise", step)
            drawn["noise"] = torch.randn(self._channels, *self._shape)
        if self.mixes:
            reseed_host(self._seed, "mix", step)
            mixup = Mixup(augment.mixup, augment.cutmix, prob=augment.mix_prob, label_smoothing=0, num_classes=2)
            mixed, weights = mixup(torch.arange(2.0).view(2, 1, 1, 1).repeat(1, 1, *self._shape), torch.arange(2))
            drawn |= {"partners_share": mixed[0, 0].clone(), "own_weight": weights[0, 0].double()}
        return drawn

    def finish(
        self, inputs: Tensor, targets: Targets, valid: Tensor, drawn: dict[str, Tensor]
    ) -> tuple[Tensor, Targets]:
        """For samples that start at an even position, if they are mixed. The host waits for nothing here."""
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
        own_weight = torch.where(partners == own, 1, drawn["own_weight"])
        inputs.lerp_(inputs.index_select(0, partners), drawn["partners_share"])
        return inputs, targets | of_partners | {"own_weight": own_weight}
