"""One function for each command: call the engine, and print."""

import json
import sys
from argparse import Namespace
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...models import InputError, list_models
from ...models.atomic import replacing
from ...models.parallel import World
from ...models.registry import outline
from ...models.weights import Weights, default_format, describe, require_finished
from ...models.weights import export as export_weights
from .. import inference, planning
from ..config import Config, load_config
from ..data import Fields, data_at
from ..model_builder import ModelBuilder, join_world, open_config_weights
from ..monitoring import launched_rank
from ..placement import planned_model
from ..printable import printable, printable_lines
from ..tasks import Features, task_class, task_for
from ..training import Preview, choose_recipe, run_config
from .embeddings import write_embeddings
from .outputs import holds_embeddings, holds_predictions, holds_scores, require_replaceable
from .predictions import picture_folder, write_predictions
from .reports import scores_as_text


def train(options: Namespace) -> None:
    run_config(load_config(options.config, options.set))


def data(options: Namespace) -> int:
    config = load_config(options.config, options.set)
    preview = Preview.of(config)
    print(preview.summary(), flush=True)
    problems = preview.unreadable_samples() if options.check else []
    if options.check:
        total = len(preview.data.splits.train) + len(preview.data.splits.val)
        print("\n".join([*map(printable, problems), f"{len(problems):,} of {total:,} samples cannot be used."]))
    if options.sheet:
        preview.write_sheet(Path(options.sheet))
        print(f"Wrote {options.sheet}")
    return int(bool(problems))


def models(options: Namespace) -> None:
    print(f"{'name':<32}{'input':>14}{'patch':>7}{'width':>7}{'depth':>7}{'heads':>7}{'parameters':>12}")
    for name in list_models():
        model = outline(name)
        spec = model.architecture
        count = sum(parameter.numel() for parameter in model.parameters())
        sizes = "".join(f"{size:>7}" for size in (spec.patch_size, spec.embed_dim, spec.depth, spec.num_heads))
        print(f"{name:<32}{'x'.join(map(str, spec.sample_shape[1:])):>14}{sizes}{count / 1e6:>10.1f} M")


def verify(options: Namespace) -> int:
    verdict = inference.verify(load_config(options.config, options.set))
    if _is_first_rank():
        print(f"vit2d on {verdict.grid} against timm in float64, on {verdict.samples} random samples")
        for found, kind in ((verdict.exact, "largest"), (verdict.configured, "relative")):
            print(f"in {found.title}:")
            print(f"  {kind} logit error     {found.logits:.2e}")
            print(f"  {kind} gradient error  {found.gradients:.2e} ({found.worst_parameter})")
            print(f"  {'OK: within' if found.passed else 'FAILED: above'} {found.tolerance:.2g}")
    return int(not verdict.passed and _is_first_rank())


def plan(options: Namespace) -> None:
    config = _planned_config(options)
    if config.notice:
        print(f"{config.notice}\n")
    hardware = planning.Hardware.of(config.parallel)
    if config.parallel.device == "cpu":
        hardware = planning.Hardware.of(config.parallel, torch.device("cpu"), options.nproc)
    builder = ModelBuilder.for_training(config)
    task = task_for(config.task)
    builder = builder.with_values(choose_recipe(builder, task, config.data.classes).values)
    config = builder.config
    estimates = planning.plan(planned_model(builder, task, []), config, options.nproc, hardware)
    spec = builder.outline().architecture
    train = config.train
    if spec.lora:
        trained = "LoRA"
    elif train.freeze_backbone:
        trained = "the head"
    else:
        trained = "all weights"
    print(f"Estimates for {config.model.name or config.model.weights}, batch {train.batch_size}, {train.precision}:")
    print(f"{config.task.name} on {'x'.join(map(str, spec.sample_shape))}, training {trained},")
    print(f"on {options.nproc} devices: {hardware}\n")
    print(planning.table(estimates, config, options.all))
    print(f"\n{planning.advice(planning.recommend(estimates, config), config)}")


def _planned_config(options: Namespace) -> Config:
    """Returns the config to plan for, from a model's name, weights, a config file or a run."""
    named = options.model
    source = options.config
    if named is None and source is None:
        raise InputError("name a model (see `vit2d models`), its weights, or a config with --config")
    flags = {
        "device_memory_gb": options.memory_gb,
        "device_tflops": options.tflops,
        "bandwidth_gbit": options.bandwidth_gbit,
        "node_bandwidth_gbit": options.node_bandwidth_gbit,
        "gpus_per_node": options.gpus_per_node,
    }
    given: dict[str, Any] = {"parallel": _given(flags)}
    if named is not None and source is None and named.endswith((".yaml", ".yml", ".py")):
        source = named
    elif named is not None and source is None and Path(named, "config.yaml").is_file():
        source = Path(named, "config.yaml")
    elif named is not None:
        is_name = ("_2d_" in named and not Path(named).exists()) or named in list_models()
        given["model"] = {"name": named} if is_name else {"name": None, "weights": named}
    if source is None:
        given["data"] = {"source": "folder"}  # which leaves the number of classes to the model
    return load_config(source, options.set, given, options.nproc)


def eval(options: Namespace) -> None:
    request = _request(options)
    weights = request.recorded
    run_config = Path(options.weights, "config.yaml")
    task = None if options.knn else request.task_name
    data: dict[str, Any] = {}
    if options.data:
        labels = "class" if options.knn else task_for(request.config(task, {}).task).labels
        data = data_at(options.data, Fields.of(labels), is_video=bool(weights.facts.get("num_frames")))
        if not options.knn:
            data["val_fraction"] = 0
    elif options.config is None and run_config.is_file():
        data = load_config(str(run_config)).data.model_dump()
    elif options.config is None and not any(word.startswith("data.") for word in options.set):
        raise InputError("name the data with --data or --config")
    config = request.config(task, data)
    if options.output:
        world = World(config.parallel.device, config.parallel.timeout)
        world.on_first_rank(lambda: require_replaceable(Path(options.output), "eval", holds_scores, config))
    evaluation, classes = inference.score(config, options.knn)
    if _is_first_rank():
        print(scores_as_text(evaluation, classes))
        if options.output:
            with replacing(Path(options.output)) as staged:
                staged.write_text(json.dumps({**evaluation.scores, "classes": classes}, indent=2) + "\n")


def predict(options: Namespace) -> None:
    request = _request(options)
    config = request.config(request.task_name, _given({"classes": options.classes}))
    world = join_world(config)
    world.on_first_rank(lambda: _check_predictions_output(options.output, request, config))
    inputs = _inputs(options, request, config, world)
    # Lines of results on a terminal show progress themselves, and a bar would tear them.
    title = None if options.output is None and sys.stdout.isatty() else "Predicting"
    predictions = inference.Predictor.for_command(config, options.top).stream(inputs, title)
    if _is_first_rank():
        write_predictions(predictions, options.output, options.format)
    else:
        deque(predictions, maxlen=0)


def _check_predictions_output(output: str | None, request: inference.Request, config: Config) -> None:
    """Refuses an `--output` that cannot take the task's predictions, or that holds something else."""
    task_type = task_class(config.task.name) if config.task.own is None else type(config.task.own)
    if task_type.predicts_images:
        picture_folder(output)
    elif output is None:
        return
    elif task_type.predicts_images is None and not Path(output).is_file():  # it may give images or a table
        if Path(output).is_dir():
            picture_folder(output)
    else:
        is_own = partial(holds_predictions, names=request.recorded.class_names or [])
        require_replaceable(Path(output), "predict", is_own, config)


def embed(options: Namespace) -> None:
    output = Path(options.output)
    if output.suffix.lower() != ".npz" or output.is_dir():
        raise InputError(f"--output should be a file that ends in .npz, not {output}")
    request = _request(options)
    config = request.config(None, {})
    world = join_world(config)
    world.on_first_rank(lambda: require_replaceable(output, "embed", holds_embeddings, config))
    inputs = _inputs(options, request, config, world)
    predictor = inference.Predictor.for_command(config, top=None)
    embeddings = predictor.stream(inputs, "Embedding", Features(options.patches))
    if _is_first_rank():
        write_embeddings(embeddings, output)
    else:
        deque(embeddings, maxlen=0)


def inspect(options: Namespace) -> None:
    print(printable_lines(describe(*_opened(options))))


def export(options: Namespace) -> None:
    keys = {word.partition("=")[0].strip() for word in options.set} - {"data.mean", "data.std"}
    unused = sorted(key for key in keys if key.startswith(("data.", "task.")))
    if unused:
        raise InputError(f"--set {unused[0]}: export takes the model's keys, data.mean and data.std, and no others")
    if not options.best:
        require_finished(Path(options.weights).expanduser())
    weights, overrides = _opened(options)
    output = Path(options.output)
    target = options.format or default_format(weights, output, options.quantize)
    for note in export_weights(weights, output, target, options.dtype, options.quantize, overrides):
        print(f"note: {note}")
    automatic = "AutoModelForImageClassification" if (weights.facts | overrides)["num_classes"] else "AutoModel"
    calls = {
        "timm": f"timm.create_model({f'local-dir:{options.output}'!r}, pretrained=True)",
        "transformers": f"transformers.{automatic}.from_pretrained({options.output!r})",
        "peft": f"peft.PeftModel.from_pretrained(timm_model, {options.output!r})",
        "onnx": f"onnxruntime.InferenceSession({options.output!r})",
        "vit2d": f"vit2d.models.load_model({options.output!r})",
    }
    print(f"Exported {weights.origin} to {options.output}. Load it with {calls[target]}")


def _opened(options: Namespace) -> tuple[Weights, dict[str, Any]]:
    """Returns the weights, and the fields of their architecture that `--set` gives."""
    config = load_config(None, options.set, {"model": {"weights": _request(options).source, "ema": options.ema}})
    weights = open_config_weights(config)
    assert weights is not None
    if bool(config.data.mean) != bool(config.data.std):
        raise InputError("set data.mean and data.std together")
    if config.data.mean:
        channels = (weights.facts | config.model.overrides).get("in_chans", 3)
        weights.preprocessing = ModelBuilder(config, None, {}, weights).preprocessing(None, channels)
    return weights, config.model.overrides


def _request(options: Namespace) -> inference.Request:
    config_file = getattr(options, "config", None)
    templates = getattr(options, "template", None) or []
    return inference.Request(options.weights, options.best, options.ema, config_file, options.set, templates)


def _inputs(options: Namespace, request: inference.Request, config: Config, world: World) -> inference.Inputs:
    frames = (request.recorded.facts | config.model.overrides).get("num_frames")
    return inference.Inputs.of(options.inputs, world, is_video=bool(frames))


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _is_first_rank() -> bool:
    return launched_rank() == 0
