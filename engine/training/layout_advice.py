"""What the start-up summary says of the layout: why it was chosen, its memory, and a clearly faster one."""

from ...models import InputError
from ..build import TaskModel
from ..config import Config
from ..planning import Hardware, estimate_for, plan, recommend, size_text

_CLEARLY_FASTER = 1.3


def layout_lines(task_model: TaskModel, as_configured: Config, batch_size: int) -> list[tuple[str, str]]:
    """Every rank calls this. Only rank 0's lines are complete. Small data has a smaller batch than the config."""
    grid, config, per_node = task_model.grid, task_model.builder.config, task_model.grid.world.ranks_per_node()
    lines = [("tokens", _split(task_model, as_configured))] if grid.token_split > 1 else []
    if config.train != as_configured.train:
        how = (
            f"train.accumulation={config.train.accumulation} and train.recompute={str(config.train.recompute).lower()}"
        )
        lines.append(("planner", f"no grid fits as configured, so this runs with {how}"))
    if task_model.backbone is None or grid.rank != 0:
        return lines
    config = config.model_copy(update={"train": config.train.model_copy(update={"batch_size": batch_size})})
    is_known = config.task.own is None or task_model.model is task_model.backbone
    model, hardware = (
        task_model.model if is_known else task_model.backbone,
        Hardware.of(config.parallel, grid.device, per_node),
    )
    own = estimate_for(model, config, hardware)
    lines.append(("memory", f"about {size_text(own.memory)} a rank{'' if is_known else ' for the ViT alone'}"))
    if config.parallel.grid == "auto" or grid.world.size == 1:
        return lines
    free = config.model_copy(update={"parallel": config.parallel.model_copy(update={"token_split": "auto"})})
    try:
        best = recommend(plan(model, free, grid.world.size, hardware))
    except InputError:  # nothing fits, by an estimate that may be wrong
        return lines
    if own.seconds > _CLEARLY_FASTER * best.seconds:
        faster = f"{best.layout.name} should be {own.seconds / best.seconds:.1f}x as fast"
        lines.append(("planner", f"{faster}: {best.layout.options(config)}"))
    return lines


def _split(task_model: TaskModel, as_configured: Config) -> str:
    text, parallel = f"split among {task_model.grid.token_split} rows that share their samples", as_configured.parallel
    if parallel.token_split == "auto" and parallel.grid != "auto":
        return f"{text}, since rows would otherwise be idle (parallel.token_split)"
    return text
