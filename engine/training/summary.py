"""What a run says before its first step, and after its last."""

import textwrap
from operator import attrgetter
from pathlib import Path

from ...models.building import compiles
from ...models.checkpoint import Progress, Recipe
from ...models.errors import some_of
from ...models.parallel import local
from ..build import TaskModel
from ..config import Config
from ..data import Line, Loader
from ..monitoring import value_text
from ..tasks import task_name
from .cadence import Cadence
from .data_summary import as_text
from .goal import Goal
from .layout_advice import layout_lines

_LINE_WIDTH = 100


def start_up_summary(
    task_model: TaskModel, train: Loader, cadence: Cadence, goal: Goal, data_lines: list[Line], as_configured: Config
) -> str:
    """Returns the summary. `as_configured` is the config before the planner changed it. Every rank calls this."""
    config = task_model.config
    grid = task_model.grid
    parameters = list(task_model.model.parameters())
    whole = sum(parameter.numel() for parameter in parameters)
    trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    own = sum(local(parameter).numel() for parameter in parameters)
    trainable_note = f" ({trainable:,} trainable)" if trainable < whole else ""
    compiled = "compiled" if compiles(config.train.compile, grid.device.type) else "not compiled"
    overlap = "no traffic of activations" if grid.ranks_per_batch_shard == 1 else f"overlap {config.parallel.overlap}"
    names = f" of {some_of(task_model.names, 4)}" if _predicts_names(task_model) else ""
    lines = [
        ("task", f"{task_name(task_model.task)}{names}; the best checkpoint goes by {goal.name}"),
        ("model", _model(task_model)),
        ("grid", f"{grid} on {grid.device.type}, {config.train.precision}, {task_model.options.memory} memory mode"),
        ("transport", f"{grid.transport.name}, {overlap}, blocks {compiled}"),
        ("parameters", f"{whole:,}{trainable_note}; {own:,} on rank 0"),
    ]
    speed_options = _speed_options(task_model)
    if speed_options:
        lines.append(("speed", ", ".join(speed_options)))
    if task_model.architecture.lora is not None:
        lines.append(("adapters", str(task_model.architecture.lora)))
    if config.model.weights is None and (task_model.architecture.lora is not None or config.train.freeze_backbone):
        lines.append(("warning", "the frozen body is random: set model.weights"))
    batch_size = train.order.batch_length(1)
    batch_note = ", which is all the data" if batch_size < config.train.batch_size else ""
    lines += layout_lines(task_model, as_configured, batch_size)
    lines += [
        *data_lines,
        ("loader", f"{train.workers or 'no'} worker{'' if train.workers == 1 else 's'} a rank (data.workers)"),
        (
            "steps",
            f"{cadence.last_step:,} of batch {batch_size}{batch_note}, {train.order.steps_per_epoch:,} an epoch",
        ),
        ("output", config.output or "runs/run"),
    ]
    return as_text(lines)


def recipe_lines(recipe: Recipe, config: Config) -> list[Line]:
    """Returns the recipe's name, and the values that it chose as `--set` would give them."""
    if recipe.name == "none":
        return [("recipe", "none: unset keys have their plain defaults")]
    title = recipe.name
    if recipe.source:
        title += f", from the recipes of {recipe.source} (docs/recipes.md). It chose:"
    chosen = []
    for key in recipe.values:
        value = attrgetter(key)(config)
        default = attrgetter(key)(Config.model_construct())
        if recipe.source or key in recipe.pinned or value != default:
            chosen.append(f"{key}={list(value) if isinstance(value, tuple) else value}".replace(" ", ""))
    return [("recipe", title), *(("", line) for line in textwrap.wrap(" ".join(chosen), _LINE_WIDTH))]


def closing_lines(progress: Progress, goal: Goal, folder: Path, finished: bool) -> str:
    """Returns what a run says last: where it ended, and where its weights are."""
    if not finished:
        return f"Saved and stopped at step {progress.step}. The same command continues."
    lines = []
    if progress.stopped_early:
        lines.append(f"Stopping early: {goal.name} has not improved in {progress.validations_since_best} validations.")
    lines.append(f"Finished at step {progress.step}. Weights: {folder / 'model.safetensors'}")
    if progress.best_step is not None:
        use = "eval, predict and export take it with --best."
        if progress.stopped_early:
            use = "The weights are that step's."
        lines.append(
            f"Best step: {progress.best_step}, with {goal.name} {value_text(goal.name, progress.best_score)}. {use}"
        )
    return "\n".join(lines)


def _speed_options(task_model: TaskModel) -> list[str]:
    train = task_model.config.train
    patch_drop_rate = task_model.architecture.patch_drop_rate
    is_on = {
        "a CUDA graph": train.cuda_graph,
        f"recompute={train.recomputation}": train.recomputation,
        f"{patch_drop_rate:.0%} of the patches dropped": patch_drop_rate,
        f"image heights {list(train.image_sizes)} in turn": train.image_sizes,
    }
    return [option for option, value in is_on.items() if value]


def _model(task_model: TaskModel) -> str:
    spec = task_model.architecture
    settings = task_model.config.model
    shape = "x".join(map(str, spec.sample_shape))
    if task_model.backbone is None:
        return f"{type(task_model.model).__name__.removeprefix('FSDP')}: input {shape}"
    sizes = f"width {spec.embed_dim}, {spec.depth} blocks, {spec.num_heads} heads, input {shape}"
    outputs = f", {len(task_model.names)} {task_model.fields.main.outputs}"
    return f"{settings.name or settings.weights}: {sizes}{outputs if _predicts_names(task_model) else ''}"


def _predicts_names(task_model: TaskModel) -> bool:
    return bool(task_model.names) and not type(task_model.task).learns_features
