"""Opens any source as `Weights`."""

from contextlib import suppress
from dataclasses import replace

from ..checkpoint import Description
from ..errors import InputError, some_of
from .bases import fill_from_base
from .contents import Source, Weights, dtype_name
from .detection import detect_architecture
from .formats import READERS, fold_scales, own_description, split_off_extra_tensors
from .head import drop_stale_class_names, find_head
from .sources import WeightsSource, find_backbone, open_source

_MAX_BASE_DEPTH = 8  # a base may have a base of its own


def open_weights(
    source: WeightsSource,
    *,
    ema: bool = False,
    num_heads: int | None = None,
    prefix: str | None = None,
    base: WeightsSource | None = None,
) -> Weights:
    """Opens a source, and its base if it holds only what was trained.

    `prefix` chooses among several ViTs. `base` is where the base has moved to.
    """
    weights = convert(open_source(source, ema), num_heads, prefix)
    attach_base(weights, base)
    return weights


def open_without_base(source: WeightsSource, prefix: str | None = None) -> Weights:
    """Opens a source without its base. That is enough to learn its task and its kind of input."""
    return convert(open_source(source), None, prefix)


def convert(source: Source, num_heads: int | None, prefix: str | None = None) -> Weights:
    """Returns the source's tensors under timm's names, with what is known of their model. It uses `source` up."""
    if source.has_peft_adapter:
        raise InputError(
            f"{source.folder} holds a model and PEFT's adapter for it. For the adapted model, save it after "
            f"merge_and_unload() and name that. For the base alone, name its weights file in place of the folder."
        )
    source.num_heads = num_heads
    try:
        return _convert(source, prefix)
    except InputError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{source.origin} is incomplete or malformed: {error!r}") from None


def _convert(source: Source, prefix: str | None) -> Weights:
    """Fills `Weights` step by step. vit2d's own files have a description, so nothing is searched for or detected."""
    as_saved = dict(source.tensors)
    description = own_description(source)

    # Leave only the backbone in `source.tensors`, in floating point.
    if description is None:
        extra_tensors = {}
        unrelated_keys, notes = find_backbone(source, prefix)
    else:
        _require_recorded_prefix(source, description, prefix)
        extra_tensors = split_off_extra_tensors(source, description)
        unrelated_keys = []
        notes = []
    dtypes = sorted({dtype_name(tensor.dtype) for tensor in (source.tensors or as_saved).values()})
    folded = fold_scales(source, description.architecture.quantization if description else None)

    weights = _read(source)
    if description is None:
        find_head(weights, source.wrapper_tensors)
        detect_architecture(weights, source.origin)
        _apply_transformers_config(source, weights)

    weights.origin = source.origin
    weights.location = source.location
    weights.dtypes = dtypes
    weights.as_saved = as_saved
    weights.extra_tensors |= extra_tensors
    weights.unused += folded.unused + unrelated_keys
    weights.notes += notes
    if folded.schemes:
        weights.format += f", quantized ({', '.join(sorted(folded.schemes))})"
    drop_stale_class_names(weights)
    return weights


def _read(source: Source) -> Weights:
    """Returns the result of the first reader that knows the keys."""
    for reader in READERS:
        weights = reader(source)
        if weights is not None:
            return weights
    if any(".lora_A." in name for name in source.tensors):
        raise InputError(
            f"{source.origin} holds PEFT's adapters alone. Save the model after merge_and_unload(), and name that."
        )
    raise InputError(
        f"{source.origin} is not a Vision Transformer in a layout that vit2d knows. "
        f"Its keys: {some_of(list(source.tensors), 3) or 'none'}"
    )


def _require_recorded_prefix(source: Source, description: Description, prefix: str | None) -> None:
    """Refuses a prefix other than the recorded one, since vit2d's files describe one ViT."""
    recorded = (description.backbone_prefix or "").removesuffix(".")
    if prefix is not None and prefix.removesuffix(".") != recorded:
        raise InputError(
            f"model.prefix is '{prefix}', and {source.origin} was written by vit2d, which records where its ViT is. "
            "Set model.prefix=null."
        )


def _apply_transformers_config(source: Source, weights: Weights) -> None:
    """Takes the number of heads from transformers' config.json, whatever the keys. Refuses one for another width."""
    config = source.config.get("vision_config") or source.config
    if "hidden_size" not in config or "embed_dim" not in weights.known_fields or weights.format == "open_clip":
        return
    source.require_width(config["hidden_size"], weights.known_fields["embed_dim"], "config.json")
    if "num_attention_heads" in config:
        weights.known_fields.setdefault("num_heads", config["num_attention_heads"])


def attach_base(weights: Weights, moved_to: WeightsSource | None, depth: int = 0) -> None:
    """Opens the base that `weights` name, if any, and adds the tensors that they left to it."""
    base = weights.base
    if base is None:
        return
    if depth == _MAX_BASE_DEPTH:
        raise InputError(f"{weights.origin} lies on a circle of bases, or on more than {_MAX_BASE_DEPTH}")

    def open_at(location: WeightsSource) -> Weights:
        # The fingerprint settles what the base is, whatever else its folder holds.
        source = replace(open_source(location, base.ema), has_peft_adapter=False)
        prefix = None if "vit2d" in source.header else base.prefix
        return convert(source, weights.known_fields["num_heads"], prefix)

    try:
        opened = open_at(base.location if moved_to is None else moved_to)
    except InputError as error:
        raise InputError(
            f"{weights.origin} holds only what was trained, and its base cannot be opened. "
            f"If that has moved, set model.base. {error}"
        ) from None
    next_moved_to = None
    if moved_to is not None and opened.base is None:
        # If the recorded base is still there and has a base of its own, then that is the one that moved.
        with suppress(InputError):
            recorded = open_at(base.location)
            if recorded.base is not None:
                opened = recorded
                next_moved_to = moved_to
    attach_base(opened, next_moved_to, depth + 1)
    fill_from_base(weights, opened)
