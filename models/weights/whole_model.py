"""Builds the model that some weights were made for, with its decoder, and loads it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ..building import Options, build
from ..checkpoint import best_checkpoint
from ..decoders import DecoderSize, StandaloneAutoencoder, StandaloneSegmenter
from ..errors import InputError, some_of
from ..parallel import Grid
from ..vit import VisionTransformer2D
from .arguments import require_vit, resolve_arguments
from .contents import Weights
from .head import in_original_units
from .load import LoadReport, load_extra_tensors, load_opened
from .open import open_weights
from .sources import WeightsSource

# What transformers' ViTMAEConfig assumes. A bare state dict records none of them.
_MAE_DEFAULTS = {"decoder_heads": 16, "mask_ratio": 0.75, "normalize_patches": False}


def load_model(
    source: WeightsSource,
    *,
    grid: Grid | None = None,
    best: bool = False,
    ema: bool = False,
    quiet: bool = False,
    prefix: str | None = None,
    base: WeightsSource | None = None,
    **overrides: Any,
) -> tuple[Any, LoadReport]:
    """Builds the whole model that `source` was made for, and loads it. Any argument of its ViT can be overridden.

    That is a `VisionTransformer2D`, or a segmenter or masked autoencoder that holds one as `backbone`. With
    `num_classes` it is always the ViT alone, with a head of that size. `best` takes a run's best checkpoint.
    """
    if best:
        if not isinstance(source, str | os.PathLike):
            raise InputError("best=True chooses among a run's checkpoints: name the run's folder")
        source = best_checkpoint(source)
    weights = open_weights(source, ema=ema, num_heads=overrides.get("num_heads"), prefix=prefix, base=base)
    model, report = build_and_load(weights, grid, overrides)
    if not quiet and model.grid.rank == 0:
        print(report, flush=True)
    return model, report


def build_and_load(weights: Weights, grid: Grid | None, overrides: Mapping[str, Any]) -> tuple[Any, LoadReport]:
    """Runs `load_model` for weights that are already open."""
    require_vit(weights)
    weights = in_original_units(weights.as_result())
    add_decoder = _decoder_for(weights) if weights.extra_tensors and "num_classes" not in overrides else None
    weights, arguments = resolve_arguments(weights, overrides)
    backbone = VisionTransformer2D(grid=grid, **arguments)
    if add_decoder is None:
        return backbone, load_opened(backbone, weights, quiet=True)

    if backbone.architecture.num_frames and not weights.known_fields.get("num_frames"):
        raise InputError(f"the decoder of {weights.origin} is for images. For the ViT alone, pass num_classes=0.")
    model = add_decoder(backbone, weights)
    report = load_opened(backbone, replace(weights, extra_tensors={}), quiet=True)
    missing = load_extra_tensors(model, "backbone.", weights.extra_tensors)
    if missing:
        raise InputError(
            f"the decoder of {weights.origin} does not fit this model, at {some_of(missing, 3)}. "
            "For the ViT alone, pass num_classes=0."
        )
    parameters = report.parameters + sum(tensor.numel for tensor in weights.extra_tensors.values())
    return model, replace(report, parameters=parameters, loaded=[*report.loaded, *weights.extra_tensors])


def _decoder_for(weights: Weights) -> Callable[[VisionTransformer2D, Weights], nn.Module]:
    """Returns the function that wraps a backbone in the model of the weights' task."""
    name = weights.task["name"] if weights.task else None
    if name in ("segmentation", "pixel_regression"):
        return _segmenter
    if name == "mae":
        return _autoencoder
    classes = weights.known_fields["num_classes"]
    listing = some_of(list(weights.extra_tensors), 3)
    raise InputError(
        f"{weights.origin} holds {listing} beside its ViT, and only the Task {name} can build "
        f"that model. For the ViT alone, pass num_classes={classes} to load_model, or export with "
        f"--set model.num_classes={classes}. For all of it, give Predictor the Task's config, or build the model and "
        "call load_weights."
    )


def _segmenter(backbone: VisionTransformer2D, weights: Weights) -> nn.Module:
    assert weights.task is not None
    state = weights.task["state"]
    dpt_width = state["dpt_width"] if state.get("decoder") == "dpt" else None
    model = StandaloneSegmenter(backbone, len(weights.class_names or []), state["layers"], state["detail"], dpt_width)
    if "mean" in state:
        model.units = (state["mean"], state["deviation"])
    _shard_like_backbone(model, backbone)
    return model


def _autoencoder(backbone: VisionTransformer2D, weights: Weights) -> nn.Module:
    assert weights.task is not None
    state = _MAE_DEFAULTS | weights.task["state"]
    assumed = [f"{name}={state[name]}" for name in _MAE_DEFAULTS if name not in weights.task["state"]]
    if assumed:
        weights.notes.append(f"not recorded, and assumed for the decoder: {', '.join(assumed)}")
    size = DecoderSize(state["decoder_dim"], state["decoder_depth"], state["decoder_heads"], state["decoder_mlp_ratio"])
    if size.width % size.heads:
        raise InputError(
            f"{weights.origin} does not record its decoder's number of heads. Name the folder with its config.json, "
            "or pass num_classes=0 for the ViT alone."
        )
    visible = int(backbone.architecture.tokens.patches * (1 - state["mask_ratio"]))
    model = StandaloneAutoencoder(backbone, size, visible, state["normalize_patches"])
    _shard_like_backbone(model, backbone)
    model.fix_positions()
    return model


def _shard_like_backbone(model: nn.Module, backbone: VisionTransformer2D) -> None:
    options = Options(**backbone.options)
    build(model, backbone.grid, replace(options, bf16_weights=(), freeze_backbone=False))
