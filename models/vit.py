"""The Vision Transformer."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architecture import Architecture, options
from .building import Options, build
from .errors import InputError, did_you_mean
from .layers import (
    AttentionContext,
    AttentionPool,
    LayerNorm2D,
    Rotary,
    ViTBlock2D,
    ViTHead2D,
    ViTPatchEmbedding2D,
    ViTTokenFuser2D,
    norm_named,
    own_width,
    pool,
    whole_width,
)
from .parallel import Grid, PartitionedLayer, RngKey, SequenceShards, outputs_in_order, run_in_order, spared_from_decay
from .tokens import Selection, TokenLayout


class VisionTransformer2D(PartitionedLayer):
    """timm's ViT, spread over `grid` and ready to train. `architecture` takes the fields of `Architecture`.

    Args:
        seed: decides the initial weights and the drop-path masks, alike on every grid.
        dtype: of the weights.
        precision: "bf16" or "fp16" computes and communicates in that type, under autocast.
        recompute: keep only each block's input, and compute the block again in the backward pass.
        memory: "fast" keeps gathered weights and activations for the backward pass; "saving" gathers them again.
        offload: keep weights, gradients and optimizer state in host memory.
        bf16_weights: patterns of parameters to freeze and store in bf16.
        compile: run each block as one graph of `torch.compile`; "auto" does so on a GPU.
        overlap: into how many parts a branch cuts its input, so that one travels while another is computed.
        freeze_backbone: train the head alone. `lora` does so too, and adds adapters to the blocks.
    """

    gathered_as_one = False
    grid: Grid

    def __init__(
        self,
        *,
        grid: Grid | None = None,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
        precision: str = "fp32",
        recompute: bool = False,
        memory: str = "fast",
        offload: bool = False,
        bf16_weights: Sequence[str] = (),
        compile: bool | str = False,
        overlap: int | str = "auto",
        freeze_backbone: bool = False,
        **architecture: Any,
    ) -> None:
        grid = grid or Grid()
        super().__init__(grid)
        if unknown := sorted(architecture.keys() - options()):
            raise InputError(f"the model has no argument '{unknown[0]}'. {did_you_mean(unknown[0], options())}")
        if architecture.get("mlp_layer", "mlp") != "mlp":
            architecture.setdefault("act_layer", "silu")  # SwiGLU's gate; GELU would make it GEGLU
        self.architecture = Architecture(**architecture)
        self.num_classes = self.architecture.num_classes
        self.embed_dim = self.architecture.embed_dim
        self.recompute = recompute
        chosen = Options(
            seed, dtype, precision, recompute, memory, offload, bf16_weights, compile, overlap, freeze_backbone
        )
        self.options = dict(vars(chosen))
        self._inputs_compared = False
        self._outline(self.architecture, grid)
        build(self, grid, chosen, self.architecture.quantization, self.architecture.lora)

    def _outline(self, spec: Architecture, grid: Grid) -> None:
        def norm_if(wanted: bool) -> nn.Module:
            return norm(spec.norm_layer) if wanted else nn.Identity()

        def norm(name: str) -> LayerNorm2D:
            return norm_named(name, spec.embed_dim, spec.norm_eps, grid)

        self.patch_embed = ViTPatchEmbedding2D(
            spec.img_size,
            spec.patch_size,
            spec.in_chans,
            spec.embed_dim,
            grid=grid,
            num_frames=spec.num_frames,
            tubelet_size=spec.tubelet_size,
            bias=not spec.pre_norm,
            norm=None if spec.embed_norm_layer == "none" else norm(spec.embed_norm_layer),
        )
        pos_drop = spec.drop_rate if spec.pos_drop_rate is None else spec.pos_drop_rate
        self.token_fuser = ViTTokenFuser2D(
            spec.tokens.patches,
            spec.embed_dim,
            grid=grid,
            drop_rate=pos_drop,
            class_token=spec.class_token,
            reg_tokens=spec.reg_tokens,
            pos_embed=spec.pos_embed,
            no_embed_class=spec.no_embed_class,
            patch_grid=spec.tokens.patch_grid,
            mask_token=spec.mask_token,
            interpolate_antialias=spec.interpolate_antialias,
            interpolate_offset=spec.interpolate_offset,
        )
        self.rope = _rotary(spec)
        self.norm_pre = norm_if(spec.pre_norm)
        self.blocks = nn.ModuleList(
            ViTBlock2D(
                spec.embed_dim,
                spec.num_heads,
                spec.mlp_ratio,
                grid=grid,
                qkv_bias=spec.qkv_bias,
                drop_rate=spec.drop_rate,
                attn_drop_rate=spec.attn_drop_rate,
                mlp_drop_rate=spec.mlp_drop_rate,
                drop_path_rate=rate,
                init_values=spec.init_values,
                act_layer=spec.act_layer,
                norm_eps=spec.norm_eps,
                style=spec.block_style,
            )
            for rate in spec.drop_path_rates()
        )
        self.norm = norm_if(spec.final_norm and not spec.normalises_after_pooling)
        self.attn_pool = None
        if spec.global_pool == "map":
            self.attn_pool = AttentionPool(
                spec.pool_heads, spec.pool_mlp_ratio, spec.act_layer, norm(spec.norm_layer), grid=grid
            )
        self.fc_norm = norm_if(spec.final_norm and spec.normalises_after_pooling)
        self.projection = None
        if spec.projection_dim:
            self.projection = ViTHead2D(spec.embed_dim, spec.projection_dim, grid=grid, bias=False)
        vectors = 2 if spec.global_pool == "token_avg" else 1
        self.head = ViTHead2D(spec.head_inputs // vectors, spec.num_classes, grid=grid, vectors=vectors)

    def forward(self, x: Tensor, step: int | None = None, first_sample: int | None = None) -> Tensor:
        """Logits [samples, classes] for this row's samples. `step` and `first_sample` tell drop-path where it is."""
        spec, place = self.architecture, self.locate(x, step, first_sample)
        spread = self.spread(self._layout_of(x).count)
        x = self._encode(x, place, class_token_only=spec.global_pool == "token")
        x = self.fc_norm(self._pooled(x, place, spread))
        if self.projection is not None:
            x = own_width(self, F.normalize(self.projection(x), dim=-1))
        elif spec.cosine_head and spec.num_classes:
            x = own_width(self, F.normalize(whole_width(self, x, self.embed_dim), dim=-1))
        return self.head(x)

    def forward_features(self, x: Tensor, step: int | None = None, first_sample: int | None = None) -> Tensor:
        """Every token after the last norm, [samples, tokens, whole width]."""
        return self.own_fsdp_group().run(self._features, x, self.locate(x, step, first_sample))

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | Sequence[int] | None = None,
        return_prefix_tokens: bool = False,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
        *,
        step: int | None = None,
        first_sample: int | None = None,
    ) -> Any:
        """As in timm: all tokens after the last norm, and a list of the patches after the blocks in `indices`.

        A number takes that many last blocks. Each output is [samples, whole width, rows, columns], or
        [samples, patches, whole width] with `output_fmt="NLC"`. A video model's has its time steps before the rows.
        """
        if output_fmt not in ("NCHW", "NLC"):
            raise InputError(f"output_fmt must be NCHW or NLC, not '{output_fmt}'")
        taken = _positions(indices, len(self.blocks))
        last = taken[-1] if stop_early else len(self.blocks) - 1
        place, layout = self.locate(x, step, first_sample), self._layout_of(x)

        def whole_outputs(x: Tensor) -> list[Tensor]:
            *slices, final = self._block_slices(x, place, [*taken, last])
            slices = [self.norm(one) for one in slices] if norm else slices
            if not intermediates_only:
                slices.append(self.norm(final))
            return [self._whole(one, layout) for one in slices]

        outputs = self.own_fsdp_group().run(whole_outputs, x)
        intermediates: list[Any] = []
        for tokens in outputs[: len(taken)]:
            patches = layout.patches_of(tokens)
            if output_fmt == "NCHW":
                plane = layout.patch_grid if self.architecture.num_frames else layout.patch_grid[1:]
                patches = patches.mT.unflatten(2, plane).contiguous()
            intermediates.append((patches, layout.prefix_of(tokens)) if return_prefix_tokens else patches)
        return intermediates if intermediates_only else (outputs[-1], intermediates)

    def block_slices(self, x: Tensor, blocks: Sequence[int]) -> list[Tensor]:
        """For vit2d's decoders: these blocks' outputs, each [samples, this row's tokens, this column's width]."""
        return self.own_fsdp_group().run(lambda x: self._block_slices(x, self.locate(x), blocks), x)

    def encode_patches(self, x: Tensor, chosen: Tensor) -> Tensor:
        """For vit2d's decoders: this row's share of the prefix and the `chosen` patches, after the last norm."""
        place = self.locate(x)

        def encode(x: Tensor) -> Tensor:
            x, where = self._embed(x, place, chosen)
            return self.norm(run_in_order(self.blocks, lambda block, x: block(x, place, False, where), x))

        return self.own_fsdp_group().run(encode, x)

    def spread(self, tokens: int) -> SequenceShards:
        """How the rows that share a sample split a sequence of this length."""
        return SequenceShards.evenly(self.grid.token_axis, tokens)

    def no_weight_decay(self) -> set[str]:
        """Norms, biases and embeddings. timm's optimizers ask for these, and cannot tell them by their stored shape."""
        return spared_from_decay(self)

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """The layers for timm's layer-wise rate decay, grouped as in its own ViT."""
        return {"stem": r"^patch_embed|^token_fuser", "blocks": [(r"^blocks\.(\d+)", None), (r"^norm", (99999,))]}

    def layers_in_order(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def _layout_of(self, x: Tensor) -> TokenLayout:
        spec, shape = self.architecture, tuple(x.shape[1:])
        if shape == spec.sample_shape:
            return spec.tokens
        if shape[:-2] != spec.sample_shape[:-2] or not spec.dynamic_img_size:
            hint = ". For other sizes, pass dynamic_img_size=True." if shape[:-2] == spec.sample_shape[:-2] else ""
            raise InputError(f"this model takes samples of shape {spec.sample_shape}, not {shape}{hint}")
        if any(side % spec.patch_size or not side for side in shape[-2:]):
            raise InputError(f"a size of {shape[-2]}x{shape[-1]} is not whole patches of {spec.patch_size}")
        plane = (shape[-2] // spec.patch_size, shape[-1] // spec.patch_size)
        return TokenLayout(spec.tokens.prefix, (spec.tokens.patch_grid[0], *plane))

    def _features(self, x: Tensor, place: RngKey) -> Tensor:
        return self._whole(self.norm(self._encode(x, place, class_token_only=False)), self._layout_of(x))

    def _whole(self, x: Tensor, layout: TokenLayout) -> Tensor:
        return whole_width(self, self.grid.token_axis.all_gather(x, layout.count, dim=1), self.embed_dim)

    def _embed(self, x: Tensor, place: RngKey, chosen: Tensor | None = None) -> tuple[Tensor, AttentionContext | None]:
        """This row's tokens, of all or of the prefix and the `chosen` patches."""
        layout, rows = self._layout_of(x), self.grid.token_axis
        if rows.size == 1 and chosen is None and tuple(x.shape[1:]) == self.patch_embed.input_shape:
            x = self.norm_pre(self.token_fuser(self.patch_embed(x), place))
            return x, None if self.rope is None else AttentionContext(self.rope.table(layout, x))
        spread = self.spread(layout.count if chosen is None else layout.prefix + chosen.shape[1])
        selection = Selection.within(layout, spread.own, chosen)
        if rows.size > 1 and not self._inputs_compared:
            self._compare_inputs(x)
        if x.requires_grad and rows.size > 1:  # no mean over the rows follows for the gradient of an input
            x = x.detach() + (rows.all_reduce_gradient(x) - x.detach()) / rows.size
        x = self.norm_pre(self.token_fuser(self.patch_embed(x, selection), place, selection))
        rope = None if self.rope is None else selection.of(self.rope.table(layout, x))
        where = AttentionContext(rope, spread if rows.size > 1 else None)
        return x, None if rope is None and rows.size == 1 else where

    def _compare_inputs(self, x: Tensor) -> None:
        """Only in the first pass, since it waits for the device."""
        self._inputs_compared = True
        sums = self.grid.world.collect(x.detach().nan_to_num().abs().sum(dtype=torch.float32).item())
        copies = self.grid.ranks_per_batch_shard
        if not all(math.isclose(one, sums[rank - rank % copies], rel_tol=1e-4) for rank, one in enumerate(sums)):
            raise InputError("rows that split their tokens must get the same samples, as `grid.split` gives them")

    def _block_slices(self, x: Tensor, place: RngKey, blocks: Sequence[int]) -> list[Tensor]:
        x, where = self._embed(x, place)
        return outputs_in_order(self.blocks, lambda block, x: block(x, place, False, where), x, blocks)

    def _encode(self, x: Tensor, place: RngKey, class_token_only: bool) -> Tensor:
        x, where = self._embed(x, place)
        passed = count(1)
        last = len(self.blocks) if class_token_only else None
        return run_in_order(self.blocks, lambda block, x: block(x, place, next(passed) == last, where), x)

    def _pooled(self, x: Tensor, place: RngKey, spread: SequenceShards) -> Tensor:
        spec = self.architecture
        left_out = 0 if spec.pool_include_prefix else spec.tokens.prefix
        if spec.global_pool == "token":
            return self.norm(pool(x, "token", spread, left_out))
        if self.attn_pool is not None:
            return self.attn_pool(self.norm(x), place, spread, left_out)
        return pool(self.norm(x), spec.global_pool, spread, left_out)


def _rotary(spec: Architecture) -> Rotary | None:
    if spec.rope_type == "none":
        return None
    return Rotary(
        spec.rope_type,
        spec.embed_dim // spec.num_heads,
        temperature=spec.rope_temperature,
        grid_offset=spec.rope_grid_offset,
        grid_indexing=spec.rope_grid_indexing,
        rotate_half=spec.rope_rotate_half,
        ref_feat_shape=spec.ref_feat_shape,
    )


def _positions(indices: int | Sequence[int] | None, depth: int) -> list[int]:
    if indices is None:
        return list(range(depth))
    named = range(-indices, 0) if isinstance(indices, int) else indices
    if not named or not all(-depth <= index < depth for index in named):
        raise InputError(f"the model has {depth} blocks, so indices cannot be {indices}")
    return sorted({index % depth for index in named})
