"""Estimates as text."""

from .choice import Estimate


def table(estimates: list[Estimate], most: int | None = None) -> str:
    """The fastest that fit come first."""
    rows = [["grid", "mode", "passes", "recompute", "memory/rank", "in host", "sent/step", "step", ""]]
    for one in sorted(estimates, key=lambda estimate: (not estimate.fits, estimate.seconds))[:most]:
        layout = one.layout
        how = [layout.name, layout.mode, str(layout.accumulation), "yes" if layout.recompute else "no"]
        sizes = map(size_text, (one.memory, one.host_memory, one.bytes_sent))
        rows.append([*how, *sizes, f"{one.seconds:.3g} s", "" if one.fits else "does not fit"])
    first, *widths = (max(map(len, cells)) for cells in zip(*rows, strict=True))
    lines = [
        "  ".join([name.ljust(first), *(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))]).rstrip()
        for name, *cells in rows
    ]
    if most is not None and len(estimates) > most:
        lines.append(f"and {len(estimates) - most} more, with --all")
    return "\n".join(lines)


def size_text(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e7 or not size else f"{size / 1e6:.1f} MB"
