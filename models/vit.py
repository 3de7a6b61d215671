"""The Vision Transformer."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .architecture import Architecture
from .errors import InputError, did_you_mean
from .layers.block import ViTBlock2D
from .layers.embedding import ViTPatchEmbedding2D, ViTTokenFuser2D
from .layers.head import ViTHead2D, own_width, whole_width
from .layers.norm import LayerNorm2D
from .parallel.grid import Grid
from .parallel.partitioned import PartitionedLayer
from .parallel.randomness import Place


class VisionTransformer2D(PartitionedLayer):
    """timm's ViT, spread over `grid` and ready to train. `family` takes the other fields of `Architecture`.

    Args:
        seed: decides the initial weights and the drop-path masks, alike on every grid.
        dtype: of the weights.
        precision: "bf16" or "fp16" computes and communicates in that type, under autocast.
        recompute: keep only each block's input, and compute the block again in the backward pass.
        memory: "fast" keeps gathered weights and activations for the backward pass; "saving" gathers them again.
        offload: keep weights, gradients and optimizer state in host memory.
        bf16_weights: patterns of parameters to freeze and store in bf16.
        compile: run each block through `torch.compile`.
    """

    gathered_as_one = False

    def __init__(
        self,
        img_size: int | tuple[int, int] = 224,
        patch_size: int = 16,
        in_chans: int = 3,
        num_classes: int = 1000,
        embed_dim: int = 768,
        depth: int = 12,
        num_heads: int = 12,
        mlp_ratio: float = 4.0,
        drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        act_layer: str = "gelu",
        *,
        grid: Grid | None = None,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
        precision: str = "fp32",
        recompute: bool = False,
        memory: str = "fast",
        offload: bool = False,
        bf16_weights: Sequence[str] = (),
        compile: bool = False,
        **family: Any,
    ) -> None:
        grid = grid or Grid()
        super().__init__(grid)
        known = [field.name for field in fields(Architecture)]
        for name in family.keys() - known:
            raise InputError(f"the model has no argument '{name}'. {did_you_mean(name, known)}")
        sizes = (img_size, patch_size, in_chans, num_classes, embed_dim, depth, num_heads, mlp_ratio)
        self.architecture = spec = Architecture(*sizes, drop_rate, attn_drop_rate, drop_path_rate, act_layer, **family)
        self.num_classes, self.embed_dim, self.recompute = num_classes, embed_dim, recompute
        placement: dict[str, Any] = {"seed": seed, "dtype": dtype, "precision": precision, "memory": memory}
        placement |= {"offload": offload, "bf16_weights": bf16_weights}
        self.options = {**placement, "recompute": recompute, "compile": compile}

        def norm_if(wanted: bool) -> nn.Module:
            return LayerNorm2D(embed_dim, spec.norm_eps, grid=grid) if wanted else nn.Identity()

        self.patch_embed = ViTPatchEmbedding2D(
            img_size,
            patch_size,
            in_chans,
            embed_dim,
            grid=grid,
            num_frames=spec.num_frames,
            tubelet_size=spec.tubelet_size,
            bias=not spec.pre_norm,
            quantization=spec.quantization,
        )
        pos_drop = drop_rate if spec.pos_drop_rate is None else spec.pos_drop_rate
        self.token_fuser = ViTTokenFuser2D(self.patch_embed.num_patches, embed_dim, grid=grid, drop_rate=pos_drop)
        self.norm_pre = norm_if(spec.pre_norm)
        self.blocks = nn.ModuleList(
            ViTBlock2D(
                embed_dim,
                num_heads,
                mlp_ratio,
                grid=grid,
                qkv_bias=spec.qkv_bias,
                drop_rate=drop_rate,
                attn_drop_rate=attn_drop_rate,
                mlp_drop_rate=spec.mlp_drop_rate,
                drop_path_rate=drop_path_rate * index / max(depth - 1, 1),
                init_values=spec.init_values,
                act_layer=act_layer,
                norm_eps=spec.norm_eps,
                quantization=spec.quantization,
                compile=compile,
            )
            for index in range(depth)
        )
        self.norm = norm_if(spec.global_pool == "token")
        self.fc_norm = norm_if(spec.global_pool == "avg")
        self.projection = None
        if spec.projection_dim:
            self.projection = ViTHead2D(embed_dim, spec.projection_dim, grid=grid, bias=False)
        self.head = ViTHead2D(spec.projection_dim or embed_dim, num_classes, grid=grid)
        grid.shard(self, **placement)
        for layer in self.blocks.modules() if recompute else ():
            if isinstance(layer, PartitionedLayer):
                layer.saves_memory = False  # a recomputed block keeps nothing, so it need not gather a third time

    def forward(self, x: Tensor, step: int | None = None, first_sample: int | None = None) -> Tensor:
        """Logits [samples, classes] for this row's samples. `step` and `first_sample` tell drop-path where it is."""
        by_token = self.architecture.global_pool == "token"
        x = self._encode(x, self.locate(x, step, first_sample), class_token_only=by_token)
        x = self.norm(x[:, 0]) if by_token else self.fc_norm(x[:, 1:].mean(1))
        if self.projection is not None:
            x = own_width(self, F.normalize(self.projection(x), dim=-1))
        return self.head(x)

    def forward_features(self, x: Tensor, step: int | None = None, first_sample: int | None = None) -> Tensor:
        """Every token after the last norm, [samples, tokens, whole width]."""
        x = self._encode(x, self.locate(x, step, first_sample), class_token_only=False)
        return whole_width(self, self.norm(x), self.embed_dim)

    def no_weight_decay(self) -> set[str]:
        """Norms, biases and embeddings. timm's optimizers ask for these, and cannot tell them by their stored shape."""
        return {
            name
            for name, _ in self.named_parameters()
            if not name.endswith(".weight") or isinstance(self.get_submodule(name.rpartition(".")[0]), LayerNorm2D)
        }

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """The layers for timm's layer-wise rate decay, grouped as in its own ViT."""
        return {"stem": r"^patch_embed|^token_fuser", "blocks": [(r"^blocks\.(\d+)", None), (r"^norm", (99999,))]}

    def _encode(self, x: Tensor, place: Place, class_token_only: bool) -> Tensor:
        x = self.norm_pre(self.token_fuser(self.patch_embed(x), place))
        for index, block in enumerate(self.blocks, start=1):
            shortened = class_token_only and index == len(self.blocks)
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(block, x, place, shortened, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(x, place, shortened)
        return x
