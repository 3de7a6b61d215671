"""Estimates as text."""

from ..config import Config
from .choice import Estimate

_BEST_FEW = 6


def table(estimates: list[Estimate], config: Config, everything: bool) -> str:
    """The fastest that fit come first. The config's own grid is always among them."""
    in_order = sorted(estimates, key=lambda one: (not one.fits, one.seconds, one.device_seconds))
    own = [one for one in in_order if (one.layout.rows, one.layout.cols) == config.parallel.shape][:1]
    shown = in_order if everything else list(dict.fromkeys([*in_order[:_BEST_FEW], *own]))
    rows = [["grid", "mode", "passes", "recompute", "memory/rank", "in host", "sent/step", "step", "of it busy"]]
    for one in shown:
        layout = one.layout
        how = [layout.name, layout.mode, str(layout.accumulation), "yes" if layout.recompute else "no"]
        sizes = map(size_text, (one.memory, one.host_memory, one.bytes_sent))
        rows.append([*how, *sizes, f"{one.seconds:.3g} s", f"{one.device_seconds / one.seconds:.0%}"])
    first, *widths = (max(map(len, cells)) for cells in zip(*rows, strict=True))
    remarks = ["", *("  does not fit" if not one.fits else "  the config's" if one in own else "" for one in shown)]
    lines = [
        "  ".join([name.ljust(first), *(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))]) + remark
        for (name, *cells), remark in zip(rows, remarks, strict=True)
    ]
    if len(shown) < len(estimates):
        lines.append(f"and {len(estimates) - len(shown)} more, with --all")
    if config.parallel.shape is not None and not own:
        lines.append(f"The config's grid, {config.parallel.grid}, cannot run on this many devices.")
    return "\n".join(lines)


def advice(best: Estimate, config: Config) -> str:
    layout = best.layout
    kind = " (plain data parallelism)" if layout.rows * layout.cols == 1 < layout.replicas else ""
    lines = [f"Recommended: {layout.name}{kind}", f"  {layout.options(config)}"]
    if layout.batch_shards > config.train.batch_size:
        idle = layout.processes * (layout.batch_shards - config.train.batch_size) // layout.batch_shards
        lines.append(f"{idle:,} of the devices get no sample.")
    if best.device_seconds < best.seconds:
        remedy = "a larger batch" if config.train.compile else "train.compile or a larger batch"
        lines.append(f"The devices would wait for the host. Fewer may be as fast, and {remedy} would help.")
    return "\n".join(lines)


def size_text(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e7 or not size else f"{size / 1e6:.1f} MB"
