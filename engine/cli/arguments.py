"""Turns a command's parsed options into what the engine takes: a config, weights or inputs."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from ...models import InputError, list_models
from ...models.parallel import World
from ...models.weights import Weights
from ..config import Config, load_config
from ..data import Fields, data_at
from ..inference import Inputs, Request
from ..model_builder import ModelBuilder, open_config_weights
from ..tasks import task_for


def request_from(options: Namespace) -> Request:
    """Returns the weights and settings that the options name."""
    config_file = getattr(options, "config", None)
    templates = getattr(options, "template", None) or []
    return Request(options.weights, options.best, options.ema, config_file, options.set, templates)


def inputs_from(options: Namespace, request: Request, config: Config, world: World) -> Inputs:
    """Returns the files to run the model on: images, videos or volumes, whichever it takes."""
    frames = (request.recorded.known_fields | config.model.overrides).get("num_frames")
    return Inputs.of(options.inputs, world, frames, request.recorded.preprocessing)


def weights_from(options: Namespace) -> tuple[Weights, dict[str, Any]]:
    """Returns the opened weights, and the fields of their architecture that `--set` gives."""
    model = {"weights": request_from(options).source, "ema": options.ema}
    config = load_config(None, options.set, {"model": model})
    weights = open_config_weights(config)
    assert weights is not None
    if bool(config.data.mean) != bool(config.data.std):
        raise InputError("set data.mean and data.std together")
    if config.data.mean:
        channels = (weights.known_fields | config.model.overrides).get("in_chans", 3)
        weights.preprocessing = ModelBuilder(config, None, {}, weights).preprocessing(None, channels)
    return weights, config.model.overrides


def refuse_keys_that_export_ignores(assignments: list[str]) -> None:
    keys = {assignment.partition("=")[0].strip() for assignment in assignments} - {"data.mean", "data.std"}
    unused = sorted(key for key in keys if key.startswith(("data.", "task.")))
    if unused:
        raise InputError(f"--set {unused[0]}: export takes the model's keys, data.mean and data.std, and no others")


def plan_config(options: Namespace) -> Config:
    """Returns the config to plan for, from a model's name, weights, a config file or a run."""
    named = options.model
    source = options.config
    if named is None and source is None:
        raise InputError("name a model (see `vit2d models`), its weights, or a config with --config")
    hardware = {
        "device_memory_gb": options.memory_gb,
        "device_tflops": options.tflops,
        "bandwidth_gbit": options.bandwidth_gbit,
        "node_bandwidth_gbit": options.node_bandwidth_gbit,
        "gpus_per_node": options.gpus_per_node,
    }
    given: dict[str, Any] = {"parallel": {key: value for key, value in hardware.items() if value is not None}}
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


def eval_config(options: Namespace) -> Config:
    """Returns the config to score with. Its data is that of `--data`, or else the config's, or else the run's."""
    request = request_from(options)
    is_video = bool(request.recorded.known_fields.get("num_frames"))
    task_name = None if options.knn else request.task_name
    run_config = Path(options.weights, "config.yaml")
    data: dict[str, Any] = {}
    if options.data and options.knn:
        data = data_at(options.data, Fields.of("class"), is_video=is_video)
    elif options.data:
        labels = task_for(request.config(task_name, {}).task).labels
        data = data_at(options.data, Fields.of(labels), is_video=is_video) | {"val_fraction": 0}
    elif options.config is None and run_config.is_file():
        data = load_config(run_config).data.model_dump()
    elif options.config is None and not any(assignment.startswith("data.") for assignment in options.set):
        raise InputError("name the data with --data or --config")
    return request.config(task_name, data)


def predict_config(options: Namespace, request: Request) -> Config:
    """Returns the config to predict with, which has the class names of `--classes`."""
    data = {} if options.classes is None else {"classes": options.classes}
    return request.config(request.task_name, data)
