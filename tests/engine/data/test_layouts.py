"""Masks in the layouts that publishers use, and values that are no class."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from torchvision import datasets

from tests.support.opening import images_of, offered, opened, record_of
from tests.support.runs import prepared
from tests.support.shards import noise
from vit2d.engine.data import IGNORED
from vit2d.engine.data.decode.masks import as_mask
from vit2d.models import InputError


def save(path, pixels, palette=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(pixels)
    if palette:
        image.putpalette(palette)
    image.save(path)


def mask(seed, *values, dtype=np.uint8):
    return np.random.default_rng(seed).permutation(np.resize(values, 64)).reshape(8, 8).astype(dtype)


def classes_of(splits, index=0):
    return as_mask(splits.val[index]["mask"], len(splits.classes), index)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{split}/{id}.png", "{split}annot/{id}.png"),
        ("{split}/{id}.jpg", "{split}/{id}_mask.png"),
        ("img_dir/{split}/{id}.jpg", "ann_dir/{split}/{id}.png"),
        ("{split}/images/{id}_sat.jpg", "{split}/masks/{id}_truth.png"),
    ],
)
def test_the_only_layout_opens_and_a_run_keeps_it(tmp_path, images, masks):
    for number, split in enumerate(["train"] * 3 + ["val"] * 2 + ["test"]):
        save(tmp_path / images.format(split=split, id=f"red_car{number}"), noise(number))
        save(tmp_path / masks.format(split=split, id=f"red_car{number}"), mask(number, 0, 1, 2))
    splits = opened("mask", source="masks", root=tmp_path)
    assert splits.reading == {"images": images, "masks": masks}
    assert (len(splits.train), len(splits.val)) == (3, 2)
    assert (classes_of(splits, 1) == mask(4, 0, 1, 2)).all()
    save(tmp_path / masks.format(split="train", id="red_car0").replace(".png", "_other.png"), mask(0, 0, 1))
    tested = opened("mask", record_of(splits), "test", source="masks", root=tmp_path)
    assert (classes_of(tested) == mask(5, 0, 1, 2)).all()


def test_cityscapes_is_what_torchvision_reads(tmp_path):
    scored = [kind for kind in datasets.Cityscapes.classes if not kind.ignore_in_eval]
    for number, split in enumerate(["train/aachen", "train/bonn", "val/ulm", "val/jena"]):
        stem = f"{split}/{split.split('/')[1]}_{number:06}_000019"
        save(tmp_path / f"leftImg8bit/{stem}_leftImg8bit.png", noise(number))
        save(tmp_path / f"gtFine/{stem}_gtFine_labelIds.png", mask(number, *range(34)))
        save(tmp_path / f"gtFine/{stem}_gtFine_instanceIds.png", mask(number, 7, 26001, dtype=np.uint16))
    choices = offered("mask", source="masks", root=tmp_path)
    pattern = "gtFine/{split}/{id}_gtFine_labelIds.png"
    assert {"images": "leftImg8bit/{split}/{id}_leftImg8bit.png", "masks": pattern} in choices
    assert len(choices) == 2
    values = [kind.id for kind in scored]
    splits = opened("mask", source="masks", root=tmp_path, masks=pattern, mask_values=values, ignore_value="rest")
    reference = datasets.Cityscapes(tmp_path, "val", target_type="semantic")
    train_ids = np.full(34, IGNORED)
    train_ids[values] = [kind.train_id for kind in scored]
    assert sorted(map(str, images_of(splits.val))) == sorted(reference.images)
    for index, image in enumerate(images_of(splits.val)):
        expected = np.asarray(reference[reference.images.index(str(image))][1])
        assert (classes_of(splits, index) == train_ids[expected]).all()


def test_voc_is_what_torchvision_reads(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    palette = [value for index in range(256) for value in (index, 255 - index, 7)]
    for number in range(9):
        save(root / f"JPEGImages/2007_{number:06}.jpg", noise(number))
    for number in range(6):
        save(root / f"SegmentationClass/2007_{number:06}.png", mask(number, 0, 9, 15, 255), palette)
        save(root / f"SegmentationObject/2007_{number:06}.png", mask(number, 0, 1, 2, 3, 4, 255), palette)
    for task, lists in {"Main": (range(6), range(6, 9)), "Segmentation": ([0, 2, 3, 5], [4, 1])}.items():
        (root / "ImageSets" / task).mkdir(parents=True)
        for split, numbers in zip(("train", "val"), lists, strict=True):
            (root / f"ImageSets/{task}/{split}.txt").write_text("".join(f"2007_{n:06}\n" for n in numbers))
    choice = offered("mask", source="masks", root=root)[0]
    assert choice["ids"] == "ImageSets/Segmentation/{split}.txt"
    splits = opened("mask", source="masks", root=root, **choice)
    reference = datasets.VOCSegmentation(tmp_path, image_set="val")
    assert (splits.classes, len(splits.train)) == (["0", "9", "15"], 4)
    assert list(map(str, images_of(splits.val))) == reference.images
    assert ((classes_of(splits) == IGNORED) == (np.asarray(reference[0][1]) == 255)).all()


def test_two_folders_that_could_hold_the_masks_are_asked_about(tmp_path):
    for number in range(3):
        save(tmp_path / f"images/{number}.png", noise(number))
        save(tmp_path / f"masks/{number}.png", mask(number, 0, 255))
        save(tmp_path / f"labels/{number}.png", mask(number, 0, 1, 2))
    choices = offered("mask", source="masks", root=tmp_path)
    assert sorted(choice["masks"] for choice in choices) == ["labels/{id}.png", "masks/{id}.png"]


def with_values(root, values, no_data=None):
    for number, split in enumerate(("train", "val")):
        save(root / f"{split}/images/a.png", noise(number))
        (root / split / "masks").mkdir()
        tags = [] if no_data is None else [(42113, "s", 0, str(no_data))]
        tifffile.imwrite(root / f"{split}/masks/a.tif", np.resize(np.int16(values), (8, 8)), extratags=tags)
    return {"source": "masks", "root": root}


@pytest.mark.parametrize(
    ("values", "no_data", "settings", "classes"),
    [
        ([-1, 0, 1], None, {}, [IGNORED, 0, 1]),
        ([9999, 10, 20], 9999, {}, [IGNORED, 0, 1]),
        ([0, 10, 20], 0, {"ignore_value": "none"}, [0, 1, 2]),
        ([1, 3, 4, 7, 8], None, {"ignore_value": [1, 3, 4]}, [IGNORED, IGNORED, IGNORED, 0, 1]),
        ([0, 1, 4], None, {"ignore_value": 0, "classes": list("abcd")}, [IGNORED, 0, 3]),
        ([0, 2], None, {"classes": list("abcd")}, [0, 2]),
        ([1, 4], None, {"classes": list("abcd")}, [0, 3]),
    ],
)
def test_unlabelled_pixels_are_no_class(tmp_path, values, no_data, settings, classes):
    splits = opened("mask", **with_values(tmp_path, values, no_data), **settings)
    assert classes_of(splits)[0, : len(values)].tolist() == classes


def test_names_that_could_start_at_either_value_are_asked_about(tmp_path):
    settings = with_values(tmp_path, [1, 2, 3]) | {"classes": list("abcd")}
    assert offered("mask", **settings) == [{"mask_values": [0, 1, 2, 3]}, {"mask_values": [1, 2, 3, 4]}]
    with pytest.raises(InputError, match="needs the classes' values"):
        opened("mask", **settings, ignore_value="rest")


def test_smoothed_shades_beside_their_photographs(tmp_path):
    shades = np.repeat(np.uint8([0, 128, 255]), 1200).reshape(60, 60)
    shades[0, :3] = [2, 3, 130]
    for number in range(4):
        save(tmp_path / f"{'ab'[number % 2]}/{number}.bmp", noise(number, (60, 60)))
        save(tmp_path / f"{'ab'[number % 2]}/{number}.png", shades)
    choice = offered("mask", source="masks", root=tmp_path)[0]
    assert opened("mask", source="masks", root=tmp_path, **choice).classes == ["0", "128", "255"]
    for number in range(4):
        save(
            tmp_path / f"{'ab'[number % 2]}/{number}.png",
            np.where(np.eye(60), 4 * np.arange(60), shades).astype(np.uint8),
        )
    assert offered("mask", source="masks", root=tmp_path, ignore_value="none") == [choice]
    with pytest.raises(InputError, match="the files come in pairs"):
        prepared(tmp_path / "run", data={"source": "folder", "root": tmp_path})
