"""The classifier that people put on a ViT in place of its own, or beside it."""

import re

from ..errors import some_of
from .contents import LazyTensor, Weights

_USUAL_NAME = re.compile(r"(head|heads|classifier|fc|linear)(\.\d+)?")


def settle_head(weights: Weights, around: dict[str, LazyTensor]) -> None:
    """Takes a lone linear layer for the head. Any other head is left out, and said to be."""
    tensors = weights.tensors
    kernel = tensors.get("patch_embed.proj.weight")
    if kernel is None:
        weights.unused += around
        return
    width = kernel.shape[0]
    widths = (width, 2 * width) if weights.format.endswith("DINOv2") else (width,)
    replaced = {name: tensors.pop(name) for name in list(tensors) if re.match(r"head\.(?!(weight|bias)$)", name)}
    # Such as a loss's class weights cannot be part of a head.
    beside = {name: tensor for name, tensor in around.items() if len(tensor.shape) > 1 or name.endswith(".bias")}
    beside |= {name: tensor for name, tensor in around.items() if tensor.shape == (width,)}
    others = replaced or beside
    layer = _lone_linear(others, widths) if "head.weight" not in tensors else None
    if layer is not None:
        tensors |= {name.replace(layer, "head", 1): tensor for name, tensor in others.items()}
        weights.notes.append(f"{layer} is taken for the head, on the ViT's pooled output")
    elif others and not weights.has_text_tower:
        listing = some_of(list(others), 3)
        weights.lost_head = f"vit2d takes one linear layer for a head, and it has {listing}"
        weights.notes.append(f"{listing} left out: the outputs are those of the ViT itself")
    weights.unused += [name for name in (*replaced, *around) if layer is None or name not in others]
    if "head.weight" in tensors:
        tensors.setdefault("head.bias", LazyTensor.zeros(tensors["head.weight"].shape[0]))


def _lone_linear(tensors: dict[str, LazyTensor], widths: tuple[int, ...]) -> str | None:
    layers = {name.rpartition(".")[0] for name in tensors}
    if len(layers) != 1:
        return None
    layer = layers.pop()
    weight, has_bias = tensors.get(f"{layer}.weight"), f"{layer}.bias" in tensors
    if weight is None or len(weight.shape) != 2 or weight.shape[1] not in widths or len(tensors) != 1 + has_bias:
        return None
    return layer if weight.dtype.is_floating_point and (has_bias or _USUAL_NAME.fullmatch(layer)) else None
