"""What each built-in model costs the busiest rank: the sum of its layers, and its loss."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from torch import nn

from ...models import VisionTransformer2D
from ...models.architecture import Architecture
from ...models.decoders import (
    LOGITS_PER_CHUNK,
    Distiller,
    Dpt,
    MaskedAutoencoder,
    PrototypeHead,
    Segmenter,
    SelfDistiller,
)
from ...models.layer_settings import Recomputation
from ...models.layers import (
    BandConv,
    LayerNorm2D,
    Norm,
    SplitLinear,
    ViTBlock2D,
)
from .costs import (
    COPIES,
    Cost,
    Partition,
    attention_pool_cost,
    block_cost,
    encoder_cost,
    linear_cost,
    sharded_norm_cost,
    stack_cost,
)

# DINO's loss reads or writes its logits so often, and holds so many copies of a chunk of them, and of the prototypes.
_LOGIT_PASSES = 30
_LOGIT_COPIES = 4
_PROTOTYPE_COPIES = 12


def model_cost(model: nn.Module, partition: Partition) -> Cost:
    """Returns the cost of a ViT, or of a built-in decoder with its ViT."""
    if isinstance(model, Segmenter):
        return _segmenter(model, partition)
    if isinstance(model, MaskedAutoencoder):
        return _autoencoder(model, partition)
    if isinstance(model, SelfDistiller):
        return _self_distiller(model, partition)
    if isinstance(model, Distiller):
        return _distiller(model, partition)
    assert isinstance(model, VisionTransformer2D)
    return _vit(model, partition)


def dense_target_bytes(model: nn.Module, task: str) -> int:
    """Returns the size of a sample's targets if the model predicts each pixel. Other targets are too small to count."""
    if isinstance(model, Segmenter):
        per_pixel = 5 * model.outputs if task == "pixel_regression" else 2  # float32 and a flag, or int16
        return per_pixel * math.prod(model.backbone.architecture.sample_shape[1:])
    return 0


def input_bytes(model: nn.Module, spec: Architecture) -> int:
    """Returns the size of one sample as the model takes it, with all its crops."""
    image = math.prod(spec.sample_shape)
    if isinstance(model, SelfDistiller):
        return 4 * (2 * image + model.crops.local_count * spec.in_chans * math.prod(model.crops.local_shape))
    return 4 * image


def _vit(vit: VisionTransformer2D, partition: Partition) -> Cost:
    spec = vit.architecture
    patches = spec.tokens.patches
    tokens = spec.tokens.prefix + (patches if vit.patch_drop is None else vit.patch_drop.count_kept(patches))
    class_token_only = spec.global_pool == "token"
    needs_grad = any(layer.trains for layer in (vit.patch_embed, vit.token_fuser, *vit.blocks))
    cost = encoder_cost(vit, partition, tokens, spec.depth, class_token_only)
    if not class_token_only and isinstance(vit.norm, LayerNorm2D):
        cost += sharded_norm_cost(vit.norm, partition, partition.local_tokens(tokens), needs_grad)
    if vit.attn_pool is not None:
        cost += attention_pool_cost(vit.attn_pool, partition, tokens, needs_grad)
    return cost


def _segmenter(model: Segmenter, partition: Partition) -> Cost:
    spec = model.backbone.architecture
    patches = partition.local_tokens(spec.tokens.patches)
    cost = encoder_cost(model.backbone, partition, spec.tokens.count, depth=max(model.layers) + 1)
    height = model.patch_grid[0]  # or a volume's layers of patches, which are `width` each
    width = math.prod(model.patch_grid[1:])
    band_height = partition.local_width(partition.local_tokens(height))
    logit_bytes = 4 * model.outputs * band_height * width * math.prod(model.kernel)
    cost += Cost(memory_traffic=12 * logit_bytes, saved=logit_bytes, temporary=2 * logit_bytes)
    decoder = model.decoder
    linears = decoder.projections if isinstance(decoder, Dpt) else decoder.linears
    for norm, linear in zip(decoder.norms, linears, strict=True):
        norm_cost = sharded_norm_cost(cast(Norm, norm), partition, patches, needs_grad=True)
        cost += norm_cost + linear_cost(cast(SplitLinear, linear), partition, patches, needs_grad=True)
        cost += Cost(saved=patches * partition.local_width(spec.embed_dim) * partition.itemsize)
    if isinstance(decoder, Dpt):
        row_logits = Cost(temporary=2 * partition.cols * logit_bytes)  # every column resizes all of its row's band
        return cost + _dpt(decoder, partition, partition.local_tokens(height) * width) + row_logits

    outputs = model.outputs * math.prod(model.cells)
    return cost + Cost(
        column_bytes=4 * (partition.cols - 1) / partition.cols * patches * outputs * partition.itemsize,
        sequence_bytes=4 * width * outputs * partition.itemsize if partition.token_split > 1 else 0,  # the margins
    )


def _dpt(dpt: Dpt, partition: Partition, patches: int) -> Cost:
    """Returns the cost of the convolutions. Each saves its all-gathered input, and the ReLU before it its own slice."""
    cells = [16 * patches, 4 * patches, patches, patches / 4]  # of each level's map
    convolutions = [(dpt.resizers[3], patches), *zip(dpt.convs, cells, strict=True), (dpt.conv, 64 * patches)]
    for fusion, count in zip(dpt.fusions, reversed(cells), strict=True):
        convolutions += [(layer, count) for layer in fusion.modules() if isinstance(layer, BandConv)]
    last_bytes = 64 * patches * partition.local_width(dpt.width) * partition.itemsize
    cost = Cost(saved=last_bytes, temporary=3 * last_bytes)
    for conv, count in convolutions:
        assert isinstance(conv, BandConv)
        operations = 2 * count * dpt.width * conv.kernel**2 * partition.local_width(dpt.width) / conv.stride**2
        gathered = count * dpt.width * partition.itemsize
        has_columns = partition.cols > 1
        cost += Cost(
            forward=operations,
            backward=2 * operations,
            memory_traffic=COPIES * gathered,
            saved=gathered * (1 + has_columns / partition.cols),
            column_bytes=2 * gathered * (partition.cols - 1) / partition.cols,
            column_collectives=2 * has_columns,
            sequence_collectives=2 * (partition.token_split > 1),
        )
    return cost


def _autoencoder(model: MaskedAutoencoder, partition: Partition) -> Cost:
    spec = model.backbone.architecture
    width = model.decoder.norm.dim
    visible = spec.tokens.prefix + model.visible
    hidden = partition.local_tokens(spec.tokens.patches - model.visible)
    blocks = cast(Sequence[ViTBlock2D], model.decoder.blocks)
    cost = encoder_cost(model.backbone, partition, visible, spec.depth)
    cost += sharded_norm_cost(model.decoder.norm, partition, hidden, needs_grad=True)
    each = [block_cost(block, partition.of_block(index), spec.tokens.count, True) for index, block in enumerate(blocks)]
    cost += stack_cost(each, partition)

    pixels = hidden * spec.patch_volume
    prediction = 2 * pixels * partition.local_width(width)
    reduced = pixels + partition.local_tokens(visible) * width
    return cost + Cost(
        forward=prediction,
        backward=2 * prediction,
        saved=4 * pixels,
        column_bytes=2 * (partition.cols - 1) / partition.cols * reduced * partition.itemsize,
        # The loss keeps its differences, and cuts the whole image into patches.
        temporary=4 * (2 * pixels + spec.tokens.patches * spec.patch_volume),
    )


def _self_distiller(model: SelfDistiller, partition: Partition) -> Cost:
    spec = model.backbone.architecture
    crops = model.crops
    for_teacher = replace(partition, recomputation=Recomputation(), skips_dropped=False)
    cost = _all_tokens(model.backbone, replace(partition, micro_batch_size=2 * partition.micro_batch_size)).for_views(2)
    cost += _all_tokens(model.backbone, for_teacher).for_views(2).without_gradients()
    if crops.local_count:
        tokens = spec.tokens.prefix + math.prod(crops.local_shape) // spec.patch_size**2
        for_local = replace(partition, micro_batch_size=crops.local_count * partition.micro_batch_size)
        cost += encoder_cost(model.backbone, for_local, tokens, spec.depth, spec.class_token).for_views(
            crops.local_count
        )
    if model.anchor is not None:
        cost += _all_tokens(model.anchor, for_teacher).for_views(2).without_gradients()
        cost += Cost(saved=2 * 4 * spec.tokens.patches * (spec.tokens.patches + 2 * spec.embed_dim))
    cost += _prototype_head(model.head, partition, 2 + crops.local_count)
    return cost + _prototype_head(model.patch_head or model.head, partition, crops.most_masked)


def _prototype_head(head: PrototypeHead, partition: Partition, tokens: int) -> Cost:
    """Returns the cost for the student and the teacher, with the loss. Rows that split tokens each repeat it."""
    cost = Cost()
    for linear in (head.fc1, head.fc2, head.fc3):
        layer = linear_cost(linear, partition, tokens, needs_grad=True)
        cost += layer + layer.without_gradients()
    size = head.size
    prototypes = partition.local_width(size.prototypes)
    logits = tokens * prototypes
    chunk = min(LOGITS_PER_CHUNK, partition.micro_batch_size * logits)
    product = 2 * logits * size.bottleneck
    kept = partition.itemsize * (4 * partition.local_width(size.hidden) + head.width) + 4 * 4 * size.bottleneck
    return cost + Cost(
        forward=3 * product,
        backward=6 * product,
        memory_traffic=_LOGIT_PASSES * 4 * logits,
        saved=tokens * kept,
        scratch=4 * (_LOGIT_COPIES * chunk + _PROTOTYPE_COPIES * prototypes * size.bottleneck),
        column_collectives=8 if partition.cols > 1 else 0,
    )


def _distiller(model: Distiller, partition: Partition) -> Cost:
    patches = model.backbone.architecture.tokens.patches
    cost = _all_tokens(model.backbone, partition) + linear_cost(model.to_patches, partition, patches, needs_grad=True)
    # Each cosine keeps both sides, as they are and at unit length.
    cost += Cost(saved=4 * 4 * patches * model.teacher_width, temporary=2 * 4 * patches * model.teacher_width)
    if model.teacher is None:
        return cost
    teacher = _all_tokens(model.teacher, replace(partition, recomputation=Recomputation()))
    # The teacher runs first, so its temporaries are gone before the student saves anything.
    return cost + teacher.without_gradients() + Cost(temporary=teacher.temporary - cost.saved)


def _all_tokens(vit: VisionTransformer2D, partition: Partition) -> Cost:
    """Returns the cost of `forward_features`, which gives every rank all tokens at the whole width."""
    spec = vit.architecture
    cost = encoder_cost(vit, partition, spec.tokens.count, spec.depth)
    if isinstance(vit.norm, LayerNorm2D):
        cost += sharded_norm_cost(vit.norm, partition, partition.local_tokens(spec.tokens.count), bool(cost.backward))
    return cost + Cost(saved=spec.tokens.count * spec.embed_dim * partition.itemsize)
