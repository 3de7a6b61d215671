"""Reads the format that `torch.save` wrote before torch 1.6. Since 2.16, torch itself opens it only by running code.

The file holds five pickles: a magic number, a version, a note on the system, the object, and the keys of its storages.
Then comes each storage, as its number of elements in eight bytes, and those elements.
"""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.serialization import MAGIC_NUMBER

_STORAGES = {
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Double": torch.float64,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_KNOWN: dict[str, Any] = {
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    **{str(dtype): dtype for dtype in _STORAGES.values()},
    "torch._utils._rebuild_tensor_v2": lambda storage, offset, size, stride, *_: storage.as_strided(
        size, stride, offset
    ),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how these pickles spell bytes
}


class _Unpickler(pickle.Unpickler):
    """Calls nothing but what is `allowed`, by name. Storages start empty, and are kept in `storages` to be filled."""

    def __init__(self, file: IO[bytes], allowed: Mapping[str, Any], max_bytes: int = 0) -> None:
        super().__init__(file, encoding="utf-8")
        self._allowed = allowed
        self._bytes_left = max_bytes
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        qualified = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if qualified not in self._allowed:
            raise pickle.UnpicklingError(f"GLOBAL {qualified} is not allowed")
        return self._allowed[qualified]

    def persistent_load(self, saved_id: Any) -> Tensor:
        _, dtype, key, _, elements, view = saved_id
        if key not in self.storages:
            self._bytes_left -= elements * dtype.itemsize
            if self._bytes_left < 0:
                raise EOFError("the storages are larger than the file")
            self.storages[key] = torch.empty(elements, dtype=dtype)
        return self.storages[key] if view is None else self.storages[key].narrow(0, *view[1:])


def load_legacy(path: Path, allowed: Mapping[str, Any]) -> Any:
    """Returns the saved object. Apart from tensors and plain containers, it may hold only what is `allowed`."""
    with path.open("rb") as file:
        if _Unpickler(file, allowed).load() != MAGIC_NUMBER:
            raise pickle.UnpicklingError("Invalid magic number")
        _Unpickler(file, {}).load()  # the version
        _Unpickler(file, {}).load()  # the system
        unpickler = _Unpickler(file, {**_KNOWN, **allowed}, path.stat().st_size)
        saved = unpickler.load()
        keys = _Unpickler(file, {}).load()
        if set(keys) != unpickler.storages.keys():
            raise EOFError("a storage is missing")
        for key in keys:
            storage = unpickler.storages[key]
            is_expected = file.read(8) == len(storage).to_bytes(8, "little")
            if not is_expected or file.readinto(storage.view(torch.uint8).numpy().data) != storage.nbytes:
                raise EOFError("a storage is cut short")
    return saved
