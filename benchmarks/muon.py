"""What Muon's update costs a rank of four, against one process: python -m benchmarks.muon

The figure is the busiest rank's processor time, with its share of the messages, so ranks may share cores.
The tests check that the updates are equal.
"""

import time
from statistics import median

import torch

from tests.support.processes import on_ranks
from vit2d.engine.config import load_config
from vit2d.engine.training.optimization import Optimization
from vit2d.models import Grid, create_model

from .report import markdown

MODEL = "vit_small_2d_patch16_224"
_UPDATES = 4


def seconds_of_an_update(rows: int, cols: int) -> float:
    torch.set_num_threads(1)
    model = create_model(MODEL, grid=Grid(rows, cols, device="cpu"))
    config = load_config(None, [f"model.name={MODEL}", "optimizer.name=muon", "recipe=none"])
    optimization = Optimization(model, config, _UPDATES, _UPDATES)
    seconds = []
    for step in range(1, _UPDATES + 1):
        for parameter in model.parameters():
            parameter.grad = parameter.detach().clone()
        start = time.process_time()
        optimization.update(step, wants_norm=False)
        seconds.append(time.process_time() - start)
    return median(seconds[1:])


if __name__ == "__main__":
    alone = on_ranks(1, seconds_of_an_update, 1, 1)[0]
    table = [["ViT-S/16 in fp32", "Seconds", "Against one process"], ["One process", f"{alone:.2f}", "1.00"]]
    for name, grid in {"2x2": (2, 2), "4x1": (4, 1), "4 replicas of 1x1": (1, 1)}.items():
        busiest = max(on_ranks(4, seconds_of_an_update, *grid))
        table.append([name, f"{busiest:.2f}", f"{busiest / alone:.2f}"])
    print(markdown(table))
