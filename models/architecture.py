"""The numbers that define a Vision Transformer."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any, Literal

from .errors import InputError
from .tokens import TokenLayout


class Role(Enum):
    SIZE = auto()  # a model's name fixes it
    VARIANT = auto()  # it follows the weights, unless the user sets it
    INPUT = auto()  # weights can be adapted to another value
    TRAINING = auto()  # it does not change what the weights compute in evaluation
    STORAGE = auto()


class Clash(Enum):
    """What happens when weights were made for another value."""

    NONE = auto()  # they are adapted, the model adopts their value, or it does not matter
    TENSORS = auto()  # tensors are missing or left over, which `strict=False` allows
    REFUSED = auto()


@dataclass(frozen=True)
class Option:
    """What the code needs to know of a field of `Architecture`. Every list of options derives from these."""

    role: Role
    timm: str | None = None  # the argument of timm's VisionTransformer that gives the same function
    clash: Clash = Clash.NONE
    check: Callable[[str, Any], None] | None = None
    feature: str | None = None  # how a message names what a value other than the default adds


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)


def _positive(name: str, value: float) -> None:
    _require(0 < value < math.inf, f"{name} must be above 0, not {value}")


def _rate(name: str, value: float) -> None:
    _require(0 <= value < 1, f"{name} must be from 0 to below 1, not {value}")


def _flag(name: str, value: object) -> None:
    _require(value in (True, False), f"{name} must be True or False, not {value!r}")


def _option(default: Any, *args: Any, **kwargs: Any) -> Any:
    return field(default=default, metadata={"option": Option(*args, **kwargs)})


@dataclass(frozen=True)
class Architecture:
    """docs/config.md explains each field. Files leave out defaults, so a default can never change."""

    img_size: int | tuple[int, int] = _option(224, Role.INPUT, "img_size")
    patch_size: int = _option(16, Role.INPUT, "patch_size", check=_positive)
    in_chans: int = _option(3, Role.INPUT, "in_chans", check=_positive)
    num_classes: int = _option(1000, Role.INPUT, "num_classes")
    embed_dim: int = _option(768, Role.SIZE, "embed_dim", Clash.REFUSED, _positive)
    depth: int = _option(12, Role.SIZE, "depth", Clash.TENSORS, _positive)
    num_heads: int = _option(12, Role.SIZE, "num_heads", Clash.REFUSED, _positive)
    mlp_ratio: float = _option(4.0, Role.SIZE, "mlp_ratio", Clash.REFUSED, _positive)
    drop_rate: float = _option(0.0, Role.TRAINING, check=_rate)
    attn_drop_rate: float = _option(0.0, Role.TRAINING, check=_rate)
    drop_path_rate: float = _option(0.0, Role.TRAINING, check=_rate)
    act_layer: str = _option("gelu", Role.VARIANT, "act_layer", Clash.REFUSED)
    global_pool: Literal["token", "avg"] = _option(
        "token", Role.VARIANT, "global_pool", Clash.TENSORS, feature="average pooling"
    )
    init_values: float | None = _option(None, Role.VARIANT, "init_values", Clash.TENSORS, feature="LayerScale")
    pre_norm: bool = _option(False, Role.VARIANT, "pre_norm", Clash.TENSORS, feature="norm before the blocks")
    qkv_bias: bool = _option(True, Role.VARIANT, "qkv_bias", Clash.TENSORS)
    norm_eps: float = _option(1e-6, Role.VARIANT, check=_positive)
    num_frames: int | None = _option(None, Role.INPUT, check=_positive, feature="tubelet embedding")
    tubelet_size: int = _option(1, Role.INPUT, check=_positive)
    projection_dim: int | None = _option(None, Role.VARIANT, None, Clash.TENSORS, _positive, feature="cosine head")
    quantization: str | None = _option(None, Role.STORAGE)
    pos_drop_rate: float | None = _option(None, Role.TRAINING, check=_rate)
    mlp_drop_rate: float | None = _option(None, Role.TRAINING, check=_rate)
    drop_path_uniform: bool = _option(False, Role.TRAINING, check=_flag)

    def __post_init__(self) -> None:
        if isinstance(self.img_size, list):
            object.__setattr__(self, "img_size", tuple(self.img_size))
        for name, option in options().items():
            if option.check is not None and getattr(self, name) is not None:
                option.check(name, getattr(self, name))
        _require(self.num_classes >= 0, f"num_classes cannot be {self.num_classes}")
        _require(self.hidden_dim > 0, f"mlp_ratio {self.mlp_ratio} leaves the MLP no width")
        _require(self.global_pool in ("token", "avg"), f"global_pool must be token or avg, not '{self.global_pool}'")
        _require(
            self.embed_dim % self.num_heads == 0,
            f"embed_dim {self.embed_dim} is not a multiple of num_heads {self.num_heads}",
        )
        _require(
            min(self.image_shape) >= self.patch_size,
            f"img_size {self.img_size} is smaller than patch_size {self.patch_size}",
        )
        _require(
            (self.num_frames or self.tubelet_size) % self.tubelet_size == 0,
            f"num_frames {self.num_frames} is not a multiple of tubelet_size {self.tubelet_size}",
        )

    @property
    def image_shape(self) -> tuple[int, int]:
        return (self.img_size, self.img_size) if isinstance(self.img_size, int) else self.img_size

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (self.in_chans, *([self.num_frames] if self.num_frames else []), *self.image_shape)

    @property
    def tokens(self) -> TokenLayout:
        height, width = self.image_shape
        steps = self.num_frames // self.tubelet_size if self.num_frames else 1
        return TokenLayout(prefix=1, patch_grid=(steps, height // self.patch_size, width // self.patch_size))

    @property
    def patch_volume(self) -> int:
        return self.in_chans * self.patch_size**2 * (self.tubelet_size if self.num_frames else 1)

    @property
    def hidden_dim(self) -> int:
        return int(self.embed_dim * self.mlp_ratio)

    @property
    def training_flops(self) -> int:
        """Matrix-product operations for one sample, forward and backward, in a model that skips nothing."""
        blocks = self.depth * block_flops(self.tokens.count, self.embed_dim, self.hidden_dim)
        embedding = 4 * self.tokens.patches * self.patch_volume * self.embed_dim  # its input needs no gradient
        return blocks + embedding + 6 * self.embed_dim * self.num_classes

    def drop_path_rates(self) -> list[float]:
        """One for each block."""
        if self.drop_path_uniform:
            return [self.drop_path_rate] * self.depth
        return [self.drop_path_rate * index / max(self.depth - 1, 1) for index in range(self.depth)]

    def differences(self) -> dict[str, Any]:
        """The fields that are not at their default."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    def unsupported(self, supported: Collection[str]) -> list[str]:
        """What this model computes with that a program lacks, if it has only the `supported` fields."""
        computing = options(Role.SIZE, Role.VARIANT, Role.INPUT)
        lacking = [name for name in self.differences() if name in computing and name not in supported]
        return [computing[name].feature or name for name in lacking]

    def timm_arguments(self) -> dict[str, Any]:
        """The arguments of timm's `VisionTransformer` for the same function, `norm_eps` and dropout aside."""
        names = {name: option.timm for name, option in options().items() if option.timm}
        # timm takes the eps in a norm class. Without num_frames, tubelet_size has no effect.
        if lacking := self.unsupported([*names, "norm_eps", "tubelet_size"]):
            raise InputError(f"timm's ViT has no {lacking[0]}")
        return {theirs: getattr(self, ours) for ours, theirs in names.items()}


def block_flops(tokens: int, width: int, hidden: int) -> int:
    """Matrix-product operations of one block for one sample, forward and backward."""
    return 6 * tokens * width * (4 * width + 2 * hidden + 2 * tokens)


def options(*roles: Role) -> dict[str, Option]:
    """The fields of `Architecture` by name: all, or those with one of `roles`."""
    found = {entry.name: entry.metadata["option"] for entry in fields(Architecture)}
    return {name: option for name, option in found.items() if not roles or option.role in roles}
