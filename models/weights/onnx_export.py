"""Writes a whole model as an ONNX file, and checks it in ONNX Runtime before it gets its name.

The graph is traced from vit2d's own layers. There `len(x)` would fix the batch size, and `x.shape[0]` leaves it free.
"""

import io
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..architecture import Architecture
from ..decoders import StandaloneAutoencoder, StandaloneSegmenter
from ..errors import InputError
from ..parallel import Grid
from ..preprocessing import Preprocessing
from .arguments import require_preprocessing
from .contents import Weights
from .head import has_regression_head
from .whole_model import build_and_load

METADATA_VERSION = 1
_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_OPSET = 20  # the first with Gelu
_TRACED_BATCH = 2
_CHECKED_BATCHES = (1, 3)
_TOLERANCE = 1e-3  # of the largest output
# One protobuf message holds 2 GB. With more weights than this, they go to a file of their own.
_MOST_BYTES_INSIDE = 1536 * 2**20
_DEFAULT_THRESHOLD = 0.5
_DEFAULT_WINDOW_OVERLAP = 0.25  # for weights from before it was recorded


def export_onnx(weights: Weights, path: Path, overrides: Mapping[str, Any]) -> list[str]:
    """Writes the model that `load_model` gives to a new file. Returns what the user should know."""
    missing = [name for name in _PACKAGES if find_spec(name) is None]
    if missing:
        raise InputError(f"an export to ONNX needs {', '.join(missing)}: pip install 'vit2d[onnx]'")
    if path.suffix.lower() != ".onnx":
        raise InputError(f"an export to ONNX is a file whose name ends in .onnx, not {path}")
    data_path = path.with_name(f"{path.name}.data")
    for taken in (path, data_path):
        if os.path.lexists(taken):
            raise InputError(f"{taken} already exists: export to a new file")
    # ONNX Runtime reports to Microsoft unless this is set before it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

    grid = Grid(device="cpu")
    require_preprocessing(weights)
    _refuse_new_head(weights, overrides)
    examples = _examples(weights, grid, overrides)
    model, report = build_and_load(weights, grid, {**overrides, "lora": None, "quantization": None})
    spec = getattr(model, "backbone", model).architecture
    metadata = _metadata(weights, model, spec, report.preprocessing, report.class_names)
    program = _trace(model, spec, metadata["output"])
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})

    notes = [*report.notes, *_notes(weights, model)]
    is_large = sum(parameter.nbytes for parameter in model.parameters()) > _MOST_BYTES_INSIDE
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export") as scratch:
        staged = Path(scratch, path.name)
        program.save(staged, external_data=is_large)
        del program, model  # ONNX Runtime reads a copy of its own
        _check(staged, examples, per_output=has_regression_head(weights))
        staged_data = Path(scratch, data_path.name)
        if staged_data.exists():
            staged_data.rename(data_path)
            notes.append(f"an ONNX file holds at most 2 GB, so the weights are in {data_path}. Keep the two together.")
        staged.rename(path)
    return notes


def _refuse_new_head(weights: Weights, overrides: Mapping[str, Any]) -> None:
    classes = weights.known_fields["num_classes"]
    if overrides.get("num_classes", 0) not in (0, classes):
        raise InputError(f"model.num_classes would export an untrained head: {weights.origin} has {classes} classes")


@torch.no_grad()
def _examples(weights: Weights, grid: Grid, overrides: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """Returns random inputs with the outputs of the model as it was trained, with its adapters and quantization."""
    model, _ = build_and_load(weights, grid, overrides)
    shape = getattr(model, "backbone", model).architecture.sample_shape
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randn(size, *shape, generator=generator) for size in _CHECKED_BATCHES]
    examples = [(images, model.eval()(images)) for images in batches]
    if not all(outputs.isfinite().all() for _, outputs in examples):
        raise InputError(f"{weights.origin} gives outputs that are not finite")
    return examples


@torch.no_grad()
def _trace(model: nn.Module, spec: Architecture, output_name: str) -> Any:
    images = torch.zeros(_TRACED_BATCH, *spec.sample_shape)
    model.eval()(images)  # tables that are made on first use, as for rotary positions, become constants
    with _exporter_silenced():
        try:
            program = torch.onnx.export(
                _OneInput(model).eval(),
                (images,),
                input_names=["images"],
                output_names=[output_name],
                opset_version=_OPSET,
                dynamic_shapes=[{0: "batch"}],
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(f"torch cannot export this model to ONNX: {cause}") from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the exporting machine's paths
    return program


class _OneInput(nn.Module):
    """Hides the optional arguments of a model's `forward` from the exporter."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)


@contextmanager
def _exporter_silenced() -> Iterator[None]:
    """Hides the exporter's warnings, which are about its own workings. `_check` decides whether the file is right."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _check(path: Path, examples: list[tuple[Tensor, Tensor]], per_output: bool) -> None:
    """Refuses a file whose outputs differ from the model's. With `per_output`, each has a tolerance of its own."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # an error also arrives as an exception
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        results = [torch.from_numpy(session.run(None, {"images": images.numpy()})[0]) for images, _ in examples]
    except Exception as error:  # its errors have no base class of their own
        raise InputError(f"nothing was exported, since ONNX Runtime cannot run the file: {error}") from None
    sizes = torch.cat([outputs for _, outputs in examples]).abs()
    scale = sizes.amax(0) if per_output else sizes.max()
    for result, (images, outputs) in zip(results, examples, strict=True):
        if result.shape != outputs.shape or not ((result - outputs).abs() <= _TOLERANCE * scale).all():
            raise InputError(
                f"nothing was exported, since for a batch of {len(images)} ONNX Runtime's outputs differ from the "
                f"model's by more than {_TOLERANCE:g} of the largest"
            )


def _metadata(
    weights: Weights, model: nn.Module, spec: Architecture, preprocessing: Preprocessing | None, names: list[str] | None
) -> dict[str, Any]:
    """Returns all that a program needs to use the file. docs/inference.md explains each key."""
    task = weights.task or {"name": "classification", "state": {}}
    is_segmenter = isinstance(model, StandaloneSegmenter)
    if not is_segmenter and not spec.num_classes:
        output = "features"
    elif has_regression_head(weights) or task["name"] == "pixel_regression":
        output = "values"
    else:
        output = "logits"
    metadata = {
        "vit2d_metadata_version": METADATA_VERSION,
        "task": task["name"] if output != "features" or isinstance(model, StandaloneAutoencoder) else "features",
        "output": output,
        "input_size": list(spec.sample_shape),
        "class_names": [] if output == "features" else names or list(map(str, range(spec.num_classes))),
        "preprocessing": asdict((preprocessing or Preprocessing()).for_channels(spec.in_chans)),
    }
    if metadata["task"] == "multilabel":
        metadata["threshold"] = task["state"].get("threshold", _DEFAULT_THRESHOLD)
    if is_segmenter:
        if output == "logits":
            metadata["mask_values"] = task["masks"]["values"]
            metadata["mask_type"] = "colours" if task["masks"]["reading"] == "colours" else "numbers"
        metadata["fit"] = task["fit"]
        metadata["window_overlap"] = task.get("window_overlap", _DEFAULT_WINDOW_OVERLAP)
    return metadata


def _notes(weights: Weights, model: nn.Module) -> list[str]:
    notes = []
    if weights.known_fields.get("quantization"):
        notes.append("the file holds the values that the quantized weights stand for, in fp32")
    if isinstance(model, StandaloneAutoencoder):
        notes.append("the file gives the encoder's features, and so has no decoder. --format vit2d keeps all.")
    return notes
