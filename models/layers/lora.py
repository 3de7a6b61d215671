"""LoRA (Hu et al., 2021): a trained product of two thin matrices, added to a frozen linear layer."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError, did_you_mean
from ..parallel import Declaration, Init, Layout, PartitionedLayer, Use
from .linear import InputSplitLinear, OutputSplitLinear, SplitLinear

Target = Literal["qkv", "proj", "fc1", "fc2"]
TARGETS = get_args(Target)
_HIGHEST_RANK = 4096


@dataclass(frozen=True)
class Lora:
    """Each block's `targets` get weight + alpha / rank x B @ A."""

    rank: int = 8
    alpha: float | None = None  # the rank, unless it is given
    targets: tuple[str, ...] = TARGETS

    @classmethod
    def of(cls, settings: object) -> "Lora":
        if isinstance(settings, cls):
            return settings
        if not isinstance(settings, dict):
            raise InputError(f"lora should be a dict such as {{'rank': 8}}, not {settings!r}")
        if unknown := settings.keys() - {"rank", "alpha", "targets"}:
            raise InputError(f"lora has no key '{unknown.pop()}'. Its keys are rank, alpha and targets.")
        return cls(**settings)

    def __post_init__(self) -> None:
        if type(self.rank) is not int or not 1 <= self.rank <= _HIGHEST_RANK:
            raise InputError(f"lora's rank must be a whole number from 1 to {_HIGHEST_RANK}, not {self.rank!r}")
        alpha = self.rank if self.alpha is None else self.alpha
        if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
            raise InputError(f"lora's alpha must be above 0, not {alpha!r}")
        targets = [self.targets] if isinstance(self.targets, str) else self.targets
        for target in targets or [""]:
            if target not in TARGETS:
                raise InputError(f"lora has no target '{target}'. {did_you_mean(target, TARGETS)}")
        object.__setattr__(self, "alpha", alpha)
        object.__setattr__(self, "targets", tuple(target for target in TARGETS if target in targets))

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank

    def __str__(self) -> str:
        return f"rank {self.rank} and alpha {self.alpha:g} on {', '.join(self.targets)}"


def add_adapters(block: nn.Module, lora: Lora) -> None:
    """The block must not be sharded yet."""
    for path, layer in list(block.named_modules()):
        if path.rpartition(".")[2] not in lora.targets:
            continue
        if isinstance(layer, OutputSplitLinear):
            layer.lora = _WideningAdapter(layer, lora)
        elif isinstance(layer, InputSplitLinear):
            layer.lora = _NarrowingAdapter(layer, lora)


class Adapter(PartitionedLayer):
    """`A` is [rank, inputs] and `B` is [outputs, rank], started as PEFT starts them.

    The factor on the layer's split side is split like its weight. The other one is gathered with the unit's norms, so
    that an adapter adds no collective on activations.
    """

    def __init__(self, layer: SplitLinear, lora: Lora, a: Layout, b: Layout, whole: str) -> None:
        super().__init__(layer.grid)
        self.scale = lora.scale
        for name, layout, init in (("A", a, Init("uniform", a.shape[1] ** -0.5)), ("B", b, Init())):
            self.declare(name, Declaration(layout, init, Use.WHOLE if name == whole else Use.STORED, decays=True))


class _WideningAdapter(Adapter):
    """Where timm has a matrix for each of q, k and v or for gate and value, each has an `A`, one above the other."""

    def __init__(self, layer: OutputSplitLinear, lora: Lora) -> None:
        weight, self.rank, self.matrices = layer.declarations["weight"].layout, lora.rank, layer.matrices
        outputs, inputs = weight.shape
        b = Layout((outputs, lora.rank), (*weight.view[:-1], lora.rank), weight.order)
        super().__init__(layer, lora, Layout.along_width(self.matrices * lora.rank, inputs), b, whole="A")

    def forward(self, x: Tensor, product: Tensor) -> Tensor:
        thin = F.linear(x, self.local("A").view(self.matrices * self.rank, -1))
        b = self.local("B")
        if self.matrices > 1:  # [rank, heads, matrices, head width], spread out so that each matrix meets its own A
            b = (torch.eye(self.matrices, dtype=b.dtype, device=b.device)[:, None, None, :, None] * b).flatten(0, 1)
        return _plus_product(product, thin, b.flatten(1), self.scale)


class _NarrowingAdapter(Adapter):
    def __init__(self, layer: InputSplitLinear, lora: Lora) -> None:
        weight, self.rank = layer.declarations["weight"].layout, lora.rank
        outputs, inputs = weight.shape
        a = Layout((lora.rank, inputs), (lora.rank, *weight.view[1:]), weight.order)
        super().__init__(layer, lora, a, Layout((outputs, lora.rank), (outputs, lora.rank), (1, 0)), whole="B")

    def forward(self, x: Tensor, product: Tensor) -> Tensor:
        thin = F.linear(x, self.local("A").flatten(1))
        return _plus_product(product, thin, self.local("B").view(self.rank, -1), self.scale)


def _plus_product(product: Tensor, thin: Tensor, b: Tensor, scale: float) -> Tensor:
    """In one kernel, since the sum is as large as the layer's output."""
    return torch.addmm(product.flatten(0, -2), thin.flatten(0, -2), b, alpha=scale).view(product.shape)
