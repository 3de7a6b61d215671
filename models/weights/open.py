"""Opening any source as tensors under the model's own names."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..architecture import Architecture
from ..errors import InputError, some_of
from .arguments import NORMALISATIONS, published_heads
from .bases import put_on_base
from .contents import Description, Source, Weights, dtype_name
from .detection import complete
from .formats import READERS
from .formats.own import own_description, set_backbone_apart
from .formats.quantized import fold_scales
from .heads import settle_head
from .positions import find_position_grid
from .sources import WeightsSource, find_vit, locate

_MOST_BASES = 8  # each on the next


def open_weights(
    source: WeightsSource,
    *,
    ema: bool = False,
    num_heads: int | None = None,
    prefix: str | None = None,
    base: WeightsSource | None = None,
) -> Weights:
    """`prefix` chooses among several ViTs. `base` is where the base of a frozen body has moved to."""
    return with_base(convert(locate(source, ema), num_heads, prefix), base)


def recorded_with(source: WeightsSource, prefix: str | None = None) -> Weights:
    """To learn their task and kind of input. Their base is not opened."""
    return convert(locate(source), None, prefix)


def with_base(weights: Weights, moved_to: WeightsSource | None, depth: int = 0) -> Weights:
    if weights.base is None:
        return weights
    if depth == _MOST_BASES:
        raise InputError(f"{weights.origin} lies on a circle of bases, or on more than {_MOST_BASES}")
    base, heads = weights.base, weights.facts["num_heads"]

    def open_at(source: WeightsSource) -> Weights:
        # The fingerprint settles what the base is, whatever else its folder holds.
        found = replace(locate(source, base.ema), has_peft_adapter=False)
        return convert(found, heads, None if "vit2d" in found.header else base.prefix)

    try:
        opened = open_at(base.location if moved_to is None else moved_to)
    except InputError as error:
        raise InputError(
            f"{weights.origin} holds only what was trained, and its base cannot be opened. "
            f"If that has moved, set model.base. {error}"
        ) from None
    further_down = None
    if moved_to is not None and opened.base is None:
        with suppress(InputError):
            if (in_place := open_at(base.location)).base is not None:  # so it is that run's base which has moved
                opened, further_down = in_place, moved_to
    put_on_base(weights, with_base(opened, further_down, depth + 1))
    return weights


def convert(found: Source, num_heads: int | None, prefix: str | None = None) -> Weights:
    found.num_heads, as_saved = num_heads, dict(found.tensors)
    if found.has_peft_adapter:
        raise InputError(
            f"{found.folder} holds a model and PEFT's adapter for it. For the adapted model, save it after "
            f"merge_and_unload() and name that. For the base alone, name its weights file in place of the folder."
        )
    try:
        own = own_description(found)
        if own is not None and prefix is not None:
            _require_own_prefix(found, own, prefix)
        beside = set_backbone_apart(found, own)
        elsewhere, notes = ([], []) if own else find_vit(found, prefix)
        dtypes = sorted({dtype_name(tensor.dtype) for tensor in (found.tensors or as_saved).values()})
        folded = fold_scales(found, own.architecture.quantization if own else None)
        weights = next((weights for read in READERS if (weights := read(found)) is not None), None)
        if weights is None:
            raise InputError(_not_known(found))
        weights.origin = found.origin
        if own is None:
            settle_head(weights, found.around)
            complete(weights)
            _check_config(found, weights)
    except InputError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{found.origin} is incomplete or malformed: {error!r}") from None
    weights.dtypes, weights.as_saved, weights.location = dtypes, as_saved, found.location
    weights.unused += folded.unused + elsewhere
    weights.notes += notes
    weights.beside |= beside
    if folded.schemes:
        weights.format += f", quantized ({', '.join(sorted(folded.schemes))})"
    if len(weights.class_names or []) != weights.facts["num_classes"] and not weights.beside:
        weights.class_names = None
    return weights


def _require_own_prefix(found: Source, own: Description, prefix: str) -> None:
    """vit2d's files describe one ViT, so no other can be chosen."""
    recorded = (own.backbone_prefix or "").removesuffix(".")
    if prefix.removesuffix(".") != recorded:
        raise InputError(
            f"model.prefix is '{prefix}', and {found.origin} was written by vit2d, which records where its ViT is. "
            "Set model.prefix=null."
        )


def _check_config(found: Source, weights: Weights) -> None:
    """Refuses a config.json of transformers that is for another model. Its heads count under any spelling of keys."""
    config = found.config.get("vision_config") or found.config
    if "hidden_size" not in config or "embed_dim" not in weights.facts or weights.format == "open_clip":
        return
    found.require_width(config["hidden_size"], weights.facts["embed_dim"], "config.json")
    if "num_attention_heads" in config:
        weights.facts.setdefault("num_heads", config["num_attention_heads"])


def _not_known(found: Source) -> str:
    if any(".lora_A." in name for name in found.tensors):
        return f"{found.origin} holds PEFT's adapters alone. Save the model after merge_and_unload(), and name that."
    return (
        f"{found.origin} is not a Vision Transformer in a layout that vit2d knows. "
        f"Its keys: {some_of(list(found.tensors), 3) or 'none'}"
    )


def require_vit(weights: Weights) -> None:
    if weights.backbone_prefix is None:
        raise InputError(
            f"{weights.origin} is of a Task's own model, with no ViT in it. `load_weights` can fill that model."
        )


def refuse_obstacles(weights: Weights) -> None:
    if weights.obstacles:
        raise InputError(f"{weights.origin} has {' and '.join(weights.obstacles)}, which vit2d's models do not")


def require_settled(weights: Weights, given: Mapping[str, Any]) -> None:
    for name, reason in weights.unsettled.items():
        if name not in given and not (name == "rope_type" and "pos_embed" in given):
            raise InputError(f"{weights.origin} does not record its {name}: {reason}.")


def require_preprocessing(weights: Weights) -> None:
    """Refuses weights that do not tell how their pixels were normalised."""
    if weights.preprocessing is None:
        choices = [
            f"  {users}: --set 'data.mean={mean}' --set 'data.std={std}'"
            for users, (mean, std) in NORMALISATIONS.items()
        ]
        reason = f"{weights.origin} does not record how to normalise pixels, and published models differ. Set one:"
        raise InputError("\n".join([reason, *choices]))


def arguments_for(weights: Weights, overrides: Mapping[str, Any], strict: bool = True) -> dict[str, Any]:
    """The arguments of the model that the weights were made for, with `overrides` on top."""
    if weights.position_grid is None and "img_size" in overrides:  # their number alone did not tell
        find_position_grid(weights, overrides["img_size"])
    arguments = {**weights.assumed, **weights.facts, **overrides}
    if strict:
        refuse_obstacles(weights)
    require_settled(weights, overrides)
    for needed in ("embed_dim", "img_size"):
        if needed not in arguments:
            raise InputError(f"{weights.origin} does not show its {needed}: set model.{needed}")
    if "num_heads" not in arguments:
        arguments["num_heads"] = heads = _settled_heads(weights)
        weights.notes.append(f"it does not record its number of heads: published models with its keys have {heads}")
    open_fields = dict.fromkeys([*weights.assumed, "act_layer", "norm_eps", "rope_type"])
    assumed = [
        f"{name}={arguments.get(name, getattr(Architecture, name))}"
        for name in open_fields
        if name not in weights.facts and name not in overrides
    ]
    if assumed:
        weights.notes.append(f"not recorded, and assumed unless the model section sets them: {', '.join(assumed)}")
    return arguments


def _settled_heads(weights: Weights) -> int:
    """Returns the number of heads, if all published models with these keys agree on it."""
    choices = published_heads(weights.facts) if "embed_dim" in weights.facts else []
    if len(choices) == 1:
        return choices[0]
    start = f"{weights.origin} does not record its number of heads"
    if not choices:
        raise InputError(f"{start}: set model.num_heads")
    lines = " or ".join(f"model.num_heads={heads}" for heads in choices)
    raise InputError(f"{start}, and published models with its keys differ: set {lines}")
