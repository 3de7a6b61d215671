"""Opens safetensors and PyTorch files, whole or in parts, without running code from them."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...errors import InputError
from ..contents import LazyTensor, Source
from .pickles import unpickle_tensors

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")
_STATE_DICT_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net", "weights")
_EMA_STATE_DICT_KEYS = ("state_dict_ema", "model_ema", "ema")
EMA_KEY = re.compile(r"(^|[._])ema[._]")
RANK_FILE = re.compile(r"epoch(\d+)-tp(\d+)-pp(\d+)\.pt")  # ColossalAI's
_RANK_FILE_PREFIXES = re.compile(r"^((module|model|backbone|net)\.)+")
_MAX_DEPTH = 3  # dicts within dicts
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in a JSON file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return content


def open_file(path: Path, ema: bool = False) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Returns a file's tensors and header. Its first bytes decide the format, not its name."""
    if not path.is_file():
        raise InputError(f"{path} is missing")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise InputError(f"{path} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights: run git lfs pull")
    if start[8:9] == b"{":
        tensors, header = _open_safetensors(path)
        if ema:
            tensors = _ema_tensors(tensors, str(path))
        return tensors, header
    if start.startswith((b"PK", b"\x80")):
        return unwrap(unpickle_tensors(path), str(path), ema), {}
    raise InputError(f"{path} is neither a safetensors nor a PyTorch file")


def open_index(index: Path) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Returns the tensors of all files that an index such as model.safetensors.index.json lists."""
    tensors: dict[str, LazyTensor] = {}
    header: dict[str, str] = {}
    names = read_json(index).get("weight_map")
    if not names:
        raise InputError(f"{index} is not an index of weight files: it has no weight_map")
    for name in sorted(set(names.values())):
        more_tensors, more_header = open_file(index.parent / Path(name).name)
        tensors |= more_tensors
        header |= more_header
    return tensors, header


def open_rank_files(path: Path, ema: bool) -> Source:
    """Opens a ColossalAI checkpoint, given the file of any rank of its q x q grid. Tensors are named `rank/key`."""
    epoch = path.name.partition("-")[0]
    matches = (RANK_FILE.fullmatch(file.name) for file in path.parent.glob(f"{epoch}-*"))
    names = [match for match in matches if match]
    if any(int(name[3]) for name in names):
        raise InputError(f"{path.parent} holds a ColossalAI checkpoint in pipeline stages, which vit2d cannot join")
    side = math.isqrt(max(int(name[2]) for name in names)) + 1
    tensors: dict[str, LazyTensor] = {}
    for rank in range(side * side):
        shard, _ = open_file(path.with_name(f"{epoch}-tp{rank}-pp0.pt"), ema)
        tensors |= {f"{rank}/{_RANK_FILE_PREFIXES.sub('', name)}": tensor for name, tensor in shard.items()}
    return Source(str(path.with_name(f"{epoch}-tp*-pp0.pt")), tensors)


def unwrap(content: Any, origin: str, ema: bool = False) -> dict[str, LazyTensor]:
    """Returns the tensors of a state dict, which a training script may have put inside another dict."""
    if not isinstance(content, Mapping):
        raise InputError(f"{origin} holds a {type(content).__name__}, not a state dict")
    for key in _EMA_STATE_DICT_KEYS if ema else _STATE_DICT_KEYS:
        if isinstance(content.get(key), Mapping):
            return unwrap(content[key], origin)
    tensors = dict(_flattened(content, _MAX_DEPTH))
    return _ema_tensors(tensors, origin) if ema else tensors


def _flattened(content: Mapping[Any, Any], depth: int) -> Iterator[tuple[str, LazyTensor]]:
    """Yields the tensors of nested dicts under dotted names. It skips an optimizer's state, which is under numbers."""
    for name, value in content.items():
        if isinstance(value, Tensor):
            yield str(name), LazyTensor.of(value)
        elif isinstance(value, Mapping) and isinstance(name, str) and depth:
            yield from ((f"{name}.{inner}", tensor) for inner, tensor in _flattened(value, depth - 1))


def _ema_tensors(tensors: dict[str, LazyTensor], origin: str) -> dict[str, LazyTensor]:
    averaged = {name: tensor for name, tensor in tensors.items() if EMA_KEY.search(name)}
    if not averaged:
        raise InputError(f"{origin} holds no EMA weights")
    return averaged


def _open_safetensors(path: Path) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    def load(name: str) -> Tensor:
        # Each tensor gets a mapping of its own, so that its pages leave this process with it.
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    tensors = {}
    try:
        with safe_open(path, "pt") as file:
            for name in list(file.keys()):
                entry = file.get_slice(name)
                if entry.get_dtype() not in _DTYPES:
                    raise InputError(f"{path}: {name} has the dtype {entry.get_dtype()}, which vit2d cannot read")
                tensors[name] = LazyTensor(tuple(entry.get_shape()), _DTYPES[entry.get_dtype()], partial(load, name))
            return tensors, file.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"{path} is cut short or damaged ({error})") from None
