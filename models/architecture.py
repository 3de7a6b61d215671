"""The sizes and options that define a Vision Transformer.

Each is declared once, as a field. Config keys, stored descriptions and the exporters' lists derive from the fields.
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from .errors import InputError
from .layer_settings import MAX_BLOCKS, Lora

if TYPE_CHECKING:
    from .tokens import TokenLayout


class Role(Enum):
    """What kind of option a field is."""

    SIZE = auto()  # a model's name fixes it
    VARIANT = auto()  # it follows the weights, unless the user sets it
    INPUT = auto()  # weights can be adapted to another value
    TRAINING = auto()  # it does not change what the weights compute in evaluation
    STORAGE = auto()


class Clash(Enum):
    """What happens when weights were made for another value of a field."""

    NONE = auto()  # they are adapted, the model adopts their value, or it does not matter
    TENSORS = auto()  # tensors are missing or left over, which `strict=False` allows
    HEAD = auto()  # likewise, but it matters only to a head that is kept
    REFUSED = auto()


def _always(spec: "Architecture") -> bool:
    return True


def _never(spec: "Architecture") -> bool:
    return False


@dataclass(frozen=True)
class Option:
    """What the code needs to know of a field of `Architecture`. Every list of options derives from these."""

    role: Role
    timm: str | None = None  # the argument of timm's VisionTransformer that gives the same function
    clash: Clash = Clash.NONE
    check: Callable[[str, Any], None] | None = None
    is_basic: bool = True  # whether the first ViT has it. timm is told the others only where they differ
    # Whether, beside the other fields, it changes the function that the model can compute at its own image size.
    matters: Callable[["Architecture"], bool] = _always


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def _positive(name: str, value: float) -> None:
    _require(0 < value < math.inf, f"{name} must be above 0, not {value}")


def _depth(name: str, value: int) -> None:
    _positive(name, value)
    _require(value <= MAX_BLOCKS, f"{name} {value:,} is past the limit of {MAX_BLOCKS:,} blocks")


def _rate(name: str, value: float) -> None:
    _require(0 <= value < 1, f"{name} must be from 0 to below 1, not {value}")


def _flag(name: str, value: object) -> None:
    _require(value in (True, False), f"{name} must be True or False, not {value!r}")


def _count(name: str, value: object) -> None:
    _require(type(value) is int and value >= 0, f"{name} must be a whole number from 0, not {value!r}")


def _has_rope(spec: "Architecture") -> bool:
    return spec.rope_type != "none"


def _has_attention_pool(spec: "Architecture") -> bool:
    return spec.global_pool == "map"


def _can_pool_prefix(spec: "Architecture") -> bool:
    return spec.global_pool != "token" and spec.tokens.prefix > 0


def _head_reads_pooled_tokens(spec: "Architecture") -> bool:
    return spec.num_classes > 0 and not spec.projection_dim


def _option(default: Any, *args: Any, **kwargs: Any) -> Any:
    """Declares a field, with the arguments of `Option`."""
    return field(default=default, metadata={"option": Option(*args, **kwargs)})


def _variant(
    default: Any,
    timm: str | None,
    clash: Clash,
    check: Callable[[str, Any], None] | None = None,
    matters: Callable[["Architecture"], bool] = _always,
) -> Any:
    """Declares a way in which later ViTs differ from the first. The default must be the first ViT's behaviour."""
    if isinstance(default, bool):
        check = _flag
    return _option(default, Role.VARIANT, timm, clash, check, is_basic=False, matters=matters)


@dataclass(frozen=True, kw_only=True)
class BlockStyle:
    """The options that a block, its attention and its MLP read from their `style`. `Architecture` inherits them."""

    norm_layer: Literal["layernorm", "rmsnorm"] = _variant("layernorm", "norm_layer", Clash.REFUSED)
    mlp_layer: Literal["mlp", "swiglu_packed", "swiglu"] = _variant("mlp", "mlp_layer", Clash.REFUSED)
    qk_norm: bool = _variant(False, "qk_norm", Clash.TENSORS)
    scale_attn_norm: bool = _variant(False, "scale_attn_norm", Clash.TENSORS)
    scale_mlp_norm: bool = _variant(False, "scale_mlp_norm", Clash.TENSORS)
    proj_bias: bool = _variant(True, "proj_bias", Clash.TENSORS)
    key_bias: bool = _variant(True, None, Clash.TENSORS, matters=lambda spec: spec.qkv_bias)
    qkv_fused: bool = _variant(True, None, Clash.NONE, matters=_never)
    attn_only_layer_scale: bool = _variant(False, None, Clash.TENSORS, matters=lambda spec: bool(spec.init_values))
    rope_rotate_half: bool = _variant(False, None, Clash.REFUSED, matters=_has_rope)

    def __post_init__(self) -> None:
        """Checks each field by itself, a subclass's too."""
        for entry in fields(self):
            value = getattr(self, entry.name)
            if isinstance(value, list):
                value = tuple(value)
                object.__setattr__(self, entry.name, value)
            if get_origin(entry.type) is Literal and value not in get_args(entry.type):
                raise InputError(f"{entry.name} must be one of {', '.join(get_args(entry.type))}, not {value!r}")
            check = entry.metadata["option"].check
            if check is not None and value is not None:
                check(entry.name, value)

    def hidden_width(self, dim: int, mlp_ratio: float) -> int:
        """Returns the number of the MLP's hidden units. As in timm's ViT, a packed MLP's ratio counts its gates too."""
        return int(dim * mlp_ratio) // (2 if self.mlp_layer == "swiglu_packed" else 1)


PLAIN = BlockStyle()


@dataclass(frozen=True, kw_only=True)
class Architecture(BlockStyle):
    """All that defines a ViT, but its weights. docs/config.md and docs/models.md explain each field.

    Files leave out defaults, so a default can never change.
    """

    img_size: int | tuple[int, int] = _option(224, Role.INPUT, "img_size")
    patch_size: int = _option(16, Role.INPUT, "patch_size", check=_positive)
    in_chans: int = _option(3, Role.INPUT, "in_chans", check=_positive)
    num_classes: int = _option(1000, Role.INPUT, "num_classes")
    embed_dim: int = _option(768, Role.SIZE, "embed_dim", Clash.REFUSED, _positive)
    depth: int = _option(12, Role.SIZE, "depth", Clash.TENSORS, _depth)
    num_heads: int = _option(12, Role.SIZE, "num_heads", Clash.REFUSED, _positive)
    mlp_ratio: float = _option(4.0, Role.SIZE, "mlp_ratio", Clash.REFUSED, _positive)
    drop_rate: float = _option(0.0, Role.TRAINING, check=_rate)
    attn_drop_rate: float = _option(0.0, Role.TRAINING, check=_rate)
    drop_path_rate: float = _option(0.0, Role.TRAINING, check=_rate)
    act_layer: str = _option("gelu", Role.VARIANT, "act_layer", Clash.REFUSED)
    global_pool: Literal["token", "avg", "max", "avgmax", "map", "token_avg"] = _option(
        "token", Role.VARIANT, "global_pool", Clash.HEAD
    )
    init_values: float | None = _option(None, Role.VARIANT, "init_values", Clash.TENSORS)
    pre_norm: bool = _option(False, Role.VARIANT, "pre_norm", Clash.TENSORS)
    qkv_bias: bool = _option(True, Role.VARIANT, "qkv_bias", Clash.TENSORS)
    norm_eps: float = _option(1e-6, Role.VARIANT, check=_positive)
    num_frames: int | None = _option(None, Role.INPUT, check=_positive)
    tubelet_size: int = _option(1, Role.INPUT, check=_positive, matters=lambda spec: bool(spec.num_frames))
    projection_dim: int | None = _option(None, Role.VARIANT, None, Clash.TENSORS, _positive)
    quantization: str | None = _option(None, Role.STORAGE)
    pos_drop_rate: float | None = _option(None, Role.TRAINING, check=_rate)
    mlp_drop_rate: float | None = _option(None, Role.TRAINING, check=_rate)
    patch_drop_rate: float = _option(0.0, Role.TRAINING, check=_rate)
    drop_path_uniform: bool = _option(False, Role.TRAINING, check=_flag)
    class_token: bool = _variant(True, "class_token", Clash.TENSORS)
    reg_tokens: int = _variant(0, "reg_tokens", Clash.TENSORS, _count)
    pos_embed: Literal["learn", "none"] = _variant("learn", "pos_embed", Clash.TENSORS)
    # Positions can move into the prefix tokens, and out again.
    no_embed_class: bool = _variant(False, "no_embed_class", Clash.NONE, matters=_never)
    embed_norm_layer: Literal["none", "layernorm", "rmsnorm"] = _variant("none", "embed_norm_layer", Clash.TENSORS)
    rope_type: Literal["none", "cat", "dinov3"] = _variant("none", None, Clash.REFUSED)
    rope_temperature: float = _variant(10000.0, None, Clash.REFUSED, _positive, matters=_has_rope)
    rope_grid_offset: float = _variant(0.0, None, Clash.REFUSED, matters=_has_rope)
    rope_grid_indexing: Literal["ij", "xy"] = _variant("ij", None, Clash.REFUSED, matters=_has_rope)
    ref_feat_shape: int | tuple[int, int] | None = _variant(None, None, Clash.REFUSED, matters=_has_rope)
    final_norm: bool = _variant(True, "final_norm", Clash.TENSORS)
    fc_norm: bool | None = _variant(None, "fc_norm", Clash.NONE, _flag, matters=lambda spec: spec.final_norm)
    pool_include_prefix: bool = _variant(False, "pool_include_prefix", Clash.HEAD, matters=_can_pool_prefix)
    attn_pool_num_heads: int | None = _variant(None, None, Clash.REFUSED, _positive, matters=_has_attention_pool)
    attn_pool_mlp_ratio: float | None = _variant(None, None, Clash.NONE, _positive, matters=_has_attention_pool)
    dynamic_img_size: bool = _variant(False, "dynamic_img_size", Clash.NONE, matters=_never)
    cosine_head: bool = _variant(False, None, Clash.HEAD, matters=_head_reads_pooled_tokens)
    mask_token: bool = _variant(False, None, Clash.NONE, matters=_never)
    interpolate_antialias: bool = _variant(True, None, Clash.NONE, matters=_never)
    interpolate_offset: float = _variant(0.0, None, Clash.NONE, _rate, matters=_never)
    lora: Lora | None = _option(None, Role.STORAGE, is_basic=False)  # noqa: RUF009

    def __post_init__(self) -> None:
        if isinstance(self.ref_feat_shape, int):
            object.__setattr__(self, "ref_feat_shape", (self.ref_feat_shape,) * 2)
        if self.lora is not None:
            object.__setattr__(self, "lora", Lora.of(self.lora))
        super().__post_init__()
        self._check_sizes()
        self._check_variants()

    def _check_sizes(self) -> None:
        _require(self.num_classes >= 0, f"num_classes cannot be {self.num_classes}")
        _require(self.hidden_dim > 0, f"mlp_ratio {self.mlp_ratio} leaves the MLP no width")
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

    def _check_variants(self) -> None:
        pool = self.global_pool
        head_dim = self.embed_dim // self.num_heads
        _require(
            self.class_token or pool not in ("token", "token_avg"),
            f"global_pool {pool} needs a class token: set it to avg or map",
        )
        _require(
            pool != "token_avg" or not (self.projection_dim or self.cosine_head),
            "global_pool token_avg cannot feed a cosine head",
        )
        _require(
            pool != "map" or self.embed_dim % self.pool_heads == 0,
            f"embed_dim {self.embed_dim} is not a multiple of attn_pool_num_heads {self.pool_heads}",
        )
        _require(not self.qk_norm or head_dim > 1, "qk_norm needs heads that are wider than 1")
        if self.rope_type != "none":
            _require(head_dim % 4 == 0, f"rotary positions need heads whose width is a multiple of 4, not {head_dim}")
            _require(
                not self.num_frames or self.pos_embed == "learn",
                "rotary positions do not tell a video's frames apart: set pos_embed to learn as well",
            )
            _require(
                self.rope_type == "cat" or self.ref_feat_shape is None, "ref_feat_shape is for rope_type cat alone"
            )

    @property
    def image_shape(self) -> tuple[int, int]:
        return (self.img_size, self.img_size) if isinstance(self.img_size, int) else self.img_size

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (self.in_chans, *([self.num_frames] if self.num_frames else []), *self.image_shape)

    @property
    def tokens(self) -> "TokenLayout":
        from .tokens import TokenLayout  # it imports torch, which checking a config should not wait for

        height, width = self.image_shape
        steps = self.num_frames // self.tubelet_size if self.num_frames else 1
        patch_grid = (steps, height // self.patch_size, width // self.patch_size)
        return TokenLayout(prefix=int(self.class_token) + self.reg_tokens, patch_grid=patch_grid)

    @property
    def patch_volume(self) -> int:
        """The number of input values in one patch."""
        return self.in_chans * self.patch_size**2 * (self.tubelet_size if self.num_frames else 1)

    @property
    def hidden_dim(self) -> int:
        return self.hidden_width(self.embed_dim, self.mlp_ratio)

    @property
    def mlp_matrices(self) -> int:
        """How many matrices of `embed_dim` x `hidden_dim` an MLP has."""
        return 2 if self.mlp_layer == "mlp" else 3

    @property
    def normalises_after_pooling(self) -> bool:
        return self.global_pool in ("avg", "max", "avgmax") if self.fc_norm is None else self.fc_norm

    @property
    def pool_heads(self) -> int:
        return self.attn_pool_num_heads or self.num_heads

    @property
    def pool_mlp_ratio(self) -> float:
        return self.attn_pool_mlp_ratio or self.mlp_ratio

    @property
    def head_inputs(self) -> int:
        return self.projection_dim or self.embed_dim * (2 if self.global_pool == "token_avg" else 1)

    @property
    def training_flops(self) -> int:
        """The operations of matrix products for one sample, forward and backward, in a model that skips nothing."""
        blocks = self.depth * block_flops(self.tokens.count, self.embed_dim, self.hidden_dim, self.mlp_matrices)
        embedding = 4 * self.tokens.patches * self.patch_volume * self.embed_dim  # its input needs no gradient
        return blocks + embedding + 6 * self.embed_dim * self.num_classes

    def drop_path_rates(self) -> list[float]:
        """Returns each block's rate."""
        if self.drop_path_uniform:
            return [self.drop_path_rate] * self.depth
        return [self.drop_path_rate * index / max(self.depth - 1, 1) for index in range(self.depth)]

    def differences(self) -> dict[str, Any]:
        """Returns the fields that are not at their default."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    def effects(self) -> dict[str, Any]:
        """Returns a value for each field that matters. Two models that agree in these compute alike."""
        # Fields for which several values mean the same.
        normalised = {
            "img_size": self.image_shape,
            "mlp_ratio": self.hidden_dim,
            "mlp_layer": self.mlp_matrices,
            "init_values": bool(self.init_values),
            "fc_norm": self.normalises_after_pooling,
            "attn_pool_num_heads": self.pool_heads,
            "attn_pool_mlp_ratio": int(self.embed_dim * self.pool_mlp_ratio),
        }
        return {
            name: normalised.get(name, getattr(self, name))
            for name, option in options(Role.SIZE, Role.VARIANT, Role.INPUT).items()
            if option.matters(self)
        }

    def differs_from(self, other: "Architecture") -> list[str]:
        """Returns the fields by which the two compute differently."""
        theirs = other.effects()
        return [name for name, effect in self.effects().items() if theirs.get(name, effect) != effect]

    def supposing(self, values: Mapping[str, Any]) -> "Architecture":
        """Returns a copy with other values, to compare with. It is not checked, and may be impossible to build."""
        supposed = copy.copy(self)
        vars(supposed).update(values)
        return supposed

    def timm_arguments(self) -> dict[str, Any]:
        """Returns the fields that timm's `VisionTransformer` has too, with layers still by their names."""
        changed = self.differences()
        return {
            option.timm: getattr(self, name)
            for name, option in options().items()
            if option.timm and (option.is_basic or name in changed)
        }


def block_flops(tokens: int, width: int, hidden: int, mlp_matrices: int = 2) -> int:
    """Returns the operations of one block's matrix products for one sample, forward and backward."""
    return 6 * tokens * width * (4 * width + mlp_matrices * hidden + 2 * tokens)


def ratio_for(hidden: int, width: int) -> float:
    """Returns an `mlp_ratio` that gives this many units, although the product is rounded down."""
    ratio = hidden / width
    return ratio if int(width * ratio) == hidden else math.nextafter(ratio, math.inf)


def options(*roles: Role) -> dict[str, Option]:
    """Returns the fields of `Architecture` by name: all, or those with one of `roles`."""
    found = {entry.name: entry.metadata["option"] for entry in fields(Architecture)}
    return {name: option for name, option in found.items() if not roles or option.role in roles}
