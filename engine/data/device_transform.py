"""What the device does to a batch: normalising, random erasing, mixup and CutMix. The loader draws what is random."""

import random

import torch
from timm.data import Mixup
from timm.data.random_erasing import RandomErasing
from torch import Tensor

from ...models.parallel import reseed_host
from ...models.preprocessing import Preprocessing
from ..config import AugmentConfig
from .decode.images import Size
from .device_policy import DevicePolicy

Targets = dict[str, Tensor]
_ERASED_ROWS = "erased rows"
_ERASED_COLUMNS = "erased columns"
# DeiT draws a mix for each GPU's batch. One draw for a large global batch would make its gradient noisier.
_SAMPLES_PER_MIX = 64


class DeviceTransform:
    """Finishes a batch's images on the device. Samples 2k and 2k+1 of the global batch are partners in a mix."""

    def __init__(
        self,
        preprocessing: Preprocessing,
        shape: Size,
        device: torch.device,
        augment: AugmentConfig,
        seed: int = 0,
        policy: DevicePolicy | None = None,
    ) -> None:
        self.policy = policy  # each column applies it to its own samples, before they are all-gathered
        self.mixes = bool(augment.mixup or augment.cutmix)
        self._shape = shape
        self._augment = augment
        self._seed = seed
        self._channels = len(preprocessing.mean)
        self._nothing_erased = {
            _ERASED_ROWS: torch.zeros(shape[0], dtype=torch.bool),
            _ERASED_COLUMNS: torch.zeros(shape[1], dtype=torch.bool),
        }
        self._mean_and_std = torch.tensor([preprocessing.mean, preprocessing.std], device=device)[..., None, None]

    def draw_for_sample(self) -> Targets:
        """Draws a sample's erased rectangle from the global generators. timm erases a blank image, which shows it."""
        if not self._augment.random_erasing:
            return {}
        if random.random() >= self._augment.random_erasing:
            return self._nothing_erased
        kept = RandomErasing(1.0, device="cpu")(torch.ones(1, *self._shape, dtype=torch.uint8))
        is_erased = kept[0].numpy() == 0
        return {_ERASED_ROWS: torch.from_numpy(is_erased.any(1)), _ERASED_COLUMNS: torch.from_numpy(is_erased.any(0))}

    def draw_for_step(self, step: int, positions: range = range(1)) -> dict[str, Tensor]:
        """Draws what the samples at these positions of the global batch share. It does not depend on the grid."""
        drawn = {}
        if self._augment.random_erasing:
            reseed_host(self._seed, "noise", step)
            drawn["noise"] = torch.randn(self._channels, *self._shape)
        if self.mixes:
            first = positions.start // _SAMPLES_PER_MIX
            last = max(first, (positions.stop - 1) // _SAMPLES_PER_MIX)
            mixes = [self._draw_mix(step, group) for group in range(first, last + 1)]
            drawn["partners_share"] = torch.stack([share for share, _ in mixes])
            drawn["own_weight"] = torch.stack([weight for _, weight in mixes]).double()
        return drawn

    def _draw_mix(self, step: int, group: int) -> tuple[Tensor, Tensor]:
        """Returns the partner's share of each pixel, and the weight of a sample's own label.

        timm mixes an image of zeros with one of ones, which shows both.
        """
        augment = self._augment
        reseed_host(self._seed, "mix", step, group)
        mixup = Mixup(augment.mixup, augment.cutmix, prob=augment.mix_prob, label_smoothing=0, num_classes=2)
        mixed, weights = mixup(torch.arange(2.0).view(2, 1, 1, 1).repeat(1, 1, *self._shape), torch.arange(2))
        return mixed[0, 0], weights[0, 0]

    def __call__(
        self, inputs: Tensor, targets: Targets, valid: Tensor, drawn: dict[str, Tensor], first_position: int = 0
    ) -> tuple[Tensor, Targets]:
        """Normalises, erases and mixes samples that start at an even position. The host waits for nothing here."""
        if inputs.dtype == torch.uint8:
            mean, std = self._mean_and_std
            inputs = (inputs / 255).sub_(mean).div_(std)
        if self._augment.random_erasing:
            is_erased = targets.pop(_ERASED_ROWS)[:, None, :, None] & targets.pop(_ERASED_COLUMNS)[:, None, None, :]
            torch.where(is_erased, drawn["noise"], inputs, out=inputs)
        if self.mixes:
            targets = self._mix(inputs, targets, valid, drawn, first_position % _SAMPLES_PER_MIX)
        return inputs, targets

    @staticmethod
    def _mix(inputs: Tensor, targets: Targets, valid: Tensor, drawn: dict[str, Tensor], offset: int) -> Targets:
        """Mixes the inputs in place, and returns the targets with the partners'. `offset` is within the first group."""
        own = torch.arange(len(inputs), device=inputs.device)
        neighbours = (own ^ 1).clamp(max=len(inputs) - 1)
        partners = torch.where(valid & valid[neighbours], neighbours, own)
        partner_targets = {f"partner_{name}": target[partners] for name, target in targets.items()}
        own_weight = torch.where(partners == own, 1, drawn["own_weight"][(own + offset) // _SAMPLES_PER_MIX])
        for group, share in enumerate(drawn["partners_share"]):
            end = (group + 1) * _SAMPLES_PER_MIX - offset
            rows = slice(max(0, end - _SAMPLES_PER_MIX), end)
            inputs[rows].lerp_(inputs.index_select(0, partners[rows]), share)
        return targets | partner_targets | {"own_weight": own_weight}
