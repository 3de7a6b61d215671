"""Estimates as text."""

from ...models.layer_settings import Recomputation
from ..config import Config
from .choice import Estimate

_BEST_FEW = 6
_HEADINGS = ["grid", "mode", "passes", "recompute", "memory/rank", "in host", "sent/step", "step", "of it busy"]


def table(estimates: list[Estimate], config: Config, everything: bool) -> str:
    """Returns a table with the fastest layouts that fit first. The config's own grid is always in it."""
    ranked = sorted(estimates, key=lambda one: (not one.fits, one.seconds, one.device_seconds))
    configured = [one for one in ranked if (one.layout.rows, one.layout.cols) == config.parallel.shape][:1]
    shown = ranked if everything else list(dict.fromkeys([*ranked[:_BEST_FEW], *configured]))
    lines = _aligned([_HEADINGS, *map(_cells, shown)])
    for number, estimate in enumerate(shown, start=1):
        if not estimate.fits:
            lines[number] += "  does not fit"
        elif estimate in configured:
            lines[number] += "  the config's"
    if len(shown) < len(estimates):
        lines.append(f"and {len(estimates) - len(shown)} more, with --all")
    if config.parallel.shape is not None and not configured:
        lines.append(f"The config's grid, {config.parallel.grid}, cannot run on this many devices.")
    return "\n".join(lines)


def _cells(estimate: Estimate) -> list[str]:
    layout = estimate.layout
    return [
        layout.name,
        layout.mode,
        str(layout.accumulation),
        _recomputation_text(layout.recompute),
        size_text(estimate.memory),
        size_text(estimate.host_memory),
        size_text(estimate.bytes_sent),
        f"{estimate.seconds:.3g} s",
        f"{estimate.device_seconds / estimate.seconds:.0%}",
    ]


def _recomputation_text(recomputation: Recomputation) -> str:
    setting = recomputation.setting
    if isinstance(setting, dict):
        return ", ".join(f"{count} {kind}" for kind, count in setting.items() if count)
    if isinstance(setting, bool):
        return "yes" if setting else "no"
    return setting


def _aligned(rows: list[list[str]]) -> list[str]:
    """Returns a line for each row, with the first cell aligned left and the others right."""
    name_width, *widths = (max(map(len, cells)) for cells in zip(*rows, strict=True))
    return ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows]


def advice(best: Estimate, config: Config, can_capture: bool) -> str:
    """Returns the lines that recommend a layout, with warnings about idle devices."""
    layout = best.layout
    kind = " (plain data parallelism)" if layout.rows * layout.cols == 1 < layout.replicas else ""
    lines = [f"Recommended: {layout.name}{kind}", f"  {layout.options(config)}"]
    if layout.batch_shards > config.train.batch_size:
        idle = layout.processes * (layout.batch_shards - config.train.batch_size) // layout.batch_shards
        lines.append(f"{idle:,} of the devices get no sample.")
    if config.train.precision == "fp32" and config.parallel.device != "cpu":
        lines.append("On a GPU, train.precision=bf16 is faster and needs less memory.")
    if best.device_seconds < best.seconds:
        keys = ("compile", "cuda_graph") if can_capture else ("compile",)
        untried = [f"train.{key}" for key in keys if not getattr(config.train, key)]
        remedy = " or ".join([*untried, "a larger batch"])
        lines.append(f"The devices would wait for the host. Fewer may be as fast, and {remedy} would help.")
    return "\n".join(lines)


def size_text(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e7 or not size else f"{size / 1e6:.1f} MB"
