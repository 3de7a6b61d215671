"""ColossalAI's 2D ViT configs, translated into vit2d's keys. What has no counterpart is refused by name."""

import builtins
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...models.errors import InputError
from .document import Document

Settings = dict[str, dict[str, Any]]  # vit2d's keys, by section

_LOGGING_HOOKS = re.compile(r"Log(Metric|Timing|Memory)ByEpochHook|LossHook|Accuracy(\w+D)?Hook|ThroughputHook")
_OPTIMIZERS = {"Adam": "adam", "AdamW": "adamw", "SGD": "sgd", "Lamb": "lamb"}
_SCHEDULES = {"LinearWarmupLR": "linear", "CosineAnnealingWarmupLR": "cosine"}


class _EnumStandIn:
    """Stands in for an enumeration: each member is its own name."""

    def __getattr__(self, name: str) -> str:
        return name


def import_or_stand_in(name: str, *args: Any, **kwargs: Any) -> Any:
    """Serves as `__import__` in config files, with a stand-in for the two enumerations they take from colossalai."""
    if name.partition(".")[0] != "colossalai":
        return builtins.__import__(name, *args, **kwargs)
    stand_in = SimpleNamespace(
        AMP_TYPE=_EnumStandIn(), ParallelMode=_EnumStandIn(), __name__="colossalai, as vit2d provides it"
    )
    vars(stand_in).update(dict.fromkeys(("engine", "amp", "context", "legacy"), stand_in))
    return stand_in


def is_colossalai_config(variables: dict[str, Any]) -> bool:
    model = variables.get("model")
    return "train_data" in variables or (isinstance(model, dict) and "type" in model)


class _Entry:
    """One dict of the config. Keys are taken out of it, and any that are left over are refused."""

    def __init__(self, values: dict[str, Any] | None, name: str) -> None:
        self.remaining = dict(values or {})
        self.name = name  # dotted, for messages

    def take(self, key: str, default: Any = None) -> Any:
        return self.remaining.pop(key, default)

    def take_all(self, renaming: dict[str, str]) -> dict[str, Any]:
        """Takes those keys of `renaming` that are there, and returns their values under vit2d's names."""
        return {ours: self.take(theirs) for theirs, ours in renaming.items() if theirs in self.remaining}

    def take_entry(self, key: str) -> "_Entry":
        return _Entry(self.take(key), f"{self.name}.{key}".lstrip("."))

    def take_type(self, known: str, key: str = "type") -> str:
        """Takes the name of a class, and refuses one that does not match the regular expression `known`."""
        given = self.take(key)
        if given is None:
            raise InputError(f"{self.name} needs a '{key}'")
        kind = getattr(given, "__name__", str(given))
        if not re.fullmatch(known, kind):
            raise InputError(f"{self.name}: {kind} has no counterpart in vit2d")
        return kind

    def finish(self, ignoring: Iterable[str] = ()) -> None:
        """Refuses any key that is set and was not taken."""
        unused = {key for key, value in self.remaining.items() if value is not None} - set(ignoring)
        if unused:
            key = f"{self.name}.{min(unused)}".lstrip(".")
            raise InputError(f"{key} has no counterpart in vit2d")


def translate(variables: dict[str, Any], path: Path, processes: int) -> Document:
    """Returns the settings for a config's variables. Its global batch depends on the number of `processes`."""
    plain = (dict, list, tuple, str, int, float)
    settings: Settings = defaultdict(dict)
    notices = [f"{path.name} is in ColossalAI's dialect; the run folder's config.yaml shows its translation."]
    try:
        top = _Entry({name: value for name, value in variables.items() if isinstance(value, plain)}, "")
        _translate_model(top.take_entry("model"), settings)
        replica_batch = _translate_data(top.take_entry("train_data"), top.take_entry("test_data"), settings, notices)
        _translate_engine(top, settings)
        replicas = _translate_parallel(top, settings, notices, processes)
        settings["train"]["batch_size"] = replica_batch * replicas * settings["train"]["accumulation"]
        _translate_optimizer(top.take_entry("optimizer"), settings)
        _translate_schedule(top.take_entry("lr_scheduler"), settings, by_epoch=False)
        run = {"seed": top.take("seed", 1024), "output": top.take_entry("logging").take("root_path")}
        for hook in top.take("hooks", []):
            _translate_hook(_Entry(hook, "hooks"), settings, run, notices)
        # Other plain variables are constants, but a dict or list was meant as a setting.
        constants = [name for name, value in top.remaining.items() if name.isupper() or type(value) not in (dict, list)]
        top.finish(ignoring=constants)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path}: this ColossalAI config is malformed: {error!r}") from None
    return Document({**settings, **run, "recipe": "none", "notice": "\n".join(notices)})


def _translate_parallel(top: _Entry, settings: Settings, notices: list[str], processes: int) -> int:
    """Returns the number of ColossalAI's data-parallel replicas, each of which takes a batch."""
    parallel = top.take_entry("parallel")
    pipeline = parallel.take("pipeline", 1)
    stages = pipeline.get("size", 1) if isinstance(pipeline, dict) else pipeline
    tensor = parallel.take("tensor", {})
    if not isinstance(tensor, dict):
        tensor = {"size": tensor}
    size = tensor.get("size", 1)
    mode = tensor.get("mode")
    parallel.finish(ignoring=["data"])
    top.take("schedule")  # these two only say how the pipeline runs
    top.take("num_microbatches")
    side = math.isqrt(size)
    if stages == 1 and (size == 1 or mode == "2d") and side * side == size and processes % size == 0:
        settings["parallel"]["grid"] = f"{side}x{side}"
    else:
        layout = f"{mode or 'plain'} tensor parallelism of {size}"
        if stages > 1:
            layout = f"{stages} pipeline stages and {layout}"
        notices.append(f"It asks for {layout}. vit2d runs it on its own grid, which gives the same result.")
    return max(1, processes // (size * stages))


def _translate_engine(top: _Entry, settings: Settings) -> None:
    train = settings["train"]
    engine = top.take_entry("engine")
    fp16 = top.take_entry("fp16")
    loss = top.take_entry("loss")
    train["epochs"] = top.take("num_epochs", top.take("NUM_EPOCHS"))
    train["accumulation"] = engine.take("gradient_accumulation", top.take("gradient_accumulation", 1))
    max_norm = engine.take("gradient_clipping", top.take("clip_grad_norm", fp16.take("clip_grad")))
    train["clip_grad_norm"] = max_norm or None
    engine.finish(ignoring=["schedule"])
    if fp16.take("mode") is not None:
        train |= {"precision": "fp16", "initial_scale": fp16.take("initial_scale", fp16.take("init_scale", 2**16))}
        fp16.finish(ignoring=["opt_level"])
    if loss.remaining:
        loss.take_type(r"CrossEntropyLoss(\w+D)?")
        train["label_smoothing"] = loss.take("label_smoothing", 0.0)
        loss.finish()


def _translate_optimizer(optimizer: _Entry, settings: Settings) -> None:
    kind = optimizer.take_type("|".join([*_OPTIMIZERS, "ZeroRedundancyOptimizer"]))
    if kind == "ZeroRedundancyOptimizer":  # every grid shards the optimizer's state
        kind = optimizer.take_type("|".join(_OPTIMIZERS), key="optimizer_class")
    ours = {
        "name": _OPTIMIZERS[kind],
        "decay_everything": True,
        "weight_decay": 0.01 if kind == "AdamW" else 0.0,
        "eps": 1e-6 if kind == "Lamb" else 1e-8,
    }
    if kind == "SGD":  # for another optimizer, the key would be refused as unused
        ours["momentum"] = 0.0
    settings["optimizer"] = ours | optimizer.take_all(_same_names("lr weight_decay betas eps momentum nesterov"))
    optimizer.finish()


def _translate_schedule(schedule: _Entry, settings: Settings, by_epoch: bool) -> None:
    if not schedule.remaining:
        settings["schedule"] = {"name": "constant"}
        return
    ours = {"name": _SCHEDULES[schedule.take_type("|".join(_SCHEDULES))], "by_epoch": by_epoch}
    warmup = "warmup_epochs" if by_epoch else "warmup_steps"
    settings["schedule"] = ours | schedule.take_all(
        {"warmup_epochs": "warmup_epochs", "warmup_steps": warmup, "eta_min": "min_lr"}
    )
    schedule.finish()


def _translate_hook(hook: _Entry, settings: Settings, run: dict[str, Any], notices: list[str]) -> None:
    kind = hook.take_type(rf"{_LOGGING_HOOKS.pattern}|(Tensorboard|LRScheduler|SaveCheckpoint|LoadCheckpoint)Hook")
    if kind == "LRSchedulerHook":
        _translate_schedule(hook.take_entry("lr_scheduler_cfg"), settings, by_epoch=hook.take("by_epoch", True))
    elif kind == "TensorboardHook":
        run["output"] = run["output"] or hook.take("log_dir")
    elif kind == "SaveCheckpointHook":
        settings["checkpoint"] |= {"every_epochs": hook.take("interval", 1), "every_steps": None}
        notices.append("Checkpoints go to the run folder's checkpoints/, not to checkpoint_dir.")
    elif kind == "LoadCheckpointHook":
        folder = Path(hook.take("checkpoint_dir", "."))
        epoch = hook.take("epoch", -1)
        settings["model"]["weights"] = folder if epoch == -1 else folder / f"epoch{epoch}-tp0-pp0.pt"
        notices.append("LoadCheckpointHook loads the weights only: the optimizer and the schedule start afresh.")


def _translate_model(model: _Entry, settings: Settings) -> None:
    kind = model.take_type(r"VisionTransformerFromConfig|vit_\w+")
    if kind != "VisionTransformerFromConfig":
        settings["train"]["recompute"] = model.take("checkpoint", False)
        settings["model"] = {"name": re.sub(r"_(1|3|2p5)d_", "_2d_", kind), **model.remaining}
        return
    ours = settings["model"] = {"name": "vit_base_2d_patch16_224"}
    block = model.take_entry("block_cfg")
    attention = block.take_entry("attention_cfg")
    mlp = block.take_entry("mlp_cfg")
    settings["train"]["recompute"] = any([attention.take("checkpoint"), mlp.take("checkpoint")])
    # Each part, the stem of its class's name, and vit2d's names for its keys.
    parts = [
        (model.take_entry("tensor_splitting_cfg"), "ViTInputSplitter", {}),
        (model.take_entry("embedding_cfg"), "ViTPatchEmbedding", _same_names("img_size patch_size embed_dim in_chans")),
        (
            model.take_entry("token_fusion_cfg"),
            "ViTTokenFuser",
            _same_names("img_size patch_size embed_dim") | {"drop_rate": "pos_drop_rate"},
        ),
        (model.take_entry("norm_cfg"), "LayerNorm", {"normalized_shape": "embed_dim", "eps": "norm_eps"}),
        (block.take_entry("norm_cfg"), "LayerNorm", {"normalized_shape": "embed_dim", "eps": "norm_eps"}),
        (block.take_entry("droppath_cfg"), "VanillaViTDropPath", {}),
        (model.take_entry("head_cfg"), "ViTHead", {"hidden_size": "embed_dim", "num_classes": "num_classes"}),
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
        (model, "", _same_names("embed_dim depth drop_path_rate")),
    ]
    first_given_in: dict[str, str] = {}
    for part, family, renaming in parts:
        if "type" in part.remaining:
            part.take_type(rf"{family}(\w+D)?")
        for key, value in part.take_all(renaming).items():
            first_given_in.setdefault(key, part.name)
            if ours.setdefault(key, value) != value:
                raise InputError(f"{first_given_in[key]} and {part.name} differ in {key}, of which vit2d has one")
        part.finish()
    for key in ("pos_drop_rate", "mlp_drop_rate"):  # left out, they would follow drop_rate
        ours.setdefault(key, 0.0)


def _translate_data(train: _Entry, test: _Entry, settings: Settings, notices: list[str]) -> int:
    """Returns the batch size of one data-parallel replica."""
    dataset = train.take_entry("dataset")
    loader = train.take_entry("dataloader")
    root = dataset.remaining.get("root")
    source, transforms = _source_and_transforms(dataset, is_training=True)
    data = settings["data"] = {"source": source, "root": root and Path(root), "workers": loader.take("num_workers", 0)}
    data |= {"mean": [0.0], "std": [1.0], "interpolation": "bilinear", "crop_pct": 1.0}
    sizes = {_first_side(transform.remaining["size"]) for transform in transforms if "size" in transform.remaining}
    if len(sizes) > 1:
        raise InputError(f"{dataset.name}.transform_pipeline resizes and crops to different sizes, as vit2d cannot")
    for transform in transforms:
        _translate_training_transform(transform, settings)
    if test.remaining:
        _translate_validation(test.take_entry("dataset"), root, settings, notices)
    sampler = loader.take_entry("sampler")
    shuffle = sampler.take("shuffle", loader.take("shuffle", False))
    settings["train"] |= {"shuffle": shuffle, "drop_last": loader.take("drop_last", False)}
    batch_size = loader.take("batch_size", 1)
    loader.finish(ignoring=["pin_memory", "persistent_workers", "prefetch_factor"])
    train.finish()
    return batch_size


def _source_and_transforms(dataset: _Entry, is_training: bool) -> tuple[str, list[_Entry]]:
    source = dataset.take_type("CIFAR10Dataset|CIFAR100Dataset").removesuffix("Dataset").lower()
    if dataset.take("train", True) != is_training:
        raise InputError(
            f"{dataset.name}.train should be {is_training}: vit2d trains and validates on the usual splits"
        )
    transforms = [
        _Entry(values, f"{dataset.name}.transform_pipeline") for values in dataset.take("transform_pipeline", [])
    ]
    dataset.finish(ignoring=["root", "download"])
    return source, transforms


def _translate_training_transform(transform: _Entry, settings: Settings) -> None:
    augment = settings["augment"]
    kind = transform.take_type(
        "Resize|ToTensor|Normalize|RandomCrop|RandomResizedCrop|RandomHorizontalFlip|AutoAugment"
    )
    if kind == "Normalize":
        settings["data"] |= transform.take_all(_same_names("mean std"))
    elif kind == "RandomCrop":
        augment |= {"crop": "padded", "padding": transform.take("padding", 0)}
    elif kind == "RandomResizedCrop":
        augment |= {"crop": "resized", **transform.take_all(_same_names("scale"))}
    elif kind == "RandomHorizontalFlip":
        augment["hflip"] = transform.take("p", 0.5)
    elif kind == "AutoAugment":
        policy = transform.take("policy", "imagenet")
        augment["auto_augment"] = f"torchvision-{getattr(policy, 'value', policy)}"
    transform.finish(ignoring=["size"])  # the model decides the size


def _translate_validation(dataset: _Entry, root: Any, settings: Settings, notices: list[str]) -> None:
    if str(dataset.remaining.get("root")) != str(root):
        notices.append("test_data has another root than train_data; both splits are read from train_data's.")
    data = settings["data"]
    sizes = {}
    _, transforms = _source_and_transforms(dataset, is_training=False)
    for transform in transforms:
        kind = transform.take_type("Resize|CenterCrop|ToTensor|Normalize")
        sizes[kind] = _first_side(transform.take("size"))
        if any(list(transform.take(key, data[key])) != list(data[key]) for key in ("mean", "std")):
            raise InputError("test_data is normalised differently from train_data, and vit2d has one normalisation")
        transform.finish()
    if "Resize" in sizes and "CenterCrop" in sizes:
        data["crop_pct"] = sizes["CenterCrop"] / sizes["Resize"]


def _first_side(size: Any) -> Any:
    """Returns the height of a transform's `size`, which is one number or a pair."""
    return size[0] if isinstance(size, list | tuple) else size


def _same_names(names: str) -> dict[str, str]:
    """Returns the renaming for keys that vit2d calls the same."""
    return {name: name for name in names.split()}
