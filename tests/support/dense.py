"""Small scenes and volumes on disk, and MONAI as their reference."""

import warnings
from unittest.mock import patch

import nibabel
import numpy as np
import rasterio
import torch
from nibabel import orientations
from rasterio.transform import Affine

from vit2d.engine import train
from vit2d.engine.config import load_config
from vit2d.engine.training.setup import prepare
from vit2d.models.parallel import slots

from .tasks import MODEL

PLACE = {"crs": "EPSG:32630", "transform": Affine(10, 0, 500_000, 0, -10, 4_000_000)}
TILED = {"tiled": True, "blockxsize": 16, "blockysize": 16, "compress": "deflate"}
VOLUME_MODEL = {"num_frames": 6, "tubelet_size": 2, "img_size": [8, 12], "in_chans": 1}


def import_monai():
    """MONAI imports all of its networks, and one of them needs a decorator that torch 2.16 lacks."""
    with patch.object(torch.jit, "interface", lambda cls: cls, create=True), warnings.catch_warnings(action="ignore"):
        import monai
    return monai


def write_geotiff(path, bands, **profile):
    """`bands` is [bands, height, width]."""
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = bands.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=bands.dtype, **PLACE | TILED | profile) as file:
        file.write(bands)
    return path


def write_scenes(root, sizes=((40, 50), (12, 12), (7, 30)), numbers=False):
    """Writes both splits, and returns the validation masks. Two numbers lack data in different pixels."""
    generator = np.random.default_rng(0)
    masks = []
    for split in ("train", "val"):
        for index, size in enumerate(sizes):
            image = generator.integers(1, 256, (3, *size), dtype=np.uint8)
            mask = image[:1] // 86
            if numbers:
                mask = np.float32([1000 + image[0] / 2, image[1] / -100])
                mask[generator.random(mask.shape) < 0.2] = -9999
            write_geotiff(root / f"{split}/images/{index}.tif", image)
            write_geotiff(root / f"{split}/masks/{index}.tif", mask, nodata=-9999 if numbers else None)
            masks.append(mask)
    return masks[len(sizes) :]


def write_volume(path, values, spacing=(1, 1, 1), orientation="RAS"):
    """`values` and `spacing` run to the right, the front and the top, however the file stores them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = (-20, 31, 7)
    turn = orientations.ornt_transform(orientations.axcodes2ornt("RAS"), orientations.axcodes2ornt(orientation))
    nibabel.Nifti1Image(values, affine).as_reoriented(turn).to_filename(path)
    return path


def write_volumes(root, shapes=((20, 9, 15), (12, 8, 6), (5, 14, 9)), spacings=((1, 1, 1),) * 3):
    """Writes both splits in several orientations, and returns the validation pairs. The last mask lacks a class."""
    generator = np.random.default_rng(0)
    pairs = []
    for split in ("train", "val"):
        for index, (shape, spacing, orientation) in enumerate(
            zip(shapes, spacings, ("RAS", "PIL", "LPS"), strict=True)
        ):
            image = generator.random(shape, dtype=np.float32)
            mask = (image * (2 if index == 2 else 3)).astype(np.uint8)
            write_volume(root / f"{split}/images/{index}.nii.gz", 10**index * image, spacing, orientation)
            write_volume(root / f"{split}/masks/{index}.nii", mask, spacing)
            pairs.append((10**index * image, mask))
    return pairs[len(shapes) :]


def job(root, task="segmentation", model=None, **more):
    """Returns the sections of a config for the data in `root`."""
    return {
        "task": task,
        "model": {"name": "vit_micro_2d_patch4_8", **MODEL, **(model or {})},
        "data": {"source": "masks", "root": root, "workers": 0},
        "train": {"batch_size": 7, "max_steps": 2, "log_every": 1},
        "output": root / "run",
    } | more


def run_job(given):
    return train({}, given)


def randomised_experiment(given):
    """Returns an experiment in float64, all of whose weights are random."""
    experiment = prepare(load_config({"recipe": "none"}, given=given | {"model.arguments": {"dtype": torch.float64}}))
    generator = torch.Generator().manual_seed(0)
    for slot in slots(experiment.task_model.model):
        slot.write(0.3 * torch.randn(slot.layout.shape, generator=generator))
    return experiment
