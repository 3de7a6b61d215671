"""Masks as people save them, augmentation that they share with their images, and windows."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import tv_tensors

from tests.support.tasks import write_masks
from vit2d.engine.config import AugmentConfig, DataConfig
from vit2d.engine.data import IGNORED, Fields, ImageTransform, Scenes, Windows, open_data
from vit2d.engine.data.decode.decoder import Decoder
from vit2d.engine.data.decode.masks import StoredMask, as_mask
from vit2d.models import InputError
from vit2d.models.architecture import Architecture
from vit2d.models.parallel import World, reseed_host
from vit2d.models.preprocessing import Preprocessing

COLOURS = np.array([[0, 0, 0], [0, 128, 0], [128, 0, 0]], dtype=np.uint8)
MASK = Fields.of("mask")


def opened(root, **settings):
    return open_data(DataConfig(source="masks", root=root, **settings), World(), MASK)


def decoded(splits, index=0):
    return as_mask(splits.val[index]["mask"], len(splits.classes), index)


def with_palette(classes, order=(0, 1, 2)):
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[classes])
    image.putpalette(COLOURS[list(order)].tobytes())
    return image


def levels(*values, dtype=np.uint8):
    return lambda classes: Image.fromarray(np.array(values, dtype=dtype)[classes])


FORMS = {
    "indices": (levels(0, 1, 2), {}, [0, 1, 2]),
    "from 1": (levels(1, 2, 3), {"classes": ["a", "b", "c"]}, [0, 1, 2]),
    "255 ignored": (levels(0, 255, 1), {}, [0, IGNORED, 1]),
    "0 ignored": (levels(0, 1, 2), {"ignore_value": 0}, [IGNORED, 0, 1]),
    "0 and 255": (levels(0, 255, 255), {}, [0, 1, 1]),
    "one bit": (lambda classes: Image.fromarray(classes > 0), {}, [0, 1, 1]),
    "shades": (levels(0, 128, 255), {"classes": ["a", "b", "c"]}, [0, 1, 2]),
    "16 bits": (levels(0, 300, 1000, dtype=np.uint16), {}, [0, 1, 2]),
    "grey saved as RGB": (lambda classes: Image.fromarray(classes).convert("RGB"), {}, [0, 1, 2]),
    "palette": (with_palette, {}, [0, 1, 2]),
    "renumbered palettes": (lambda c: with_palette(c, np.roll([0, 1, 2], c[0, 0])), {}, [0, 1, 2]),
    "colours": (lambda classes: Image.fromarray(COLOURS[classes]), {}, [0, 1, 2]),
    "listed colours": (
        lambda classes: Image.fromarray(COLOURS[classes]).convert("RGBA"),
        {"mask_values": ["#800000", [0, 0, 0]], "ignore_value": "#008000"},
        [1, IGNORED, 0],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_masks_as_people_save_them(tmp_path, form):
    draw, settings, meaning = FORMS[form]
    masks = write_masks(tmp_path, save=lambda classes, stem: draw(classes).save(f"{stem}_mask.png"))
    splits = opened(tmp_path, **settings)
    assert len(splits.classes) == max(meaning) + 1
    for index in range(6):
        assert (decoded(splits, index) == np.array(meaning)[masks["val", index]]).all()
    # What predict writes reads back as the same classes.
    classes = decoded(splits).clip(min=0)
    splits.coding.encode(classes).save(tmp_path / "written.png")
    assert (StoredMask(tmp_path / "written.png", splits.coding, 10**6).read() == classes).all()


def test_jpeg_masks_of_two_classes_and_arrays(tmp_path):
    disc = (np.hypot(*np.mgrid[-16:16, -16:16]) < 9).astype(np.uint8)
    write_masks(tmp_path / "jpeg", 2, (32, 32), lambda _, stem: Image.fromarray(255 * disc).save(f"{stem}.jpg"))
    write_masks(tmp_path / "npy", 2, (32, 32), lambda _, stem: np.save(stem, disc.astype(float)))
    for name in ("jpeg", "npy"):
        assert (decoded(opened(tmp_path / name)) == disc).all()


def test_a_tiffs_stored_bits_count_and_a_second_page_is_refused(tmp_path):
    def as_tifffile_does(classes, stem):  # Pillow inverts what it is told to mark as white at 0
        Image.fromarray(classes == 0).save(f"{stem}.tif", tiffinfo={262: 0})

    masks = write_masks(tmp_path, 1, save=as_tifffile_does)
    assert (decoded(opened(tmp_path)) == (masks["val", 0] > 0)).all()
    page = Image.fromarray(masks["val", 0])
    page.save(tmp_path / "val/masks/0.tif", save_all=True, append_images=[page])
    with pytest.raises(InputError, match="it has 2 pages"):
        opened(tmp_path)


def test_a_trained_palette_is_kept_and_held_to(tmp_path):
    for name, order in (("a", (0, 1, 2)), ("b", (0, 2, 1))):
        write_masks(tmp_path / name, save=lambda c, stem, order=order: with_palette(c, order).save(f"{stem}.png"))
    trained = opened(tmp_path / "a")
    assert (np.asarray(trained.coding.encode(np.array([[0, 1, 2]])).convert("RGB")) == COLOURS).all()
    with pytest.raises(InputError, match="gives #800000 the index 1, and the training masks gave it 2"):
        open_data(DataConfig(source="masks", root=tmp_path / "b"), World(), MASK, trained.coding)
    ImageOps.flip(Image.open(tmp_path / "a/train/masks/0.png")).save(tmp_path / "a/train/masks/0.png")
    assert opened(tmp_path / "a").fingerprint != trained.fingerprint


def test_other_layouts_of_folders(tmp_path):
    write_masks(tmp_path / "a", 10)
    assert (len(opened(tmp_path / "a/train").train), len(opened(tmp_path / "a/train").val)) == (9, 1)
    for split, name in (("train", "training"), ("val", "Validation")):
        shutil.copytree(tmp_path / f"a/{split}/images", tmp_path / f"b/images/{name}")
        shutil.copytree(tmp_path / f"a/{split}/masks", tmp_path / f"b/annotations/{name}")
    assert (decoded(opened(tmp_path / "b"), 3) == decoded(opened(tmp_path / "a"), 3)).all()


def test_a_turned_photograph_matches_a_mask_drawn_on_it_upright(tmp_path):
    write_masks(tmp_path, 1, (8, 12))
    upright = np.zeros((8, 12), np.uint8)
    upright[:4, :4] = 1
    stored = Image.fromarray(255 * np.rot90(upright)).convert("RGB")  # a viewer turns it back, clockwise
    exif = Image.Exif()
    exif[0x0112] = 6
    for split, ending in (("train", "jpg"), ("val", "tif")):
        (tmp_path / split / "images/0.png").unlink()
        stored.save(tmp_path / split / f"images/0.{ending}", exif=exif)
        Image.fromarray(upright).save(tmp_path / split / "masks/0.png")
    splits = opened(tmp_path)
    for sample in (splits.train[0], splits.val[0]):
        is_white = np.asarray(Decoder(1, Preprocessing(), 1000).decode(sample["image"])) > 127
        assert np.array_equal(is_white, as_mask(sample["mask"], 2, 0))


def overwrite(name, pixels):
    return lambda root: Image.fromarray(np.array(pixels, dtype=np.uint8)).save(root / name)


def every_mask(*values):
    def change(root):
        for number, path in enumerate(sorted(root.glob("*/masks/*"))):
            Image.fromarray(np.resize(values[number % len(values)], (12, 12)).astype(np.uint8)).save(path)

    return change


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda root: (root / "train/masks/2.png").unlink(), {}, r"images/2.png has no mask"),
        (overwrite("val/masks/1.png", np.zeros((12, 10))), {}, r"masks/1.png is 10x12, and its image is 12x12"),
        (overwrite("val/masks/1.png", np.full((12, 12), 7)), {}, r"val/masks/1.png holds the value 7"),
        (overwrite("train/masks/4.png", np.full((12, 12), 7)), {"classes": list("abc")}, r"4.png holds the value 7"),
        (overwrite("train/images/0.jpg", np.zeros((12, 12))), {}, "differ only in their ending"),
        (every_mask([0, 1], [0, 255]), {}, "holds 1 and .* holds 255, and no mask has both"),
        (every_mask([0, 128, 255]), {}, "Is 255 a class, or to be ignored"),
        (every_mask([0]), {}, "only the value 0"),
        (every_mask([0] * 20 + [255] * 20 + [3, 70, 130, 220, 250]), {}, r"hold 0 \(47.9%\), 255 .* Is 255 a class"),
        (overwrite("train/masks/0.png", np.resize(COLOURS, (12, 12, 3))), {"classes": list("abc")}, "list the colours"),
        (
            lambda root: shutil.rmtree(root / "val/masks"),
            {},
            r"val/images/0.png has no mask. Nor have 5 more",
        ),
    ],
)
def test_mistakes_in_masks_are_named(tmp_path, change, settings, message):
    write_masks(tmp_path)
    change(tmp_path)
    with pytest.raises(InputError, match=message):
        opened(tmp_path, **settings)


def test_missing_and_damaged_masks_can_be_skipped(tmp_path):
    write_masks(tmp_path)
    (tmp_path / "train/masks/0.png").unlink()
    (tmp_path / "train/masks/1.png").write_bytes(b"")
    splits = opened(tmp_path, skip_damaged=True)
    assert len(splits.train) == 4
    assert sum(note.startswith("skipped: ") for note in splits.notes) == 2


def transform(resizes=False, augment=None):
    as_they_are = Preprocessing((0,), (1 / 255,), interpolation="nearest")
    fit = "resize" if resizes else "windows"
    return ImageTransform(
        Architecture(img_size=(8, 12), patch_size=4, in_chans=1), as_they_are, DataConfig(), augment, fit=fit
    )


def numbered(generator):
    """A picture whose pixels are their own classes, from 1, so that black is padding."""
    mask = generator.integers(1, 200, size=generator.integers(1, 40, size=2), dtype=np.uint8)
    return Image.fromarray(mask), mask


@pytest.mark.parametrize("resizes", [False, True])
@pytest.mark.parametrize("crop", ["none", "resized", "padded"])
def test_an_image_and_its_mask_are_augmented_alike(resizes, crop):
    generator, agreeing, seen = np.random.default_rng(0), [], set()
    augmenting = transform(resizes, AugmentConfig(crop=crop, padding=2, hflip=0.5))
    for seed in range(40):
        image, mask = numbered(generator)
        reseed_host(seed)
        sample = augmenting({"image": image, "mask": tv_tensors.Mask(mask, dtype=torch.int16)})
        pixels = sample["image"]
        moved = sample["mask"]
        assert pixels.shape[1:] == moved.shape == (8, 12)
        agreeing.append((pixels[0].round() == moved.clamp(min=0)).float().mean())
        seen |= set(moved.unique().tolist())
    # Pillow and torch break ties differently when they resize.
    assert np.mean(agreeing) > (0.9 if resizes or crop == "resized" else 0.9999)
    assert 0 not in seen
    assert (IGNORED in seen) == (crop == "padded" or not resizes)


def test_windows_cover_each_pixel_once():
    generator = np.random.default_rng(0)
    names = [str(value) for value in range(200)]
    plain = transform()
    for overlap in (0, 0.25, 0.9):
        pairs = [numbered(generator) for _ in range(12)]
        samples = [{"image": image, "mask": mask} for image, mask in pairs]
        windows = Windows(Scenes(samples, MASK, names, plain), overlap, World())
        covered = [np.zeros(mask.shape, dtype=int) for _, mask in pairs]
        for index in range(len(windows)):
            window = windows.window(index)
            sample = plain(windows[index])
            pixels = sample["image"]
            mask = sample["mask"]
            assert torch.equal(pixels[0].round()[mask != IGNORED], mask[mask != IGNORED].float())
            assert (mask != IGNORED).sum() == covered[window.image][window.own].size
            covered[window.image][window.own] += mask[window.own_within].numpy()
        assert all((found == mask).all() for found, (_, mask) in zip(covered, pairs, strict=True))
