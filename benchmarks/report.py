"""Tables and a chart from benchmarks.speed's results: python -m benchmarks.report FILE.json"""

import json
import re
import sys
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure


def grid_of(name: str) -> tuple[int, int] | None:
    found = re.fullmatch(r"vit2d (\d+)x(\d+)", name)
    return (int(found[1]), int(found[2])) if found else None


def present(results: dict[str, Any], chart: Path) -> None:
    print(f"\n{results['processes']} ranks on {results['device']}, torch {results['torch']}")
    for key, workload in results["workloads"].items():
        print(f"\n### {key}: {workload['title']}\n")
        print(speed_table(workload, results["peak_flops"]))
    if results["workloads"]:
        draw(results, chart)
        print(f"\nChart: {chart}")


def speed_table(workload: dict[str, Any], peak_flops: float | None) -> str:
    rate = peak_flops or workload["matmul_rate"]
    share = "MFU" if peak_flops else f"Share of {rate / 1e9:,.0f} GFLOP/s"
    rows = [["", "Seconds a step", "Time against the first row", "MB sent", "Calls", "Peak MB", share]]
    for name, record in workload["contenders"].items():
        sent = f"{max(record['bytes']) / 1e6:.1f}" if record["bytes"] else "-"
        used = workload["flops"] / median(record["seconds"]) / rate
        times = [_with_spread(record["seconds"]), _with_spread(record["ratios"] or [1.0])]
        counts = [str(record["calls"]), f"{record['memory'] / 1e6:,.0f}"] if "memory" in record else ["-", "-"]
        rows.append([name, *times, sent, *counts, f"{used:.0%}"])
    return markdown(rows)


def draw(results: dict[str, Any], path: Path) -> None:
    workloads = results["workloads"]
    figure = Figure(figsize=(4 * len(workloads), 2.8), dpi=110, layout="constrained")
    for index, (key, workload) in enumerate(workloads.items(), start=1):
        first, *others = workload["contenders"]
        names = [
            first,
            *(name for name in others if not name.startswith("vit2d") or name.endswith("kernel") or key == "D"),
        ]
        ratios = [workload["contenders"][name]["ratios"] or [1.0] for name in names]
        middles = [median(values) for values in ratios]
        spread = [[median(v) - min(v) for v in ratios], [max(v) - median(v) for v in ratios]]
        axes = figure.add_subplot(1, len(workloads), index)
        bars = axes.barh(names, middles, xerr=spread, color=["#1f6feb" if "vit2d" in n else "#9aa4b2" for n in names])
        axes.bar_label(bars, [f"{middle:.2f}" for middle in middles], padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(f"{key}: {workload['title']}", fontsize=9, loc="right")
    figure.supxlabel("step time against vit2d's (lower is faster)", fontsize=9)
    figure.savefig(path)


def markdown(rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def _with_spread(values: list[float]) -> str:
    digits = 2 if median(values) > 0.5 else 4
    spread = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{median(values):.{digits}f}{spread}"


if __name__ == "__main__":
    source = Path(sys.argv[1])
    present(json.loads(source.read_text()), source.with_suffix(".png"))
