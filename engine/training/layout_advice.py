"""The start-up summary's lines on the parallel layout: why it was chosen, its memory, and a clearly faster one."""

from ...models import InputError
from ..build import TaskModel
from ..config import Config, TrainConfig
from ..planning import Hardware, estimate_for, plan, recommend, size_text

_MIN_SPEEDUP = 1.3  # of a layout that is worth recommending


def layout_lines(task_model: TaskModel, as_configured: Config, batch_size: int) -> list[tuple[str, str]]:
    """Returns (title, text) pairs, which are complete only on rank 0. Every rank must call this.

    `as_configured` is the config before the planner changed it. `batch_size` is below the config's for small data.
    """
    grid = task_model.grid
    config = task_model.builder.config
    ranks_per_node = grid.world.ranks_per_node()
    lines = []
    if grid.token_split > 1:
        lines.append(("tokens", _token_split_text(grid.token_split, as_configured)))
    lines += _lines_on_what_was_chosen(config.train, as_configured.train)
    if task_model.backbone is None or grid.rank != 0:
        return lines

    config = config.model_copy(update={"train": config.train.model_copy(update={"batch_size": batch_size})})
    # The planner has no costs for the layers of a user's own model.
    counts_whole_model = config.task.own is None or task_model.model is task_model.backbone
    model = task_model.model if counts_whole_model else task_model.backbone
    hardware = Hardware.of(config.parallel, grid.device, ranks_per_node)
    current = estimate_for(model, config, hardware)
    scope = "" if counts_whole_model else " for the ViT alone"
    excess = "" if current.fits else ", which may not fit: see `vit2d plan`"
    lines.append(("memory", f"about {size_text(current.memory)} a rank{scope}{excess}"))
    if config.parallel.grid == "auto" or grid.world.size == 1:
        return lines

    any_split = config.model_copy(update={"parallel": config.parallel.model_copy(update={"token_split": "auto"})})
    try:
        best = recommend(plan(model, any_split, grid.world.size, hardware))
    except InputError:  # nothing fits, by an estimate that may be wrong
        return lines
    if current.seconds > _MIN_SPEEDUP * best.seconds:
        faster = f"{best.layout.name} should be {current.seconds / best.seconds:.1f}x as fast"
        lines.append(("planner", f"{faster}: {best.layout.options(config)}"))
    return lines


def _lines_on_what_was_chosen(train: TrainConfig, as_configured: TrainConfig) -> list[tuple[str, str]]:
    recompute = f"train.recompute={train.recomputation}"
    if as_configured.recompute == "auto" and train.accumulation == as_configured.accumulation:
        return [("planner", f"this runs with {recompute}")]
    if (train.accumulation, train.recomputation) == (as_configured.accumulation, as_configured.recomputation):
        return []
    settings = f"train.accumulation={train.accumulation} and {recompute}"
    return [("planner", f"no grid fits as configured, so this runs with {settings}")]


def _token_split_text(token_split: int, as_configured: Config) -> str:
    text = f"split among {token_split} rows that share their samples"
    if as_configured.parallel.token_split == "auto" and as_configured.parallel.grid != "auto":
        return f"{text}, since rows would otherwise be idle (parallel.token_split)"
    return text
