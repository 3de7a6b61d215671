"""Dense targets move with their image, and a map that is not marked as one is refused."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from tests.support.runs import config, prepared
from vit2d.engine import Task
from vit2d.engine.config import AugmentConfig, DataConfig
from vit2d.engine.data import ImageTransform
from vit2d.engine.training import Preview
from vit2d.models import InputError
from vit2d.models.architecture import Architecture
from vit2d.models.parallel import reseed_host
from vit2d.models.preprocessing import Preprocessing

SIDE = 8
NEAREST = InterpolationMode.NEAREST_EXACT
NO_DATA = {
    torch.bool: 0,
    torch.uint8: 255,
    torch.uint16: 0,
    torch.uint32: 0,
    torch.uint64: 0,
    torch.int8: -1,
    torch.int16: -1,
    torch.int32: -1,
    torch.int64: -1,
    torch.bfloat16: 0,
    torch.float16: 0,
    torch.float32: 0,
    torch.float64: 0,
}
EVERY_MOVE = {"padding": 2, "hflip": 0.5, "vflip": 0.5, "quarter_turns": True}


def transform(augment=None, fit="crop", **preprocessing):
    """Returns a transform that keeps grey levels as they are, so that its image shows where each pixel went."""
    plain = Preprocessing((0,), (1 / 255,), **{"interpolation": "nearest-exact", "crop_pct": 1} | preprocessing)
    return ImageTransform(Architecture(img_size=SIDE, patch_size=4, in_chans=1), plain, DataConfig(), augment, fit=fit)


def numbered(height, width):
    """Returns [1, height, width] of different bytes, none of them black."""
    return torch.arange(1, height * width + 1, dtype=torch.uint8).view(1, height, width)


def as_target(numbers, dtype):
    return numbers % 3 == 0 if dtype == torch.bool else numbers.to(dtype)


@pytest.mark.parametrize("fit", ["crop", "windows", "resize"])
@pytest.mark.parametrize("crop", ["evaluation", "none", "resized", "padded"])
def test_a_mask_of_any_dtype_follows_its_images_pixels(fit, crop):
    augment = None if crop == "evaluation" else AugmentConfig(crop=crop, **EVERY_MOVE)
    moving = transform(augment, fit, value_range=(0, 255))
    for seed in range(12):
        numbers = numbered(*[(8, 8), (5, 13), (11, 9)][seed % 3])
        # Deep pixels are resized by torch, as masks are. Pillow would break ties in its own way.
        sample = {"image": numbers[0].numpy().astype(np.float32)}
        sample |= {str(dtype): tv_tensors.Mask(as_target(numbers[0], dtype)) for dtype in NO_DATA}
        reseed_host(seed)
        moved = moving(sample)
        pixels = moved["image"][0].round()
        for dtype, no_data in NO_DATA.items():
            assert moved[str(dtype)].dtype == dtype
            expected = torch.where(pixels > 0, as_target(pixels, dtype).double(), no_data)
            assert torch.equal(moved[str(dtype)].double(), expected), (dtype, seed)


@pytest.mark.parametrize(
    ("augment", "size", "steps"),
    [
        ({"crop": "resized", "hflip": 0.5}, (9, 13), [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()]),
        (
            {"crop": "padded", "padding": 3, "hflip": 0.5},
            (SIDE, SIDE),
            [v2.RandomCrop(SIDE, 3, fill={tv_tensors.Mask: -1, "others": 0}), v2.RandomHorizontalFlip()],
        ),
        ({"vflip": 1}, (SIDE, 12), [v2.CenterCrop(SIDE), v2.RandomVerticalFlip(1)]),
    ],
    ids=["resized", "padded", "central"],
)
def test_crops_and_flips_are_torchvisions(augment, size, steps):
    numbers = numbered(*size)
    sample = {"image": tv_tensors.Image(numbers), "mask": tv_tensors.Mask(numbers, dtype=torch.int16)}
    ours = transform(AugmentConfig(**augment))
    for seed in range(10):
        reseed_host(seed)
        found = ours(sample | {"image": Image.fromarray(numbers[0].numpy())})["mask"]
        reseed_host(seed)
        expected = sample
        for step in steps:
            if isinstance(step, v2.RandomResizedCrop):  # v2 resizes masks by `nearest`, half a pixel off the image
                box = step.make_params([expected["image"]])
                resized = v2.functional.resized_crop_image(
                    expected["mask"], **box, size=step.size, interpolation=NEAREST
                )
                expected = {"mask": tv_tensors.Mask(resized)}
            else:
                expected = step(expected)
        assert torch.equal(found, expected["mask"])


def test_quarter_turns_are_torchvisions():
    numbers = numbered(SIDE, SIDE)
    mask = tv_tensors.Mask(numbers)
    turning = transform(AugmentConfig(quarter_turns=True))
    turns = [v2.functional.rotate(mask, angle) for angle in (0, 90, 180, 270)]
    seen = set()
    for seed in range(30):
        random.seed(seed)
        moved = turning({"image": Image.fromarray(numbers[0].numpy()), "mask": mask})
        assert torch.equal(moved["image"].round(), moved["mask"].float())
        seen.add([torch.equal(moved["mask"], turn) for turn in turns].index(True))
    assert seen == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "settings", [{"crop_pct": 0.7}, {"squash": True}, {"border": True}, {"style": "transformers", "crop_pct": 0.8}]
)
def test_a_mask_follows_each_kind_of_preprocessing(settings):
    numbers = numbered(7, 16)
    sample = {"image": numbers[0].numpy().astype(np.float32), "mask": tv_tensors.Mask(numbers, dtype=torch.float32)}
    moved = transform(value_range=(0, 255), **settings)(sample)
    assert torch.equal(moved["image"].round(), moved["mask"])


def test_masks_with_channels_and_within_dicts_move_and_the_input_stays():
    numbers = numbered(SIDE, SIDE)
    normals = tv_tensors.Mask(numbers * torch.tensor([1.0, 2, 3]).view(3, 1, 1))
    sample = {"image": numbers[0].numpy(), "label": {"normals": normals, "more": [normals, 7]}}
    moved = transform(AugmentConfig(hflip=1))(sample)["label"]
    assert torch.equal(moved["normals"], normals.flip(-1))
    assert torch.equal(moved["more"][0], normals.flip(-1))
    assert moved["more"][1] == 7
    assert sample["label"]["normals"] is normals
    assert torch.equal(normals[0], numbers[0].float())


@pytest.mark.parametrize(
    "target",
    [
        torch.zeros(10, 20),
        np.zeros((10, 20, 3)),
        torch.zeros(2, 5, 10),
        Image.new("L", (20, 10)),
        {"inner": np.zeros((10, 20))},
        tv_tensors.BoundingBoxes([[1, 1, 4, 4]], format="XYXY", canvas_size=(10, 20)),
    ],
    ids=["tensor", "channels last", "half the size", "image", "nested", "boxes"],
)
def test_an_unmarked_map_is_refused_if_the_images_pixels_move(target):
    sample = {"image": Image.new("L", (20, 10)), "depth": target}
    for moving in (transform(), transform(AugmentConfig(hflip=0.5), squash=True)):
        with pytest.raises(InputError, match=r"looks like a map of its image.*tv_tensors\.Mask"):
            moving(sample)
    assert transform(squash=True)(sample)["depth"] is target


def test_a_mask_with_frames_moves_with_its_clip():
    frames = numbered(2 * 9, 13).view(2, 9, 13)
    plain = Preprocessing((0,), (1 / 255,), crop_pct=1, interpolation="nearest-exact")
    video = Architecture(img_size=SIDE, patch_size=4, in_chans=1, num_frames=2, tubelet_size=1)
    moving = ImageTransform(video, plain, DataConfig(), AugmentConfig(crop="resized", **EVERY_MOVE))
    for seed in range(8):
        reseed_host(seed)
        moved = moving({"image": frames.numpy(), "mask": tv_tensors.Mask(frames)})
        assert torch.equal(moved["image"][0].round(), moved["mask"].float())


def test_a_matrix_is_no_map():
    sample = {"image": Image.new("L", (20, 20)), "pose": torch.eye(4), "points": torch.zeros(17, 2)}
    assert transform(AugmentConfig(hflip=1))(sample)["pose"] is sample["pose"]


def test_a_mask_of_another_size_and_auto_augment_are_refused():
    sample = {"image": Image.new("L", (20, 10)), "depth": tv_tensors.Mask(torch.zeros(5, 10))}
    with pytest.raises(InputError, match="is 20x10, and its mask is 10x5"):
        transform()(sample)
    with pytest.raises(InputError, match="auto_augment moves an image's pixels and not its mask's"):
        transform(AugmentConfig(auto_augment="3a"), interpolation="bicubic")(sample)


class Depth(Task):
    labels = ("depth",)

    def loss(self, outputs, batch):
        return outputs.sum(1)


def test_a_tasks_own_dense_field_reaches_the_batch_with_its_image(tmp_path):
    def loader(mark):
        images = np.random.default_rng(0).integers(1, 256, size=(12, SIDE, SIDE), dtype=np.uint8)
        rows = [{"image": image, "depth": mark(image / 255)} for image in images]
        settings = "augment.crop=padded augment.hflip=0.5 augment.vflip=0.5 augment.quarter_turns=true"
        settings += " data.mean=0 data.std=1 data.crop_pct=1 train.label_smoothing=0"
        return prepared(tmp_path, settings, task=Depth(), data={"source": "custom", "train": rows}).batches

    for batch in loader(tv_tensors.Mask).between(1, 3):
        torch.testing.assert_close(batch.targets["label"].float(), batch.inputs[:, 0])
    with pytest.raises(InputError, match=r"'depth', of shape \[8, 8\], looks like a map"):
        loader(torch.tensor)


def test_the_check_names_a_sample_whose_mask_has_another_size(tmp_path):
    rows = [(np.zeros((SIDE, SIDE), np.uint8), tv_tensors.Mask(torch.zeros(SIDE, width))) for width in (SIDE, 5)]
    data = {"source": "custom", "train": rows, "val_fraction": 0}
    (problem,) = Preview.of(config(tmp_path, "train.label_smoothing=0", task=Depth(), data=data)).unreadable_samples()
    assert problem.startswith("sample 1: an image of the Dataset is 8x8, and its mask is 5x8")
