"""transformers' masked autoencoder: its ViT and its decoder."""

from ...contents import Source, Weights
from ..keys import rename_keys
from .family import in_blocks
from .vit import ANY_BLOCK, from_vit

# transformers 5 saves the blocks under the second name.
_BLOCKS = in_blocks("decoder_layers", ANY_BLOCK) | in_blocks("decoder_encoder.layer", ANY_BLOCK)
_DECODER = _BLOCKS | {
    "decoder_embed": "embed",
    "decoder_pos_embed": "pos_embed",
    "decoder_norm": "norm",
    "decoder_pred": "pred",
}


def from_mae(source: Source) -> Weights | None:
    if "decoder.decoder_embed.weight" not in source.tensors:
        return None
    decoder_keys = [name for name in source.tensors if name.startswith("decoder.")]
    saved = {name.removeprefix("decoder."): source.tensors.pop(name) for name in decoder_keys}
    decoder, _ = rename_keys(saved, _DECODER)
    weights = from_vit(source)
    if weights is None:
        return None
    weights.format = "Hugging Face MAE"
    weights.extra_tensors = {f"decoder.{name}": tensor for name, tensor in decoder.items()}
    hidden, width = decoder["blocks.0.mlp.fc1.weight"].shape
    state = {
        "decoder_dim": width,
        "decoder_depth": sum(name.endswith("mlp.fc1.weight") for name in decoder),
        # The decoder rounds width * ratio down, so half a unit keeps the product from falling short.
        "decoder_mlp_ratio": (hidden + 0.5) / width if hidden % width else hidden / width,
        "decoder_heads": source.config.get("decoder_num_attention_heads"),
        "mask_ratio": source.config.get("mask_ratio"),
        "normalize_patches": source.config.get("norm_pix_loss"),
    }
    weights.task = {"name": "mae", "state": {name: value for name, value in state.items() if value is not None}}
    return weights
