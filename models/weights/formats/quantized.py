"""Reads quantized files, by folding each layer's scales into its weight. No scale is ever dropped."""

import json
import math
import re
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...errors import InputError
from ...layers import Scheme
from ...parallel import unpack_nibbles
from ..contents import LazyTensor, Source, dtype_name

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_UNSUPPORTED_KEYS = {
    r"\.(qweight|qzeros|g_idx)$": "GPTQ or AWQ",
    r"\.(absmax|quant_map|quant_state.*|SCB)$": "bitsandbytes",
    r"\.weight_(packed|zero_point)$": "compressed-tensors",
    r"\.weight_scale_2$": "nvfp4",
    r"\.weight_scale_inv$": "block-scaled fp8",
    r"\.weight\._(data|scale)$": "quanto",
    r"_packed_params": "torch.ao",
}
_SCALE_KEY = re.compile(r"\.(scales?|zero_point|svd_up|svd_down|weight_scale|scale_weight)$")


@dataclass
class Folded:
    """The schemes that a file used, and its keys that are no longer needed."""

    schemes: set[str] = field(default_factory=set)
    unused: list[str] = field(default_factory=list)


def fold_scales(source: Source, own_scheme: str | None) -> Folded:
    """Replaces each quantized weight in `source` by the matrix that it stands for."""
    tensors = source.tensors
    folded = Folded()
    _refuse_unsupported(source)
    for layer in [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]:
        weight = tensors[f"{layer}.weight"]
        fp8_scale = tensors.pop(f"{layer}.weight_scale", None) or tensors.pop(f"{layer}.scale_weight", None)
        if fp8_scale is not None:
            weight = _decode_scaled_fp8(layer, weight, fp8_scale)
            scheme = "scaled fp8"
        elif f"{layer}.scale" in tensors:
            names = (f"{layer}.{part}" for part in ("scale", "zero_point", "svd_up", "svd_down"))
            parts = {name.rpartition(".")[2]: tensors.pop(name) for name in names if name in tensors}
            if own_scheme:
                weight = _decode_own(Scheme.parse(own_scheme), weight, parts)
                scheme = own_scheme
            else:
                weight, scheme = _decode_sdnq(layer, weight, parts)
        elif not weight.dtype.is_floating_point:
            raise InputError(f"{source.origin}: {layer}.weight is {dtype_name(weight.dtype)} and has no scale")
        else:
            continue
        tensors[f"{layer}.weight"] = weight
        folded.schemes.add(scheme)
    for name in list(tensors):
        # Input scales are for quantized activations, and these stay in floating point.
        if re.search(r"(\.(input_scale|scale_input|comfy_quant)|scaled_fp8)$", name):
            folded.unused.append(name)
            del tensors[name]
        elif _SCALE_KEY.search(name):
            raise InputError(f"{source.origin}: {name} belongs to no weight that vit2d can decode")
    return folded


def _refuse_unsupported(source: Source) -> None:
    """Refuses a scheme that the keys, the header or config.json name, unless vit2d reads it."""
    named = [
        scheme for key, scheme in _UNSUPPORTED_KEYS.items() if any(re.search(key, name) for name in source.tensors)
    ]
    declared = list(json.loads(source.header.get("_quantization_metadata", "{}")).get("layers", {}).values())
    for name, tensor in source.tensors.items():
        if name.endswith(".comfy_quant"):
            declared.append(json.loads(tensor.load().numpy().tobytes()))
    formats = [entry if isinstance(entry, str) else entry.get("format") for entry in declared]
    formats.append((source.config.get("quantization_config") or {}).get("quant_method"))
    for scheme in [*formats, *named]:
        if scheme not in (None, "sdnq", *map(dtype_name, _FP8)):
            raise InputError(f"{source.origin} is quantized with {scheme}. vit2d reads its own, SDNQ and scaled fp8.")


def _decode_scaled_fp8(layer: str, weight: LazyTensor, scale: LazyTensor) -> LazyTensor:
    per_row = bool(scale.shape) and scale.numel == scale.shape[0] == weight.shape[0]
    if not weight.dtype.is_floating_point or scale.dtype.itemsize < 2 or not (scale.numel == 1 or per_row):
        raise InputError(
            f"{layer} has {dtype_name(weight.dtype)} weights with {dtype_name(scale.dtype)} scales of shape "
            f"{list(scale.shape)}: a scheme such as mxfp8 or nvfp4, which vit2d does not read"
        )
    column = (-1, *[1] * (len(weight.shape) - 1))
    return LazyTensor(weight.shape, torch.float32, lambda: weight.load().float() * scale.load().float().view(column))


def _decode_own(scheme: Scheme, weight: LazyTensor, parts: dict[str, LazyTensor]) -> LazyTensor:
    shape = (parts["scale"].shape[0], *weight.shape[1:])

    def decode() -> Tensor:
        codes = weight.load() if weight.shape == shape else unpack_nibbles(weight.load(), shape[0])
        zero_point = parts["zero_point"].load() if "zero_point" in parts else None
        return scheme.decode(codes.flatten(1), parts["scale"].load(), zero_point).view(shape)

    return LazyTensor(shape, torch.float32, decode)


def _decode_sdnq(layer: str, weight: LazyTensor, parts: dict[str, LazyTensor]) -> tuple[LazyTensor, str]:
    """Returns the dequantized weight, and the name of its scheme."""
    scale = parts["scale"]
    # Grouped scales are [outputs, groups, 1], and a convolution's have its kernel's two dimensions after that.
    grouped = len(scale.shape) in (3, 5) and scale.shape[2] == 1
    packed = len(weight.shape) == 1
    unpacked = list(weight.shape)
    if packed:
        unpacked = list(scale.shape)
        unpacked[2 if grouped else 1] = 2 * weight.numel // scale.numel
    fits = len(unpacked) == len(scale.shape) and all(n in (1, m) for n, m in zip(scale.shape, unpacked, strict=True))
    is_uint4 = weight.dtype == torch.uint8 and "zero_point" in parts and math.prod(unpacked) == 2 * weight.numel
    if not fits or (packed and not is_uint4) or ("svd_up" in parts) != ("svd_down" in parts):
        raise InputError(
            f"{layer} uses an SDNQ scheme that vit2d does not read ({dtype_name(weight.dtype)} {list(weight.shape)} "
            f"with {', '.join(parts)}). It reads int8, uint8, fp8 and uint4."
        )
    shape = (unpacked[0], unpacked[1] * unpacked[2], *unpacked[3:]) if grouped else tuple(unpacked)

    def decode() -> Tensor:
        values = {name: part.load().float() for name, part in parts.items()}
        codes = unpack_nibbles(weight.load(), 2 * weight.numel) if packed else weight.load()
        matrix = (codes.reshape(unpacked).float() * values["scale"] + values.get("zero_point", 0)).reshape(shape)
        return matrix + (values["svd_up"] @ values["svd_down"]).view(shape) if "svd_up" in values else matrix

    return LazyTensor(shape, torch.float32, decode), f"SDNQ {'uint4' if packed else dtype_name(weight.dtype)}"
