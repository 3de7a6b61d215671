"""Resolves what a user names (a state dict, file, folder, run, hub id or timm name), and opens it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm

from ...checkpoint import MANIFEST, METADATA, Checkpoint, result_checkpoint
from ...errors import InputError, some_of
from ..contents import Source
from .checkpoints import open_checkpoint
from .files import RANK_FILE, SUFFIXES, open_file, open_index, open_rank_files, read_json, unwrap
from .hub import download


@dataclass(frozen=True)
class Found:
    """What a name stood for at one moment. A live run's last checkpoint changes, and so does a branch on the hub."""

    name: str
    path: Path
    location: str  # opens it again from any working directory
    is_from_hub: bool = False


WeightsSource = Mapping[str, Any] | str | os.PathLike[str] | Found
# In the order in which transformers and open_clip look for them.
_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.bin",
)


def open_source(source: WeightsSource, ema: bool = False) -> Source:
    """Returns the source's tensors, or with `ema` its averaged ones, and the settings that go with them."""
    if isinstance(source, Mapping):
        tensors = unwrap(source, "the state dict", ema)
        return Source("the state dict", dict(tensors), as_saved=tensors)
    found = source if isinstance(source, Found) else find(source)
    path = found.path
    if found.is_from_hub and not path.exists():  # another node may have a cache of its own
        path = find(found.location).path
    opened = _open_path(path, ema)
    opened.location = found.location
    if found.is_from_hub:
        opened.origin = found.name
    return opened


def find(source: str | os.PathLike[str]) -> Found:
    """Returns the path that a name stands for. Downloads the weights if need be."""
    name = str(source)
    path = Path(source).expanduser()
    if not path.exists():
        repository, revision = _hub_id(name)
        folder = download(name, repository, revision)
        # A snapshot's folder is named after its commit.
        return Found(name, folder, f"hf-hub:{repository}@{folder.name}", is_from_hub=True)
    checkpoint = result_checkpoint(path / "checkpoints" if (path / "checkpoints").is_dir() else path)
    return Found(name, checkpoint or path, str(path.absolute()))


def _open_path(path: Path, ema: bool) -> Source:
    has_adapter = (path / "adapter_config.json").is_file()
    if path.is_dir():
        if (path / MANIFEST).exists() or (path / METADATA).exists():
            return open_checkpoint(Checkpoint.open(path), ema)
        if ema and (path / "model_ema.safetensors").exists():
            return _open_path(path / "model_ema.safetensors", ema=False)
        path = _weights_file(path)
    if RANK_FILE.fullmatch(path.name):
        return open_rank_files(path, ema)
    if re.search(r"-\d+-of-\d+\.\w+$", path.name):
        path = next(path.parent.glob(f"*{path.suffix}.index.json"), path)
    tensors, header = open_index(path) if path.name.endswith(".index.json") else open_file(path, ema)
    source = Source(str(path), dict(tensors), header, folder=path.parent, as_saved=tensors)
    source.has_peft_adapter = has_adapter and not path.name.startswith("adapter_model.")
    if _settings_apply_to(path):
        source.config = read_json(path.parent / "config.json")
        source.open_clip_config = read_json(path.parent / "open_clip_config.json")
        nested = read_json(path.parent / "processor_config.json").get("image_processor")  # transformers prefers it
        source.processor = nested or read_json(path.parent / "preprocessor_config.json")
    return source


def _settings_apply_to(path: Path) -> bool:
    """Returns whether the folder's settings are for this file. They describe the one that their library loads."""
    usual = [name for name in _USUAL_NAMES if (path.parent / name).exists()]
    stem = path.name.partition(".")[0]  # also of a variant, such as model.fp16.safetensors
    return not usual or any(name.startswith(f"{stem}.") for name in _USUAL_NAMES)


def _weights_file(folder: Path) -> Path:
    """Returns the one file that stands for a folder."""
    for name in _USUAL_NAMES:
        if (folder / name).exists():
            return folder / name
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES)
    files = [path for path in files if path.stem != "adapter_model"] or files
    rank_files = (RANK_FILE.fullmatch(path.name) for path in files)
    epochs = {int(match[1]): folder / match[0] for match in rank_files if match}
    if epochs:
        return epochs[max(epochs)]
    if not files:
        raise InputError(f"{folder} holds no weights: no checkpoint, and no {', '.join(SUFFIXES)} file")
    if len(files) > 1:
        raise InputError(f"{folder} holds several weight files. Name one: {some_of([path.name for path in files])}")
    return files[0]


def _hub_id(name: str) -> tuple[str, str | None]:
    """Returns the repository, and the revision that follows an @."""
    explicit = re.sub(r"^hf[-_]hub:", "", name)
    looks_local = Path(name).suffix.lower() in SUFFIXES or Path(name.partition("/")[0]).exists()
    found = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?", explicit)
    if found and (explicit != name or not looks_local):
        return found[1], found[2]
    if not looks_local and timm.is_model(name):
        try:
            return timm.models.get_pretrained_cfg(name).to_dict(remove_null=False)["hf_hub_id"] or f"timm/{name}", None
        except (RuntimeError, AttributeError):
            raise InputError(f"timm has no pretrained weights named '{name}'") from None
    raise InputError(f"'{name}' does not exist, and is neither a Hugging Face id nor a timm name")
