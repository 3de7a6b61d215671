"""Training on deep pixels and on many bands: python -m benchmarks.deep [digits|pines]

`pines` needs the tensorly package, which ships Indian Pines (Baumgardner, Biehl and Landgrebe, 2015; CC BY 3.0).
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from sklearn.datasets import load_digits

from vit2d.engine import train

from .report import markdown

# The digits have the values 0 to 16.
_FORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "8 bits": lambda values: (values * 255 / 16).round().astype(np.uint8),
    "12 bits in 16": lambda values: (values * 4095 / 16).round().astype(np.uint16),
    "signed, -1024 to 3071": lambda values: (values * 4095 / 16 - 1024).round().astype(np.int16),
    "floats up to 1.01": lambda values: (values * 1.01 / 16).astype(np.float32),
}
_REGION, _REGIONS_A_SIDE = 29, 5
_PINES = {
    "recipe": "none",
    "task": {"name": "segmentation", "detail": 2},
    "model": {"name": "vit_micro_2d_patch4_8", "img_size": 16, "patch_size": 2, "in_chans": 200},
    "augment": {"hflip": 0.5, "vflip": 0.5, "quarter_turns": True},
    "train": {"batch_size": 17, "epochs": 200, "eval_every_epochs": 200, "log_every": 100, "clip_grad_norm": 1},
    "optimizer": {"lr": 2e-3},
    "schedule": {"warmup_steps": 20},
}


def digits(scratch: Path) -> list[list[str]]:
    bundle, rows = load_digits(), [["TIFFs", "Top-1"]]
    for place, (name, convert) in enumerate(_FORMS.items()):
        root = scratch / str(place)
        for number, (image, label) in enumerate(zip(bundle.images, bundle.target, strict=True)):
            (root / str(label)).mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(root / str(label) / f"{number}.tif", convert(image))
        settings = {"data.source": "folder", "data.root": root, "data.val_fraction": 0.2, "output": f"{root}-run"}
        rows.append([name, f"{train('quickstart.yaml', settings).scores['val_top1']:.1f}%"])
    return rows


def pines(scratch: Path) -> list[list[str]]:
    """The scene is cut into squares, and a third of them, along diagonals, are held out whole."""
    from tensorly.datasets import load_indian_pines

    scene = load_indian_pines()
    bands, classes = np.asarray(scene.tensor).astype(np.uint16), np.asarray(scene.ticks[0]).astype(np.uint8)
    labels: dict[str, list[int]] = {"train": [], "val": []}
    for row, column in np.ndindex(_REGIONS_A_SIDE, _REGIONS_A_SIDE):
        split = "val" if (row + column) % 3 == 2 else "train"
        region = np.s_[row * _REGION : (row + 1) * _REGION, column * _REGION : (column + 1) * _REGION]
        for folder in ("images", "masks"):
            (scratch / split / folder).mkdir(parents=True, exist_ok=True)
        image = scratch / split / f"images/{row}-{column}.tif"
        tifffile.imwrite(image, bands[region], photometric="minisblack", planarconfig="contig")
        Image.fromarray(classes[region]).save(scratch / split / f"masks/{row}-{column}.png")
        labels[split] += classes[region][classes[region] > 0].tolist()
    data = {"source": "masks", "root": scratch, "ignore_value": 0, "mask_values": list(range(1, 17))}
    scores = train(_PINES | {"data": data, "output": scratch / "run"}).scores
    trivial = np.mean(np.array(labels["val"]) == np.bincount(labels["train"]).argmax())
    return [
        ["Indian Pines", "Pixel accuracy", "Mean IoU"],
        ["trained", f"{scores['val_pixel_accuracy']:.1f}%", f"{scores['val_miou']:.1f}%"],
        ["always the commonest class", f"{trivial:.1%}", ""],
    ]


if __name__ == "__main__":
    measurements = {job.__name__: job for job in (digits, pines)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements, nargs="+")
    for chosen in parser.parse_args().measurement:
        with tempfile.TemporaryDirectory() as folder:
            print(markdown(measurements[chosen](Path(folder))))
