"""The model and data sections of a ColossalAI config."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...models.errors import InputError

Settings = dict[str, dict[str, Any]]


class Entry:
    """One dict of the config. Keys are taken out of it, and any that are left over are refused."""

    def __init__(self, values: dict[str, Any] | None, name: str) -> None:
        self.left, self.name = dict(values or {}), name

    def take(self, key: str, default: Any = None) -> Any:
        return self.left.pop(key, default)

    def take_all(self, renaming: dict[str, str]) -> dict[str, Any]:
        return {ours: self.take(theirs) for theirs, ours in renaming.items() if theirs in self.left}

    def entry(self, key: str) -> "Entry":
        return Entry(self.take(key), f"{self.name}.{key}".lstrip("."))

    def kind(self, known: str, key: str = "type") -> str:
        given = self.take(key)
        if given is None:
            raise InputError(f"{self.name} needs a '{key}'")
        kind = getattr(given, "__name__", str(given))
        if not re.fullmatch(known, kind):
            raise InputError(f"{self.name}: {kind} has no counterpart in vit2d")
        return kind

    def finish(self, ignoring: Iterable[str] = ()) -> None:
        if unused := {key for key, value in self.left.items() if value is not None} - set(ignoring):
            key = f"{self.name}.{min(unused)}".lstrip(".")
            raise InputError(f"{key} has no counterpart in vit2d")


def translate_model(model: Entry, settings: Settings) -> None:
    kind = model.kind(r"VisionTransformerFromConfig|vit_\w+")
    if kind != "VisionTransformerFromConfig":
        settings["train"]["recompute"] = model.take("checkpoint", False)
        settings["model"] = {"name": re.sub(r"_(1|3|2p5)d_", "_2d_", kind), **model.left}
        return
    ours = settings["model"] = {"name": "vit_base_2d_patch16_224"}
    block = model.entry("block_cfg")
    attention, mlp = block.entry("attention_cfg"), block.entry("mlp_cfg")
    settings["train"]["recompute"] = any([attention.take("checkpoint"), mlp.take("checkpoint")])
    parts = [
        (model.entry("tensor_splitting_cfg"), "ViTInputSplitter", {}),
        (model.entry("embedding_cfg"), "ViTPatchEmbedding", _same("img_size patch_size embed_dim in_chans")),
        (
            model.entry("token_fusion_cfg"),
            "ViTTokenFuser",
            _same("img_size patch_size embed_dim") | {"drop_rate": "pos_drop_rate"},
        ),
        (model.entry("norm_cfg"), "LayerNorm", {"normalized_shape": "embed_dim", "eps": "norm_eps"}),
        (block.entry("norm_cfg"), "LayerNorm", {"normalized_shape": "embed_dim", "eps": "norm_eps"}),
        (block.entry("droppath_cfg"), "VanillaViTDropPath", {}),
        (model.entry("head_cfg"), "ViTHead", {"hidden_size": "embed_dim", "num_classes": "num_classes"}),
        (
            mlp,
            "ViTMLP",
            {
                "in_features": "embed_dim",
                "mlp_ratio": "mlp_ratio",
                "dropout_prob": "mlp_drop_rate",
                "act_func": "act_layer",
            },
        ),
        (
            attention,
            "ViTSelfAttention",
            {
                "hidden_size": "embed_dim",
                "num_attention_heads": "num_heads",
                "attention_dropout_prob": "attn_drop_rate",
                "hidden_dropout_prob": "drop_rate",
            },
        ),
        (block, "ViTBlock", {}),
        (model, "", _same("embed_dim depth drop_path_rate")),
    ]
    first_given_in: dict[str, str] = {}
    for part, family, renaming in parts:
        if "type" in part.left:
            part.kind(rf"{family}(\w+D)?")
        for key, value in part.take_all(renaming).items():
            first_given_in.setdefault(key, part.name)
            if ours.setdefault(key, value) != value:
                raise InputError(f"{first_given_in[key]} and {part.name} differ in {key}, of which vit2d has one")
        part.finish()
    for key in ("pos_drop_rate", "mlp_drop_rate"):  # left out, they would follow drop_rate
        ours.setdefault(key, 0.0)


def translate_data(train: Entry, test: Entry, settings: Settings, notices: list[str]) -> int:
    """Returns the batch size of one grid."""
    dataset, loader = train.entry("dataset"), train.entry("dataloader")
    root = dataset.left.get("root")
    source, transforms = _dataset(dataset, is_training=True)
    data = settings["data"] = {"source": source, "root": root and Path(root), "workers": loader.take("num_workers", 0)}
    data |= {"mean": [0.0], "std": [1.0], "interpolation": "bilinear", "crop_pct": 1.0}
    if (
        len(
            {
                str(transform.left["size"]).strip("([").split(",")[0]
                for transform in transforms
                if "size" in transform.left
            }
        )
        > 1
    ):
        raise InputError(f"{dataset.name}.transform_pipeline resizes and crops to different sizes, as vit2d cannot")
    for transform in transforms:
        _training_transform(transform, settings)
    if test.left:
        _validation(test.entry("dataset"), root, settings, notices)
    sampler = loader.entry("sampler")
    shuffle = sampler.take("shuffle", loader.take("shuffle", False))
    settings["train"] |= {"shuffle": shuffle, "drop_last": loader.take("drop_last", False)}
    batch_size = loader.take("batch_size", 1)
    loader.finish(ignoring=["pin_memory", "persistent_workers", "prefetch_factor"])
    train.finish()
    return batch_size


def _dataset(dataset: Entry, is_training: bool) -> tuple[str, list[Entry]]:
    source = dataset.kind("CIFAR10Dataset|CIFAR100Dataset").removesuffix("Dataset").lower()
    if dataset.take("train", True) != is_training:
        raise InputError(
            f"{dataset.name}.train should be {is_training}: vit2d trains and validates on the usual splits"
        )
    transforms = [
        Entry(values, f"{dataset.name}.transform_pipeline") for values in dataset.take("transform_pipeline", [])
    ]
    dataset.finish(ignoring=["root", "download"])
    return source, transforms


def _training_transform(transform: Entry, settings: Settings) -> None:
    augment = settings["augment"]
    kind = transform.kind("Resize|ToTensor|Normalize|RandomCrop|RandomResizedCrop|RandomHorizontalFlip|AutoAugment")
    if kind == "Normalize":
        settings["data"] |= transform.take_all(_same("mean std"))
    elif kind == "RandomCrop":
        augment |= {"crop": "padded", "padding": transform.take("padding", 0)}
    elif kind == "RandomResizedCrop":
        augment |= {"crop": "resized", **transform.take_all(_same("scale"))}
    elif kind == "RandomHorizontalFlip":
        augment["hflip"] = transform.take("p", 0.5)
    elif kind == "AutoAugment":
        policy = transform.take("policy", "imagenet")
        augment["auto_augment"] = f"torchvision-{getattr(policy, 'value', policy)}"
    transform.finish(ignoring=["size"])  # the model decides the size


def _validation(dataset: Entry, root: Any, settings: Settings, notices: list[str]) -> None:
    if str(dataset.left.get("root")) != str(root):
        notices.append("test_data has another root than train_data; both splits are read from train_data's.")
    data, sizes = settings["data"], {}
    for transform in _dataset(dataset, is_training=False)[1]:
        kind = transform.kind("Resize|CenterCrop|ToTensor|Normalize")
        size = transform.take("size")
        sizes[kind] = size[0] if isinstance(size, list | tuple) else size
        if any(list(transform.take(key, data[key])) != list(data[key]) for key in ("mean", "std")):
            raise InputError("test_data is normalised differently from train_data, and vit2d has one normalisation")
        transform.finish()
    if "Resize" in sizes and "CenterCrop" in sizes:
        data["crop_pct"] = sizes["CenterCrop"] / sizes["Resize"]


def _same(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}
