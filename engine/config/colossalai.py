"""ColossalAI's 2D ViT configs, translated into our schema. What has no counterpart is refused by name."""

import builtins
import math
import re
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...models.errors import InputError
from .colossalai_parts import Entry, Settings, translate_data, translate_model
from .document import Document

_ONLY_LOG = re.compile(r"Log(Metric|Timing|Memory)ByEpochHook|LossHook|Accuracy(\w+D)?Hook|ThroughputHook")
_OPTIMIZERS = {"Adam": "adam", "AdamW": "adamw", "SGD": "sgd", "Lamb": "lamb"}
_SCHEDULES = {"LinearWarmupLR": "linear", "CosineAnnealingWarmupLR": "cosine"}


class _Names:
    """Stands in for an enumeration: each member is its own name."""

    def __getattr__(self, name: str) -> str:
        return name


def import_or_stand_in(name: str, *args: Any, **kwargs: Any) -> Any:
    """`__import__` for config files. They take only two enumerations from colossalai."""
    if name.partition(".")[0] != "colossalai":
        return builtins.__import__(name, *args, **kwargs)
    stand_in = SimpleNamespace(AMP_TYPE=_Names(), ParallelMode=_Names(), __name__="colossalai, as vit2d provides it")
    vars(stand_in).update(dict.fromkeys(("engine", "amp", "context", "legacy"), stand_in))
    return stand_in


def is_its_dialect(variables: dict[str, Any]) -> bool:
    model = variables.get("model")
    return "train_data" in variables or (isinstance(model, dict) and "type" in model)


def translate(variables: dict[str, Any], path: Path, processes: int) -> Document:
    plain = (dict, list, tuple, str, int, float)
    settings: Settings = defaultdict(dict)
    notices = [f"{path.name} is in ColossalAI's dialect; the run folder's config.yaml shows its translation."]
    try:
        top = Entry({name: value for name, value in variables.items() if isinstance(value, plain)}, "")
        translate_model(top.entry("model"), settings)
        grid_batch = translate_data(top.entry("train_data"), top.entry("test_data"), settings, notices)
        _engine(top, settings)
        settings["train"]["batch_size"] = grid_batch * _parallel(top, settings, notices, processes)
        settings["train"]["batch_size"] *= settings["train"]["accumulation"]
        _optimizer(top.entry("optimizer"), settings)
        _schedule(top.entry("lr_scheduler"), settings, by_epoch=False)
        run = {"seed": top.take("seed", 1024), "output": top.entry("logging").take("root_path")}
        for hook in top.take("hooks", []):
            _hook(Entry(hook, "hooks"), settings, run, notices)
        # Other plain variables are constants, but a dict or list was meant as a setting.
        top.finish(
            ignoring=[name for name, value in top.left.items() if name.isupper() or type(value) not in (dict, list)]
        )
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path}: this ColossalAI config is malformed: {error!r}") from None
    return Document({**settings, **run, "recipe": "none", "notice": "\n".join(notices)})


def _parallel(top: Entry, settings: Settings, notices: list[str], processes: int) -> int:
    """Returns the number of ColossalAI's data-parallel replicas, each of which takes a batch."""
    parallel = top.entry("parallel")
    pipeline, tensor = parallel.take("pipeline", 1), parallel.take("tensor", {})
    stages = pipeline.get("size", 1) if isinstance(pipeline, dict) else pipeline
    size, mode = (tensor.get("size", 1), tensor.get("mode")) if isinstance(tensor, dict) else (tensor, None)
    parallel.finish(ignoring=["data"])
    top.take("schedule"), top.take("num_microbatches")
    side = math.isqrt(size)
    if stages == 1 and (size == 1 or mode == "2d") and side * side == size and processes % size == 0:
        settings["parallel"]["grid"] = f"{side}x{side}"
    else:
        layout = f"{mode or 'plain'} tensor parallelism of {size}"
        if stages > 1:
            layout = f"{stages} pipeline stages and {layout}"
        notices.append(f"It asks for {layout}. vit2d runs it on its own grid, which gives the same result.")
    return max(1, processes // (size * stages))


def _engine(top: Entry, settings: Settings) -> None:
    train, engine, fp16, loss = settings["train"], top.entry("engine"), top.entry("fp16"), top.entry("loss")
    train["epochs"] = top.take("num_epochs", top.take("NUM_EPOCHS"))
    train["accumulation"] = engine.take("gradient_accumulation", top.take("gradient_accumulation", 1))
    train["clip_grad_norm"] = (
        engine.take("gradient_clipping", top.take("clip_grad_norm", fp16.take("clip_grad"))) or None
    )
    engine.finish(ignoring=["schedule"])
    if fp16.take("mode") is not None:
        train |= {"precision": "fp16", "initial_scale": fp16.take("initial_scale", fp16.take("init_scale", 2**16))}
        fp16.finish(ignoring=["opt_level"])
    if loss.left:
        loss.kind(r"CrossEntropyLoss(\w+D)?")
        train["label_smoothing"] = loss.take("label_smoothing", 0.0)
        loss.finish()


def _optimizer(optimizer: Entry, settings: Settings) -> None:
    kind = optimizer.kind("|".join([*_OPTIMIZERS, "ZeroRedundancyOptimizer"]))
    if kind == "ZeroRedundancyOptimizer":  # every grid shards the optimizer's state
        kind = optimizer.kind("|".join(_OPTIMIZERS), key="optimizer_class")
    ours = {
        "name": _OPTIMIZERS[kind],
        "decay_everything": True,
        "momentum": 0.0,
        "weight_decay": 0.01 if kind == "AdamW" else 0.0,
    }
    ours["eps"] = 1e-6 if kind == "Lamb" else 1e-8
    names = ("lr", "weight_decay", "betas", "eps", "momentum", "nesterov")
    settings["optimizer"] = ours | optimizer.take_all(dict(zip(names, names, strict=True)))
    optimizer.finish()


def _schedule(schedule: Entry, settings: Settings, by_epoch: bool) -> None:
    if not schedule.left:
        settings["schedule"] = {"name": "constant"}
        return
    ours = {"name": _SCHEDULES[schedule.kind("|".join(_SCHEDULES))], "by_epoch": by_epoch}
    warmup = "warmup_epochs" if by_epoch else "warmup_steps"
    settings["schedule"] = ours | schedule.take_all(
        {"warmup_epochs": "warmup_epochs", "warmup_steps": warmup, "eta_min": "min_lr"}
    )
    schedule.finish()


def _hook(hook: Entry, settings: Settings, run: dict[str, Any], notices: list[str]) -> None:
    kind = hook.kind(rf"{_ONLY_LOG.pattern}|(Tensorboard|LRScheduler|SaveCheckpoint|LoadCheckpoint)Hook")
    if kind == "LRSchedulerHook":
        _schedule(hook.entry("lr_scheduler_cfg"), settings, by_epoch=hook.take("by_epoch", True))
    elif kind == "TensorboardHook":
        run["output"] = run["output"] or hook.take("log_dir")
    elif kind == "SaveCheckpointHook":
        settings["checkpoint"] |= {"every_epochs": hook.take("interval", 1), "every_steps": None}
        notices.append("Checkpoints go to the run folder's checkpoints/, not to checkpoint_dir.")
    elif kind == "LoadCheckpointHook":
        folder, epoch = Path(hook.take("checkpoint_dir", ".")), hook.take("epoch", -1)
        settings["model"]["weights"] = folder if epoch == -1 else folder / f"epoch{epoch}-tp0-pp0.pt"
        notices.append("LoadCheckpointHook loads the weights only: the optimizer and the schedule start afresh.")
