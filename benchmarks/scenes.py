"""Predicts and scores a GeoTIFF of a gigapixel and one a tenth as large, and reports the time and the peak memory.

python -m benchmarks.scenes FOLDER [--pixels 1e9] [--nproc 1]

The scenes are synthetic, and the model is tiny, so that reading, blending and writing take most of the time.
"""

import argparse
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import Affine
from rasterio.windows import Window

from .report import markdown

_TILE = 512
_PLACE = {"crs": "EPSG:32630", "transform": Affine(0.5, 0, 500_000, 0, -0.5, 4_000_000)}
_LAYOUT = {"tiled": True, "blockxsize": _TILE, "blockysize": _TILE, "compress": "deflate", "bigtiff": "yes"}
_SETTINGS = (
    "model.weights=null model.name=vit_micro_2d_patch4_8 model.patch_size=32 model.img_size=256 model.depth=1 "
    "train.max_steps=30 data.val_fraction=0"
)


def write_scene(root: Path, side: int) -> Path:
    """Writes rings of three classes, with a corner that has no data, and their mask. Returns the image."""
    path = root / "images/scene.tif"
    if path.exists():
        return path
    for kind in ("images", "masks"):
        (root / kind).mkdir(parents=True)
    rows, columns = np.mgrid[:_TILE, :_TILE] - _TILE // 2
    classes = (np.hypot(rows, columns) // 60 % 3).astype(np.uint8)[None]
    colours = np.concatenate([60 + 70 * classes, 200 - 50 * classes, 90 + 0 * classes])
    profile = {"driver": "GTiff", "width": side, "height": side, "dtype": "uint8", **_PLACE, **_LAYOUT}
    with (
        rasterio.Env(GDAL_CACHEMAX=2**26),
        rasterio.open(path, "w", count=3, nodata=0, **profile) as image,
        rasterio.open(root / "masks/scene.tif", "w", count=1, **profile) as mask,
    ):
        for top in range(0, side, _TILE):
            for left in range(0, side, _TILE):
                window = Window(left, top, min(_TILE, side - left), min(_TILE, side - top))
                image.write(colours[:, : window.height, : window.width] * bool(top or left), window=window)
                mask.write(classes[:, : window.height, : window.width], window=window)
    return path


def measured(*arguments: object) -> tuple[float, float]:
    """Runs a vit2d command. Returns its seconds, and the peak resident gigabytes of its largest process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "vit2d.engine", *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"vit2d {arguments[0]} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pixels", type=float, default=1e9)
    parser.add_argument("--nproc", type=int, default=1)
    parser.add_argument("--commands", nargs="+", default=["predict", "eval"])
    options = parser.parse_args()
    run = options.folder / "run"
    sides = [math.ceil(math.sqrt(options.pixels * share)) for share in (0.1, 1)]
    scenes = [write_scene(options.folder / str(side), side) for side in sides]
    settings = [*_SETTINGS.split(), f"data.root={scenes[0].parents[1]}", f"output={run}"]
    measured("train", "--config", "scenes.yaml", *(word for setting in settings for word in ("--set", setting)))

    rows = []
    ranks = ["--nproc", options.nproc, "--set", f"parallel.grid={options.nproc}x1"]
    for side, scene in zip(sides, scenes, strict=True):
        output = options.folder / f"out-{side}-{time.time_ns()}"
        arguments = {"predict": [scene, "--output", output], "eval": ["--data", scene.parents[1]]}
        for command in options.commands:
            seconds, gigabytes = measured(command, run, *arguments[command], *ranks)
            rows.append([command, f"{side:,} x {side:,}", f"{seconds:.0f}", f"{gigabytes:.2f}"])
        if "predict" in options.commands:
            with rasterio.open(scene) as source, rasterio.open(output / "scene.tif") as result:
                if (source.crs, source.bounds, source.shape) != (result.crs, result.bounds, result.shape):
                    raise SystemExit(f"GDAL finds {output} elsewhere than its input")
    print(markdown([["Command", "Pixels", "Seconds", "Peak GB"], *rows]))


if __name__ == "__main__":
    main()
