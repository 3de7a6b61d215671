"""One function for each command: call the engine, and print."""

import json
import os
import sys
from argparse import Namespace
from collections import deque
from pathlib import Path
from typing import Any

import torch

from ..models import InputError, list_models
from ..models.registry import outline
from ..models.weights import best_checkpoint, describe, open_weights
from ..models.weights import export as export_weights
from . import inference, planner, reports, verification
from .assembly import Blueprint
from .config.loading import load_config
from .config.schema import Config
from .trainer import Trainer


def train(options: Namespace) -> None:
    Trainer(load_config(options.config, options.set)).run()


def models(options: Namespace) -> None:
    print(f"{'name':<32}{'input':>14}{'patch':>7}{'width':>7}{'depth':>7}{'heads':>7}{'parameters':>12}")
    for name in list_models():
        model = outline(name)
        spec, count = model.architecture, sum(parameter.numel() for parameter in model.parameters())
        sizes = "".join(f"{size:>7}" for size in (spec.patch_size, spec.embed_dim, spec.depth, spec.num_heads))
        print(f"{name:<32}{'x'.join(map(str, spec.sample_shape[1:])):>14}{sizes}{count / 1e6:>10.1f} M")


def verify(options: Namespace) -> int:
    verdict = verification.verify(load_config(options.config, options.set))
    if _is_first_rank():
        print(f"vit2d on {verdict.grid} against timm in float64, on {verdict.samples} random samples")
        for found, kind in ((verdict.exact, "largest"), (verdict.configured, "relative")):
            print(f"in {found.title}:")
            print(f"  {kind} logit error     {found.logits:.2e}")
            print(f"  {kind} gradient error  {found.gradients:.2e} ({found.worst_parameter})")
            print(f"  {'OK: within' if found.passed else 'FAILED: above'} {found.tolerance:.2g}")
    return int(not verdict.passed and _is_first_rank())


def plan(options: Namespace) -> None:
    flags = {
        "device_memory_gb": options.memory_gb,
        "device_tflops": options.tflops,
        "bandwidth_gbit": options.bandwidth_gbit,
    }
    config = load_config(options.config, options.set, {"parallel": _given(flags)})
    hardware = planner.Hardware.of(config.parallel, torch.device("cpu") if config.parallel.device == "cpu" else None)
    estimates = planner.plan(Blueprint.for_training(config).outline(), config, options.nproc, hardware)
    print(
        f"Estimates for {config.model.name or config.model.weights}, batch {config.train.batch_size}, "
        f"{config.train.precision}, on {options.nproc} devices of {planner.size_text(hardware.memory)}, "
        f"{hardware.flops / 1e12:g} TFLOP/s and {hardware.bandwidth * 8 / 1e9:g} Gbit/s\n"
    )
    print(planner.table(estimates))
    best = planner.recommend(estimates)
    kind = " (plain data parallelism)" if best.rows * best.cols == 1 < best.replicas else ""
    print(f"\nRecommended: {best.name}{kind}")
    print(f"  --set parallel.grid={best.rows}x{best.cols} --set parallel.memory={best.mode}")


def eval(options: Namespace) -> None:
    data: dict[str, Any] = {}
    run_config = Path(options.weights, "config.yaml")
    if options.data:
        takes_clips = open_weights(_source(options)).facts.get("num_frames")
        source = "list" if Path(options.data).is_file() else "video" if takes_clips else "folder"
        data = {"source": source, "root": options.data}
        data |= {"train": None, "val": None, "val_fraction": 0}
    elif options.config is None and run_config.is_file():
        data = load_config(str(run_config)).data.model_dump()
    elif options.config is None and not any(assignment.startswith("data.") for assignment in options.set):
        raise InputError("name the data with --data or --config")
    scores, names = inference.score(_inference_config(options, data, options.template))
    if _is_first_rank():
        print(reports.scores_as_text(scores, names))
        if options.output:
            Path(options.output).write_text(json.dumps(reports.scores_as_json(scores, names), indent=2) + "\n")


def predict(options: Namespace) -> None:
    config = _inference_config(options, _given({"classes": options.classes}), options.template)
    predictions = inference.predict(config, options.inputs, options.top)
    form = options.format or {".csv": "csv", ".jsonl": "jsonl"}.get(Path(options.output or "").suffix.lower(), "text")
    if not _is_first_rank():
        deque(predictions, maxlen=0)
    elif options.output is None:
        reports.write_predictions(predictions, sys.stdout, form)
    else:
        partial = Path(f"{options.output}.partial")  # a failure must not cost the file that is there
        try:
            with partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
                reports.write_predictions(predictions, file, form)
            partial.replace(options.output)
        finally:
            partial.unlink(missing_ok=True)


def inspect(options: Namespace) -> None:
    print(describe(open_weights(_source(options), ema=options.ema)))


def export(options: Namespace) -> None:
    model = load_config(None, options.set, {"model": {"weights": _source(options)}}).model
    weights = open_weights(_source(options), ema=options.ema, num_heads=model.num_heads)
    target = options.format or ("vit2d" if options.quantize else "timm")
    for note in export_weights(weights, Path(options.output), target, options.dtype, options.quantize, model.overrides):
        print(f"note: {note}")
    calls = {
        "timm": f"timm.create_model({f'local-dir:{options.output}'!r}, pretrained=True)",
        "transformers": f"transformers.AutoModelForImageClassification.from_pretrained({options.output!r})",
        "vit2d": f"vit2d.models.load_model({options.output!r})",
    }
    print(f"Exported {weights.origin} to {options.output}. Load it with {calls[target]}")


def _inference_config(options: Namespace, data: dict[str, Any], templates: list[str] | None) -> Config:
    # A training config's templates built its first head, which the trained one must not give way to.
    model = {"weights": _source(options), "ema": options.ema, "templates": templates or []}
    train = {} if options.config else {"batch_size": 32}
    return load_config(options.config, options.set, {"model": model, "data": data, "train": train})


def _source(options: Namespace) -> str:
    return str(best_checkpoint(options.weights)) if options.best else options.weights


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
