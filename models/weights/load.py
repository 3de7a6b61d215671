"""Streams weights into a sharded model, one tensor at a time, and gathers them back out."""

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
from .adapt import Adapted, adapt, is_adapter, merge_lora, require_same_architecture
from .arguments import require_supported
from .bases import require_unchanged_bases
from .contents import LazyTensor, Source, Weights, dtype_name
from .formats import timm_names
from .head import HEAD_KEYS, in_original_units
from .open import attach_base, convert
from .positions import adopt_interpolation
from .sources import WeightsSource, open_source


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
        ]
        lines += [f"  adapted {name}: {change}" for name, change in self.adapted.items()]
        if self.missing:
            lines.append(f"  missing: {some_of(self.missing)}")
        if self.unused:
            lines.append(f"  unused: {some_of(self.unused)}")
        lines += [f"  {note}" for note in self.notes]
        lines.append(f"  preprocessing: {self.preprocessing or 'not recorded with these weights'}")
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
    `prefix` chooses among several ViTs in the source. `base` is where the base of a frozen backbone has moved to.
    """
    world = grid_of(model).world
    if isinstance(source, Mapping) and world.any(not source):  # `full_state_dict` returns it on rank 0 alone
        source = world.on_first_rank(partial(dict, source))
    opened = open_source(source, ema)
    weights = _under_own_names(model, opened)
    if weights is None:
        weights = convert(opened, _num_heads(model), prefix)
        attach_base(weights, base)
        weights = in_original_units(weights)
    adopt_interpolation(model, weights)
    return load_opened(model, weights, strict=strict, quiet=quiet)


def _num_heads(model: nn.Module) -> int | None:
    for module in model.modules():
        if isinstance(module, ViTSelfAttention2D):
            return module.dim // module.head_dim
    return None


def _under_own_names(model: nn.Module, source: Source) -> Weights | None:
    """Returns the source unconverted, if the model is the user's own and has most of its keys.

    Such a state dict comes from `full_state_dict`, and follows no published format.
    """
    shapes = _state_dict_shapes(model)
    is_vit = "blocks.0.attn.qkv.weight" in shapes and "patch_embed.proj.weight" in shapes
    if is_vit or 2 * len(shapes.keys() & source.as_saved.keys()) <= len(source.as_saved):
        return None
    dtypes = sorted({dtype_name(tensor.dtype) for tensor in source.as_saved.values()})
    return Weights("the model's own names", source.as_saved, dtypes=dtypes, origin=source.origin)


def load_opened(model: nn.Module, weights: Weights, *, strict: bool = True, quiet: bool = False) -> LoadReport:
    """Runs `load_weights` for weights that are already open. A refusal leaves the model's tensors as they were."""
    require_unchanged_bases(weights, grid_of(model).world)
    if strict:
        require_supported(weights)
    adapted = Adapted(weights.tensors)
    preprocessing = weights.preprocessing
    if isinstance(model, VisionTransformer2D):
        preprocessing = preprocessing and preprocessing.for_channels(model.architecture.in_chans)
        require_same_architecture(weights, model.architecture, strict)
        adapted = adapt(weights, model.architecture)
    missing, unexpected = check_keys(weights.origin, expected_shapes(model, adapted), adapted.tensors, strict)
    _write_tensors(model, adapted)

    shapes = _state_dict_shapes(model)
    head_is_replaced = adapted.changes.keys() & HEAD_KEYS or adapted.dropped_head
    # Without a head, the class names are a decoder's, and no decoder is loaded here.
    keeps_class_names = not head_is_replaced and ("head.weight" in shapes or not weights.extra_tensors)
    dropped = [name for name in adapted.dropped_head if name not in adapted.changes]
    report = LoadReport(
        weights.origin,
        weights.format,
        weights.parameters,
        weights.dtypes,
        loaded=[name for name in shapes if name in adapted.tensors and name not in adapted.changes],
        adapted=adapted.changes,
        missing=missing,
        unused=[*weights.unused, *unexpected, *dropped, *adapted.unused, *weights.extra_tensors],
        preprocessing=preprocessing,
        class_names=weights.class_names if keeps_class_names else None,
        notes=weights.notes + _adopt_eps(model, weights.known_fields.get("norm_eps")),
    )
    if not quiet and grid_of(model).rank == 0:
        print(report, flush=True)
    return report


def _write_tensors(model: nn.Module, adapted: Adapted) -> None:
    """Writes this rank's shard of each tensor, and initialises the parameters that start afresh."""
    model_slots = state_dict_slots(model)
    for slot in model_slots:
        if slot.declaration is None and slot.grid.rows > 1 and local(slot.parameter) is slot.parameter:
            raise InputError(f"{slot.name} is not on the grid: call grid.shard(model) before loading weights")
    for group in fsdp_groups(model):
        group.release()
    for slot in model_slots:
        keys = [holder.name for holder in slot.holders if holder.name in adapted.tensors]
        if keys:
            write_slot(slot, adapted.tensors[keys[0]].load())
        elif slot.name in adapted.changes or is_adapter(slot.name):
            initialise(slot)
    for name, buffer in saved_buffers(model).items():
        if name in adapted.tensors:
            buffer.detach().copy_(adapted.tensors[name].load())


def _adopt_eps(model: nn.Module, eps: float | None) -> list[str]:
    """Gives the model's norms the weights' eps. Returns a note if that changes any."""
    norms = [layer for layer in model.modules() if isinstance(layer, Norm) and layer.eps != eps]
    if eps is None or not norms:
        return []
    for norm in norms:
        norm.eps = eps
    if isinstance(model, VisionTransformer2D):
        model.architecture = replace(model.architecture, norm_eps=eps)
    return [f"the norms now use the weights' eps, {eps:g}"]


def load_extra_tensors(model: nn.Module, backbone_prefix: str | None, tensors: Mapping[str, LazyTensor]) -> list[str]:
    """Loads the tensors outside the backbone, such as a decoder's, that fit by name and shape.

    Returns the keys that the model still lacks.
    """
    targets: dict[str, Slot | Tensor] = {slot.name: slot for slot in slots(model)} | saved_buffers(model)
    missing = []
    for name, target in targets.items():
        if backbone_prefix is not None and name.startswith(backbone_prefix):
            continue
        shape = target.layout.shape if isinstance(target, Slot) else tuple(target.shape)
        if name not in tensors:
            missing.append(name)
        elif tensors[name].shape != shape:
            # The model has already computed its fixed positions for its own image size.
            if not _is_fixed_positions(target):
                missing.append(name)
        elif isinstance(target, Slot):
            target.write(tensors[name].load())
        else:
            target.detach().copy_(tensors[name].load())
    return missing


def _is_fixed_positions(target: Slot | Tensor) -> bool:
    return isinstance(target, Slot) and target.attribute == "pos_embed" and not target.parameter.requires_grad


def _state_dict_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Returns the unsharded shape of each parameter and saved buffer, under each of its names."""
    shapes = {holder.name: slot.layout.shape for slot in state_dict_slots(model) for holder in slot.holders}
    return shapes | {name: tuple(buffer.shape) for name, buffer in saved_buffers(model).items()}


def expected_shapes(model: nn.Module, adapted: Adapted) -> dict[str, tuple[int, ...]]:
    """Returns the shapes that the weights must supply. A head for other classes and new adapters start afresh."""
    expected = {
        name: shape
        for name, shape in _state_dict_shapes(model).items()
        if name in adapted.tensors or not (name in adapted.changes or is_adapter(name))
    }
    # One name is enough for a tied parameter: safetensors files keep only one.
    for slot in state_dict_slots(model):
        names = {holder.name for holder in slot.holders}
        if names & adapted.tensors.keys():
            for name in names - adapted.tensors.keys():
                del expected[name]
    return expected


def check_keys(
    origin: str, expected: dict[str, tuple[int, ...]], tensors: dict[str, LazyTensor], strict: bool = True
) -> tuple[list[str], list[str]]:
    """Returns the missing and the unexpected keys. Refuses a wrong shape, and if `strict` any such key."""
    missing = [name for name in expected if name not in tensors]
    unexpected = [name for name in tensors if name not in expected]
    for name in sorted(expected.keys() & tensors.keys()):
        if tensors[name].shape != expected[name]:
            raise InputError(
                f"{origin} does not fit the model: {name} has the shape {list(tensors[name].shape)} there "
                f"and {list(expected[name])} here"
            )
    if not strict:
        return missing, unexpected
    if {"norm.weight", "fc_norm.weight"} <= {*missing, *unexpected}:
        place = "before" if "norm.weight" in unexpected else "after"
        fc_norm = "false" if place == "before" else "true"
        raise InputError(
            f"{origin} has its last norm {place} pooling, and the model does not. To keep it there, set "
            f"model.fc_norm={fc_norm}. With model.strict=false the model gets a new norm."
        )
    complaints = []
    if missing:
        complaints.append(f"lacks {some_of(missing)}")
    if unexpected:
        complaints.append(f"has weights with no place in the model: {some_of(unexpected)}")
    if complaints:
        raise InputError(
            f"{origin} {' and '.join(complaints)}. With strict=False or model.strict=false the rest would load, "
            "but the model would not compute what its source did."
        )
    return missing, unexpected


def full_state_dict(model: nn.Module, *, merge: bool = True, mask_token: bool = False) -> dict[str, Tensor]:
    """Returns the whole weights on rank 0's CPU, with timm's names and shapes, and {} elsewhere. Every rank calls this.

    It has rank 0's buffers, and a copy of a tied parameter under each of its names. LoRA's adapters are merged
    into the weights, or without `merge` kept as keys of their own. `mask_token` keeps a ViT's, which timm's lack.
    """
    state = {}
    is_first_rank = grid_of(model).rank == 0
    for slot in state_dict_slots(model):
        tensor = read_slot(slot)
        if is_first_rank:
            state[slot.name] = tensor
            state |= {holder.name: tensor.clone() for holder in slot.holders[1:]}
    if not is_first_rank:
        return {}
    state |= {name: buffer.detach().to("cpu", copy=True) for name, buffer in saved_buffers(model).items()}
    for path, module in model.named_modules():
        if merge and isinstance(module, Adapter):
            name = path.removesuffix("lora") + "weight"
            state[name] = merge_lora(state[name], state.pop(f"{path}.A"), state.pop(f"{path}.B"), module.scale)
    if isinstance(model, VisionTransformer2D):
        return timm_names(model.architecture, state, mask_token)
    return state


def state_dict_slots(model: nn.Module) -> list[Slot]:
    """Returns the parameters that have a key in timm's state dict. Quantization's scales count as part of a weight."""
    return [
        slot for slot in slots(model) if not isinstance(slot.owner, SplitLinear) or slot.attribute in ("weight", "bias")
    ]


def read_slot(slot: Slot) -> Tensor:
    """Gathers a parameter, and dequantizes it if it is a quantized weight."""
    layer = slot.owner
    if not isinstance(layer, SplitLinear) or layer.scheme is None or slot.attribute != "weight":
        return slot.read()
    parts = {part.attribute: part.read() for part in slots(layer) if part.attribute != "bias"}
    weight = layer.scheme.decode(parts["weight"].flatten(1), parts["scale"], parts.get("zero_point"))
    return weight.view(slot.layout.shape)


def write_slot(slot: Slot, tensor: Tensor) -> None:
    """Writes this rank's shard of a whole tensor, and quantizes it first if the parameter is a quantized weight."""
    layer = slot.owner
    if not isinstance(layer, SplitLinear) or layer.scheme is None or slot.attribute != "weight":
        slot.write(tensor)
        return
    with torch.no_grad():
        parts = layer.scheme.encode(tensor)
    for part in slots(layer):
        if part.attribute in parts:
            part.write(parts[part.attribute])
