"""The Vision Transformer."""

import math
from collections.abc import Mapping, Sequence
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
    DropPath,
    LayerNorm2D,
    PatchDropout,
    Rotary,
    ViTBlock2D,
    ViTHead2D,
    ViTPatchEmbedding2D,
    ViTTokenFuser2D,
    create_norm,
    draw_masks_together,
    pool,
    scatter_width,
)
from .parallel import Grid, PartitionedLayer, RngKey, SequenceShards, outputs_in_order, run_in_order, spared_from_decay
from .tokens import Selection, TokenLayout


class VisionTransformer2D(PartitionedLayer):
    """timm's ViT, sharded over `grid` and ready to train. `architecture` takes the fields of `Architecture`.

    Args:
        seed: decides the initial weights and the drop-path masks, alike on every grid.
        dtype: of the weights.
        precision: "bf16" or "fp16" computes and communicates in that type, under autocast.
        recompute: activation checkpointing. True keeps only each block's input, "selective" redoes only its norms and
            activation, and `{"full": 2, "selective": 10}` gives the number of blocks for each.
        memory: "fast" keeps gathered weights and activations for the backward pass; "saving" gathers them again.
        offload: keep weights, gradients and optimizer state in host memory.
        bf16_weights: patterns of parameters to freeze and store in bf16.
        compile: run each block as one graph of `torch.compile`; "auto" does so on a GPU.
        overlap: into how many parts a branch cuts its input, so that one is sent while another is computed.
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
        recompute: bool | str | Mapping[str, int] = False,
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
        unknown = sorted(architecture.keys() - options())
        if unknown:
            raise InputError(f"the model has no argument '{unknown[0]}'. {did_you_mean(unknown[0], options())}")
        if architecture.get("mlp_layer", "mlp") != "mlp":
            architecture.setdefault("act_layer", "silu")  # SwiGLU's gate; GELU would make it GEGLU
        self.architecture = Architecture(**architecture)
        self.num_classes = self.architecture.num_classes
        self.embed_dim = self.architecture.embed_dim
        self.takes_other_sizes = self.architecture.dynamic_img_size
        self.recompute = recompute
        build_options = Options(
            seed=seed,
            dtype=dtype,
            precision=precision,
            recompute=recompute,
            memory=memory,
            offload=offload,
            bf16_weights=tuple(bf16_weights),
            compile=compile,
            overlap=overlap,
            freeze_backbone=freeze_backbone,
        )
        self.options = dict(vars(build_options))
        self._inputs_compared = False
        self._create_layers(self.architecture, grid)
        build(self, grid, build_options, self.architecture.quantization, self.architecture.lora)

    def _create_layers(self, spec: Architecture, grid: Grid) -> None:
        def norm_if(wanted: bool) -> nn.Module:
            return norm(spec.norm_layer) if wanted else nn.Identity()

        def norm(name: str) -> LayerNorm2D:
            return create_norm(name, spec.embed_dim, spec.norm_eps, grid)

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
        self.patch_drop = PatchDropout(spec.patch_drop_rate, grid=grid) if spec.patch_drop_rate else None
        self.rope = _create_rope(spec)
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
                style=spec,
            )
            for rate in spec.drop_path_rates()
        )
        self._drop_paths = [layer for layer in self.blocks.modules() if isinstance(layer, DropPath)]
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
        """Returns logits [samples, classes] for this row's samples. `step` and `first_sample` key the random masks."""
        spec = self.architecture
        place = self.locate(x, step, first_sample)
        layout = self._layout_of(x)
        kept = None if self.patch_drop is None else self.patch_drop.kept_patches(len(x), layout.patches, place)
        shards = self.sequence_shards(layout.count if kept is None else layout.prefix + kept.shape[1])
        return self._logits(self._encode(x, place, spec.global_pool == "token", kept), place, shards)

    def forward_features(
        self, x: Tensor, step: int | None = None, first_sample: int | None = None, *, masked: Tensor | None = None
    ) -> Tensor:
        """Returns every token after the last norm, [samples, tokens, whole width].

        The mask token stands in for the patches that are true in `masked`, which is [samples, patches].
        """
        return self.own_fsdp_group().run(self._features, x, self.locate(x, step, first_sample), masked)

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns what `forward_features` does, and from the same pass the logits, if there is a head."""
        place = self.locate(x)
        layout = self._layout_of(x)

        def both(x: Tensor) -> tuple[Tensor, Tensor | None]:
            x = self._encode(x, place, class_token_only=False)
            logits = self._logits(x, place, self.sequence_shards(layout.count)) if self.num_classes else None
            return self._all_gather(self.norm(x), layout), logits

        return self.own_fsdp_group().run(both, x)

    def summary(self, x: Tensor, step: int | None = None, first_sample: int | None = None) -> Tensor:
        """Returns `summary_of(forward_features(x))`, and skips the work that a class token does not depend on."""
        if not self.architecture.class_token:
            return self.summary_of(self.forward_features(x, step, first_sample))
        place = self.locate(x, step, first_sample)
        shards = self.sequence_shards(self._layout_of(x).count)

        def class_token(x: Tensor) -> Tensor:
            x = self.norm(pool(self._encode(x, place, class_token_only=True), "token", shards, 0))
            return self.columns.all_gather_output(x, self.embed_dim)

        return self.own_fsdp_group().run(class_token, x)

    def summary_of(self, tokens: Tensor) -> Tensor:
        """Returns the class token of [samples, tokens, width], or without one the mean of the patches."""
        spec = self.architecture
        return tokens[:, 0] if spec.class_token else spec.tokens.patches_of(tokens).mean(1)

    def freeze_pooling(self) -> None:
        """Freezes the layers between the last norm and the head, for a model that reads only the tokens."""
        for layer in (self.attn_pool, self.fc_norm, self.projection):
            if layer is not None:
                layer.requires_grad_(False)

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
        """Returns all tokens after the last norm, and a list of the patches after the blocks in `indices`, as in timm.

        A number takes that many last blocks. Each output is [samples, whole width, rows, columns], or
        [samples, patches, whole width] with `output_fmt="NLC"`. A video model's has its time steps before the rows.
        """
        if output_fmt not in ("NCHW", "NLC"):
            raise InputError(f"output_fmt must be NCHW or NLC, not '{output_fmt}'")
        taken = _block_indices(indices, len(self.blocks))
        last = taken[-1] if stop_early else len(self.blocks) - 1
        place = self.locate(x, step, first_sample)
        layout = self._layout_of(x)

        def whole_outputs(x: Tensor) -> list[Tensor]:
            *slices, final = self._block_slices(x, place, [*taken, last])
            slices = [self.norm(output) for output in slices] if norm else slices
            if not intermediates_only:
                slices.append(self.norm(final))
            return [self._all_gather(output, layout) for output in slices]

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
        """Returns these blocks' outputs for a decoder, each [samples, this row's tokens, this column's width]."""
        return self.own_fsdp_group().run(lambda x: self._block_slices(x, self.locate(x), blocks), x)

    def encode_patches(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Encodes only the prefix and the `chosen` patches. Returns this rank's shard of them, after the last norm."""
        place = self.locate(x)

        def encode(x: Tensor) -> Tensor:
            x, context = self._embed(x, place, chosen)
            return self.norm(run_in_order(self.blocks, lambda block, x: block(x, place, False, context), x))

        return self.own_fsdp_group().run(encode, x)

    def sequence_shards(self, tokens: int) -> SequenceShards:
        """Returns how sequence parallelism splits a sequence of this length."""
        return SequenceShards.evenly(self.grid.token_axis, tokens)

    def no_weight_decay(self) -> set[str]:
        """Names the norms, biases and embeddings, which timm's optimizers cannot tell by their stored shape."""
        return spared_from_decay(self)

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """Returns the layers for timm's layer-wise rate decay, grouped as in its own ViT."""
        return {"stem": r"^patch_embed|^token_fuser", "blocks": [(r"^blocks\.(\d+)", None), (r"^norm", (99999,))]}

    def layers_in_order(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def _layout_of(self, images: Tensor) -> TokenLayout:
        """Returns the layout of these images' tokens, or refuses their shape."""
        spec = self.architecture
        shape = tuple(images.shape[1:])
        if shape == spec.sample_shape:
            return spec.tokens
        only_size_differs = shape[:-2] == spec.sample_shape[:-2]
        if not (only_size_differs and self.takes_other_sizes):
            hint = ". For other sizes, pass dynamic_img_size=True." if only_size_differs else ""
            raise InputError(f"this model takes samples of shape {spec.sample_shape}, not {shape}{hint}")
        if any(side % spec.patch_size or not side for side in shape[-2:]):
            raise InputError(f"a size of {shape[-2]}x{shape[-1]} is not whole patches of {spec.patch_size}")
        plane = (shape[-2] // spec.patch_size, shape[-1] // spec.patch_size)
        return TokenLayout(spec.tokens.prefix, (spec.tokens.patch_grid[0], *plane))

    def _logits(self, x: Tensor, place: RngKey, shards: SequenceShards) -> Tensor:
        """Pools the last block's output, and applies the head."""
        spec = self.architecture
        x = self.fc_norm(self._pool(x, place, shards))
        if self.projection is not None:
            x = scatter_width(self.columns, F.normalize(self.projection(x), dim=-1))
        elif spec.cosine_head and spec.num_classes:
            x = scatter_width(self.columns, F.normalize(self.columns.all_gather_output(x, self.embed_dim), dim=-1))
        return self.head(x)

    def _features(self, images: Tensor, place: RngKey, masked: Tensor | None) -> Tensor:
        if masked is not None and not self.architecture.mask_token:
            raise InputError("this model has no mask token: pass mask_token=True when creating it")
        x = self.norm(self._encode(images, place, class_token_only=False, masked=masked))
        return self._all_gather(x, self._layout_of(images))

    def _all_gather(self, x: Tensor, layout: TokenLayout) -> Tensor:
        """Returns all tokens at the whole width, from this rank's shard."""
        x = self.grid.token_axis.all_gather(x, layout.count, dim=1)
        return self.columns.all_gather_output(x, self.embed_dim)

    def _embed(
        self, images: Tensor, place: RngKey, chosen: Tensor | None = None, masked: Tensor | None = None
    ) -> tuple[Tensor, AttentionContext]:
        """Returns this row's tokens, and attention's context. With `chosen`, the other patches are left out."""
        layout = self._layout_of(images)
        rows = self.grid.token_axis
        if rows.size == 1 and chosen is None and tuple(images.shape[1:]) == self.patch_embed.input_shape:
            x = self.norm_pre(self.token_fuser(self.patch_embed(images), place, masked=masked))
            draw_masks_together(self._drop_paths, x, place)
            return x, AttentionContext(rope=None if self.rope is None else self.rope.table(layout, x))

        shards = self.sequence_shards(layout.count if chosen is None else layout.prefix + chosen.shape[1])
        selection = Selection.within(layout, shards.own, chosen)
        if rows.size > 1 and not self._inputs_compared:
            self._require_same_inputs(images)
        if rows.size > 1 and images.requires_grad:
            # Averages the input's gradient over the rows, as FSDP2 does for the weights' gradients.
            images = images.detach() + (rows.all_reduce_gradient(images) - images.detach()) / rows.size
        x = self.norm_pre(self.token_fuser(self.patch_embed(images, selection), place, selection, masked))
        draw_masks_together(self._drop_paths, x, place)
        rope = None if self.rope is None else selection.of(self.rope.table(layout, x))
        return x, AttentionContext(rope, shards if rows.size > 1 else None)

    def _require_same_inputs(self, images: Tensor) -> None:
        """Checks that rows which split their tokens got the same samples. It waits for the device, so it runs once."""
        self._inputs_compared = True
        sums = self.grid.world.collect(images.detach().nan_to_num().abs().sum(dtype=torch.float32).item())
        copies = self.grid.ranks_per_batch_shard
        if not all(math.isclose(total, sums[rank - rank % copies], rel_tol=1e-4) for rank, total in enumerate(sums)):
            raise InputError("rows that split their tokens must get the same samples, as `grid.split` gives them")

    def _block_slices(self, images: Tensor, place: RngKey, blocks: Sequence[int]) -> list[Tensor]:
        x, context = self._embed(images, place)
        return outputs_in_order(self.blocks, lambda block, x: block(x, place, False, context), x, blocks)

    def _encode(
        self,
        images: Tensor,
        place: RngKey,
        class_token_only: bool,
        chosen: Tensor | None = None,
        masked: Tensor | None = None,
    ) -> Tensor:
        """Embeds the images and runs all blocks. With `class_token_only`, the last block returns that token alone."""
        x, context = self._embed(images, place, chosen, masked)
        numbers = count(1)
        depth = len(self.blocks)

        def run_block(block: nn.Module, x: Tensor) -> Tensor:
            is_last = next(numbers) == depth
            return block(x, place, class_token_only and is_last, context)

        return run_in_order(self.blocks, run_block, x)

    def _pool(self, x: Tensor, place: RngKey, shards: SequenceShards) -> Tensor:
        """Applies the last norm, if it comes before pooling, and pools."""
        spec = self.architecture
        skipped = 0 if spec.pool_include_prefix else spec.tokens.prefix
        if spec.global_pool == "token":
            return self.norm(pool(x, "token", shards, skipped))
        if self.attn_pool is not None:
            return self.attn_pool(self.norm(x), place, shards, skipped)
        return pool(self.norm(x), spec.global_pool, shards, skipped)


def _create_rope(spec: Architecture) -> Rotary | None:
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


def _block_indices(indices: int | Sequence[int] | None, depth: int) -> list[int]:
    """Returns the positions of the blocks that timm's `indices` means, in order."""
    if indices is None:
        return list(range(depth))
    named = range(-indices, 0) if isinstance(indices, int) else indices
    if not named or not all(-depth <= index < depth for index in named):
        raise InputError(f"the model has {depth} blocks, so indices cannot be {indices}")
    return sorted({index % depth for index in named})
