"""Formats what the commands report: scores, models, a plan and how to load an export."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...models import list_models
from ...models.atomic import replacing
from ...models.registry import outline
from .. import planning
from ..inference import Evaluation
from ..monitoring import score_text, score_title, value_text
from ..printable import printable, table_lines
from ..training import PlannedRun

_MAX_NAME_LENGTH = 40
_COUNTS = ("samples", "skipped")
_MAIN_CLASSIFIER_SCORES = ("top1", "top5", "loss")


def scores_as_text(evaluation: Evaluation, classes: list[dict[str, Any]]) -> str:
    """Returns a table of the classes, then the overall scores. A classifier's main scores have the last line alone."""
    scores = {name: value for name, value in evaluation.scores.items() if name not in _COUNTS}
    is_classifier = "top5" in scores
    if is_classifier and len(evaluation.names) <= 5:  # top-5 is always 100%
        del scores["top5"]
    main = [name for name in scores if not is_classifier or name in _MAIN_CLASSIFIER_SCORES]
    others = [name for name in scores if name not in main]

    lines = _case_table(evaluation.cases) + _class_table(classes)
    lines += [f"skipped: {printable(damage)}" for damage in evaluation.damaged]
    if others:
        lines.append("  ".join(score_text(name, scores[name]) for name in others))
    overall = "  ".join(score_text(name, scores[name]) for name in main)
    lines.append(f"{overall}  ({evaluation.scores['samples']:,} samples)")
    return "\n".join(lines)


def write_scores(evaluation: Evaluation, classes: list[dict[str, Any]], output: Path) -> None:
    """Writes the overall scores and those of each case and class as JSON."""
    with replacing(output) as partial:
        cases = {"cases": evaluation.cases} if evaluation.cases else {}
        partial.write_text(json.dumps({**evaluation.scores, **cases, "classes": classes}, indent=2) + "\n")


def model_lines() -> Iterator[str]:
    """Yields a header, and a line for each registered model."""
    yield f"{'name':<32}{'input':>14}{'patch':>7}{'width':>7}{'depth':>7}{'heads':>7}{'parameters':>12}"
    for name in list_models():
        model = outline(name)
        spec = model.architecture
        shape = "x".join(map(str, spec.sample_shape[1:]))
        sizes = "".join(f"{size:>7}" for size in (spec.patch_size, spec.embed_dim, spec.depth, spec.num_heads))
        count = sum(parameter.numel() for parameter in model.parameters())
        yield f"{name:<32}{shape:>14}{sizes}{count / 1e6:>10.1f} M"


def plan_parts(run: PlannedRun, all_layouts: bool) -> Iterator[str]:
    """Yields the heading, the table of layouts and the advice. If none fits, it raises after the table."""
    config = run.config
    train = config.train
    if run.architecture.lora:
        trained = "LoRA"
    elif train.freeze_backbone:
        trained = "the head"
    else:
        trained = "all weights"
    yield f"Estimates for {config.model.name or config.model.weights}, batch {train.batch_size}, {train.precision}:"
    yield f"{config.task.name} on {'x'.join(map(str, run.architecture.sample_shape))}, training {trained},"
    yield f"on {run.devices} devices: {run.hardware}\n"
    yield planning.table(run.estimates, config, all_layouts)
    yield f"\n{planning.advice(planning.recommend(run.estimates, config), config, run.can_capture)}"


def loading_call(file_format: str, output: str, has_head: bool) -> str:
    """Returns the line of Python that loads an export."""
    auto_class = "AutoModelForImageClassification" if has_head else "AutoModel"
    calls = {
        "timm": f"timm.create_model({f'local-dir:{output}'!r}, pretrained=True)",
        "transformers": f"transformers.{auto_class}.from_pretrained({output!r})",
        "peft": f"peft.PeftModel.from_pretrained(timm_model, {output!r})",
        "onnx": f"onnxruntime.InferenceSession({output!r})",
        "vit2d": f"vit2d.models.load_model({output!r})",
    }
    return calls[file_format]


def _case_table(cases: list[dict[str, Any]]) -> list[str]:
    """Returns each volume's Dice for each class."""
    if not cases:
        return []
    rows = [["Dice", *(printable(name)[:_MAX_NAME_LENGTH] for name in cases[0]["dice"])]]
    for case in cases:
        name = printable(case["name"])[-_MAX_NAME_LENGTH:]
        rows.append([name, *(value_text("dice", dice) for dice in case["dice"].values())])
    return [*table_lines(rows), ""]


def _class_table(classes: list[dict[str, Any]]) -> list[str]:
    if not classes:
        return []
    columns = [name for name in classes[0] if name != "name"]
    rows = [["class", *map(score_title, columns)]]
    for scores in classes:
        name = printable(str(scores["name"]))[:_MAX_NAME_LENGTH]
        rows.append([name, *(value_text(column, scores[column]) for column in columns)])
    return table_lines(rows)
