"""Streaming weights into a partitioned model, one tensor at a time, and back out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import InputError, some_of
from ..layers import Adapter, Norm, SplitLinear, ViTSelfAttention2D
from ..parallel import Slot, fsdp_groups, grid_of, initialise, local, saved_buffers, slots
from ..preprocessing import Preprocessing
from ..vit import VisionTransformer2D
from .adapt import HEAD, Fitted, fit, refuse_other_architecture
from .adapters import is_adapter, merged
from .bases import require_unchanged_bases
from .contents import LazyTensor, Source, Weights, dtype_name
from .formats import timm_names
from .open import convert, refuse_obstacles, with_base
from .positions import adopt_interpolation
from .sources import WeightsSource, locate
from .units import in_own_units


@dataclass(frozen=True)
class LoadReport:
    """What `load_weights` did. Keys have timm's names; `adapted` says what happened to each."""

    source: str
    format: str
    parameters: int
    dtypes: list[str]
    loaded: list[str]
    adapted: dict[str, str]
    missing: list[str]
    unused: list[str]
    preprocessing: Preprocessing | None = None
    class_names: list[str] | None = None
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"Loaded {self.source}: {self.format}, {self.parameters:,} parameters, {', '.join(self.dtypes)}",
            f"  {len(self.loaded)} keys loaded, {len(self.adapted)} adapted, "
            f"{len(self.missing)} missing, {len(self.unused)} unused",
            *(f"  adapted {name}: {change}" for name, change in self.adapted.items()),
            *(
                f"  {label}: {some_of(keys)}"
                for label, keys in [("missing", self.missing), ("unused", self.unused)]
                if keys
            ),
            *(f"  {note}" for note in self.notes),
            f"  preprocessing: {self.preprocessing or 'not recorded with these weights'}",
        ]
        return "\n".join(lines)


def load_weights(
    model: nn.Module,
    source: WeightsSource,
    *,
    strict: bool = True,
    ema: bool = False,
    quiet: bool = False,
    prefix: str | None = None,
    base: WeightsSource | None = None,
) -> LoadReport:
    """Loads a state dict, file, folder, run, Hugging Face id or timm name. Every rank calls this with the same source.

    Values are cast to the model's dtype. With `strict=False`, missing and unexplained keys are only reported.
    `ema` takes the source's averaged weights. Rank 0 prints the report unless `quiet`.
    `prefix` chooses among several ViTs in the source. `base` is where the base of a frozen body has moved to.
    """
    world = grid_of(model).world
    if isinstance(source, Mapping) and world.any(not source):  # as `full_state_dict` leaves it: on rank 0 alone
        source = world.on_first_rank(partial(dict, source))
    heads = next((m.dim // m.head_dim for m in model.modules() if isinstance(m, ViTSelfAttention2D)), None)
    found = locate(source, ema)
    weights = _under_own_names(model, found) or in_own_units(with_base(convert(found, heads, prefix), base))
    adopt_interpolation(model, weights)
    return load_opened(model, weights, strict=strict, quiet=quiet)


def _under_own_names(model: nn.Module, found: Source) -> Weights | None:
    """For what `full_state_dict` gave for a model of the user's own, which follows no published format."""
    shapes = _shapes(model)
    is_a_vit = "blocks.0.attn.qkv.weight" in shapes and "patch_embed.proj.weight" in shapes
    if is_a_vit or 2 * len(shapes.keys() & found.as_saved.keys()) <= len(found.as_saved):
        return None
    dtypes = sorted({dtype_name(tensor.dtype) for tensor in found.as_saved.values()})
    return Weights("the model's own names", found.as_saved, dtypes=dtypes, origin=found.origin)


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Of all that a state dict holds."""
    shapes = {holder.name: slot.layout.shape for slot in timm_slots(model) for holder in slot.holders}
    return shapes | {name: tuple(buffer.shape) for name, buffer in saved_buffers(model).items()}


def load_opened(model: nn.Module, weights: Weights, *, strict: bool = True, quiet: bool = False) -> LoadReport:
    require_unchanged_bases(weights, grid_of(model).world)
    if strict:
        refuse_obstacles(weights)
    fitted, preprocessing = Fitted(weights.tensors), weights.preprocessing
    if isinstance(model, VisionTransformer2D):
        preprocessing = preprocessing and preprocessing.for_channels(model.architecture.in_chans)
        refuse_other_architecture(weights, model.architecture, strict)
        fitted = fit(weights, model.architecture)
    shapes = _shapes(model)
    wanted = wanted_shapes(model, fitted)
    # One name is enough for a tied parameter: safetensors files keep only one.
    held_as = {slot: [h.name for h in slot.holders if h.name in fitted.tensors] for slot in timm_slots(model)}
    for slot, names in held_as.items():
        for holder in slot.holders:
            if names and holder.name not in names:
                del wanted[holder.name]
    missing, unexplained = check_fit(weights.origin, wanted, fitted.tensors, strict)

    for slot in held_as:
        if slot.declaration is None and slot.grid.rows > 1 and local(slot.parameter) is slot.parameter:
            raise InputError(f"{slot.name} is not on the grid: call grid.shard(model) before loading weights")
    for unit in fsdp_groups(model):
        unit.release()
    for slot, names in held_as.items():
        if names:
            write(slot, fitted.tensors[names[0]].load())
        elif slot.name in fitted.changes or is_adapter(slot.name):
            initialise(slot)
    for name, buffer in saved_buffers(model).items():
        if name in fitted.tensors:
            buffer.detach().copy_(fitted.tensors[name].load())
    head_kept = (
        not fitted.changes.keys() & HEAD and not fitted.left_out and ("head.weight" in shapes or not weights.beside)
    )
    dropped = [name for name in fitted.left_out if name not in fitted.changes]
    report = LoadReport(
        weights.origin,
        weights.format,
        weights.parameters,
        weights.dtypes,
        loaded=[name for name in shapes if name in fitted.tensors and name not in fitted.changes],
        adapted=fitted.changes,
        missing=missing,
        unused=[*weights.unused, *unexplained, *dropped, *fitted.unused, *weights.beside],
        preprocessing=preprocessing,
        class_names=weights.class_names if head_kept else None,
        notes=weights.notes + _adopt_eps(model, weights.facts.get("norm_eps")),
    )
    if not quiet and grid_of(model).rank == 0:
        print(report, flush=True)
    return report


def wanted_shapes(model: nn.Module, fitted: Fitted) -> dict[str, tuple[int, ...]]:
    """All but what starts afresh: a head for other classes, and adapters."""
    return {
        name: shape
        for name, shape in _shapes(model).items()
        if name in fitted.tensors or not (name in fitted.changes or is_adapter(name))
    }


def full_state_dict(model: nn.Module, *, merge: bool = True, mask_token: bool = False) -> dict[str, Tensor]:
    """On rank 0, the whole weights on the CPU with timm's names and shapes; elsewhere {}. Every rank calls this.

    It has rank 0's buffers, and a copy of a tied parameter under each of its names. LoRA's adapters are merged
    into the weights, or without `merge` kept beside them. `mask_token` keeps a ViT's, which timm's models lack.
    """
    state, is_first = {}, grid_of(model).rank == 0
    for slot in timm_slots(model):
        tensor = read(slot)
        if is_first:
            state[slot.name] = tensor
            state |= {holder.name: tensor.clone() for holder in slot.holders[1:]}
    if is_first:
        state |= {name: buffer.detach().to("cpu", copy=True) for name, buffer in saved_buffers(model).items()}
    for path, adapter in model.named_modules():
        if merge and is_first and isinstance(adapter, Adapter):
            name, a, b = path.removesuffix("lora") + "weight", state.pop(f"{path}.A"), state.pop(f"{path}.B")
            state[name] = merged(state[name], a, b, adapter.scale)
    return timm_names(model.architecture, state, mask_token) if isinstance(model, VisionTransformer2D) else state


def timm_slots(model: nn.Module) -> list[Slot]:
    """The parameters that timm has too. A quantized layer's scales count as part of its weight."""
    return [s for s in slots(model) if not isinstance(s.owner, SplitLinear) or s.attribute in ("weight", "bias")]


def read(slot: Slot) -> Tensor:
    layer = slot.owner
    if not isinstance(layer, SplitLinear) or layer.scheme is None or slot.attribute != "weight":
        return slot.read()
    parts = {part.attribute: part.read() for part in slots(layer) if part.attribute != "bias"}
    return layer.scheme.decode(parts.pop("weight").flatten(1), parts["scale"], parts.get("zero_point")).view(
        slot.layout.shape
    )


def write(slot: Slot, tensor: Tensor) -> None:
    layer = slot.owner
    if not isinstance(layer, SplitLinear) or layer.scheme is None or slot.attribute != "weight":
        slot.write(tensor)
        return
    with torch.no_grad():
        parts = layer.scheme.encode(tensor)
    for part in slots(layer):
        if part.attribute in parts:
            part.write(parts[part.attribute])


def check_fit(
    origin: str, targets: dict[str, tuple[int, ...]], tensors: dict[str, LazyTensor], strict: bool = True
) -> tuple[list[str], list[str]]:
    """Refuses before anything is written. Returns the missing and the unexplained keys."""
    missing = [name for name in targets if name not in tensors]
    unexplained = [name for name in tensors if name not in targets]
    for name in sorted(targets.keys() & tensors.keys()):
        if tensors[name].shape != targets[name]:
            raise InputError(
                f"{origin} does not fit the model: {name} has the shape {list(tensors[name].shape)} there "
                f"and {list(targets[name])} here"
            )
    complaints = [f"lacks {some_of(missing)}"] if missing else []
    complaints += [f"has weights with no place in the model: {some_of(unexplained)}"] if unexplained else []
    if strict and {"norm.weight", "fc_norm.weight"} <= {*missing, *unexplained}:
        place, value = ("before", "false") if "norm.weight" in unexplained else ("after", "true")
        raise InputError(
            f"{origin} has its last norm {place} pooling, and the model does not. To keep it there, set "
            f"model.fc_norm={value}. With model.strict=false the model gets a new norm."
        )
    if complaints and strict:
        raise InputError(
            f"{origin} {' and '.join(complaints)}. With strict=False or model.strict=false the rest would load, "
            "but the model would not compute what its source did."
        )
    return missing, unexplained


def _adopt_eps(model: nn.Module, eps: float | None) -> list[str]:
    norms = [layer for layer in model.modules() if isinstance(layer, Norm) and layer.eps != eps]
    if eps is None or not norms:
        return []
    for norm in norms:
        norm.eps = eps
    if isinstance(model, VisionTransformer2D):
        model.architecture = replace(model.architecture, norm_eps=eps)
    return [f"the norms now use the weights' eps, {eps:g}"]
