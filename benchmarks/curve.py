"""Draws a run's loss and accuracy for the docs: python -m benchmarks.curve RUN_FOLDER PICTURE.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

if __name__ == "__main__":
    records = [json.loads(line) for line in Path(sys.argv[1], "metrics.jsonl").read_text().splitlines()]
    figure = Figure(figsize=(8, 2.8), dpi=100, layout="constrained")
    for index, (key, title, marker) in enumerate(
        [("loss", "training loss", ""), ("val_top1", "validation top-1, %", "o")]
    ):
        axes = figure.add_subplot(1, 2, index + 1, xlabel="step", title=title)
        axes.plot(
            *zip(*((record["step"], record[key]) for record in records if key in record), strict=True), marker=marker
        )
        axes.grid(alpha=0.3)
    figure.savefig(sys.argv[2])
