"""Reading parts of large images, the windows that training takes of them, and masks that are refused."""

import random
from collections import Counter
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import rasterio
import tifffile
import torch
import torch.nn.functional as F
from PIL import Image
from rasterio.transform import Affine

from tests.support.dense import PLACE, job, write_geotiff, write_scenes
from tests.support.tasks import write_masks
from vit2d.engine.config import DataConfig, load_config
from vit2d.engine.data import DamagedSample, Fields, ImageBoxes, Resize, Unsettled, open_data
from vit2d.engine.data.decode import extents
from vit2d.engine.data.decode.decoder import Decoder
from vit2d.engine.data.decode.number_masks import as_numbers
from vit2d.engine.data.decode.tiff_segments import TiffSegments
from vit2d.engine.data.tiling import Side, blocks_of
from vit2d.engine.training import Preview
from vit2d.engine.training.setup import prepare
from vit2d.models import InputError
from vit2d.models.parallel import World
from vit2d.models.preprocessing import Preprocessing

LAYOUTS = {
    "tiles": {},
    "tiles of each band": {"interleave": "band", "compress": "lzw", "predictor": 2},
    "strips": {"tiled": False, "blockysize": 5},
    "uncompressed, big-endian": {"tiled": False, "compress": None, "endianness": "big", "interleave": "band"},
    "sparse": {"sparse_ok": True, "nodata": 9},
    "JPEG": {"compress": "jpeg", "photometric": "ycbcr"},
}


def opened(root, labels="mask", **settings):
    return open_data(DataConfig(source="masks", root=root, **settings), World(), Fields.of(labels))


def experiment_on(root, **more):
    return prepare(load_config(None, given=job(root) | more))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_box_of_a_tiff_is_that_of_the_whole_image(tmp_path, layout):
    generator = np.random.default_rng(0)
    values = generator.integers(10, 250, (3, 53, 70)).astype(np.uint8 if layout == "JPEG" else np.uint16)
    values[:, :32, :32] = 9
    path = write_geotiff(tmp_path / "a.tif", values, **LAYOUTS[layout])
    preprocessing = Preprocessing(value_range=(0, 255))
    whole = Decoder(3, preprocessing, 10**6).decode(path)
    read = ImageBoxes(path, Decoder(3, preprocessing, max_pixels=400)).read  # too few for the whole
    for _ in range(20):
        rows, columns = (slice(*sorted(generator.choice(side + 1, 2, replace=False).tolist())) for side in (53, 70))
        expected = np.asarray(whole)[rows, columns] if layout == "JPEG" else whole[:, rows, columns]
        np.testing.assert_array_equal(read((rows, columns)), expected)


def test_a_tiff_that_is_cut_short_is_damaged_there(tmp_path):
    for name, options in {"tiles": {"tile": (16, 16), "compression": "jpeg"}, "plain": {}}.items():
        path = tmp_path / f"{name}.tif"
        tifffile.imwrite(path, np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8), **options)
        path.write_bytes(path.read_bytes()[:-40])
        with pytest.raises(DamagedSample, match=rf"{name}\.tif cannot be read: it is cut short"):
            ImageBoxes(path, Decoder(3, Preprocessing(), 10**6)).read((slice(50, 64), slice(50, 64)))


def test_training_decodes_only_its_windows_tiles_and_covers_images_by_their_area(tmp_path):
    write_scenes(tmp_path, [(120, 120), (24, 36), (5, 12)])
    batches = experiment_on(tmp_path, **{"data.max_pixels": 1000}).batches
    assert batches.order.size == 100 + 6 + 1
    with patch.object(TiffSegments, "_segment", autospec=True, side_effect=TiffSegments._segment) as decode:
        inputs, targets = batches.read(0)
    assert 2 <= decode.call_count <= 8
    assert torch.equal(inputs[0] // 86, targets["mask"])


def test_masks_read_in_parts_give_the_same_census(tmp_path, monkeypatch):
    write_scenes(tmp_path)
    whole = opened(tmp_path)
    monkeypatch.setattr(extents, "_PIXELS_PER_SLAB", 100)
    parts = opened(tmp_path)
    assert parts.fingerprint == whole.fingerprint
    np.testing.assert_array_equal(parts.train.samples.labels, whole.train.samples.labels)


def test_windows_can_be_drawn_towards_rare_classes(tmp_path):
    write_scenes(tmp_path, [(120, 120)] * 3)
    masks = np.zeros((3, 1, 120, 120), np.uint8)
    masks[0, 0, 100, 17] = 1
    masks[2, 0, 3:9, 60:66] = 2
    for index, mask in enumerate(masks):
        write_geotiff(tmp_path / f"train/masks/{index}.tif", mask)

    def seen(share):
        read = experiment_on(tmp_path, **{"data.rare_class_windows": share}).batches.read
        random.seed(0)
        windows = [read(index)[1]["mask"] for index in range(0, 300, 2)]
        places = {tuple(place) for mask in windows for place in (mask == 1).nonzero().tolist()}
        return Counter(int(mask.max()) for mask in windows), places

    assert seen(0)[0][0] > 140
    counts, places = seen(0.5)
    assert 25 < counts[1] < 50
    assert 25 < counts[2] < 50
    assert len(places) > 10  # and not always the centre


def test_blocks_hold_each_pixel_once_with_all_windows_that_touch_it():
    generator = random.Random(0)
    for _ in range(200):
        overlap = generator.choice([0, 0.25, 0.5, 0.8])
        sizes = [generator.randint(1, 40) for _ in range(generator.choice([2, 3]))]
        scaled = [generator.choice([size, generator.randint(1, 40)]) for size in sizes]
        sides = tuple(Side(*pair, generator.randint(2, 9), overlap) for pair in zip(sizes, scaled, strict=True))
        seen = np.zeros(sizes, int)
        for block in blocks_of(sides, generator.randint(0, 9), generator.randint(1, 6)):
            seen[tuple(span.pixels for span in block)] += 1
            for side, span in zip(sides, block, strict=True):
                covers = [set(range(side.size)[side.covered(window)]) for window in range(len(side.starts))]
                pixels = set(range(side.size)[span.pixels])
                assert {window for window, cover in enumerate(covers) if cover & pixels} <= set(span.windows)
                assert pixels <= set().union(*covers)
        assert (seen == 1).all()


def test_a_scene_is_blended_in_narrow_blocks_at_little_extra_cost():
    sides = (Side(100_000, 100_000, 512, 0.25),) * 2
    blocks = blocks_of(sides, most_across=64, ranks=8)
    counts = [len(rows.windows) * len(columns.windows) for rows, columns in blocks]
    assert max(len(columns.windows) for _, columns in blocks) <= 65
    assert len(blocks) % 8 == 0
    assert sum(counts) < 1.05 * len(sides[0].starts) ** 2


def test_a_part_of_a_resize_is_torchs():
    values = torch.randn(2, 11, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for new, start in product((3, 11, 17, 40), range(3)):
        resize = Resize(11, new, slice(start, max(start + 1, new - 2)))
        part = values[:, resize.sources]
        for method, mode in ((resize.linear, "linear"), (resize.nearest, "nearest-exact")):
            expected = F.interpolate(values[None], new, mode=mode)[0, :, resize.span]
            torch.testing.assert_close(method(part, 1, resize.sources.start), expected)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ({"transform": Affine(10, 0, 500_005, 0, -10, 4_000_000)}, "corners are up to 0.5 pixels apart"),
        ({"transform": Affine(20, 0, 500_000, 0, -20, 4_000_000)}, "corners are up to 50.0 pixels apart"),
        ({"crs": "EPSG:32631"}, "in another coordinate system"),
        ({"transform": Affine(10 + 1e-9, 0, 500_000.01, 0, -10, 4_000_000)}, None),
        ({"crs": "+proj=utm +zone=30 +ellps=WGS84"}, None),
    ],
)
def test_a_mask_on_another_grid_is_refused(tmp_path, place, message):
    mask = write_scenes(tmp_path)[0]
    write_geotiff(tmp_path / "val/masks/0.tif", mask, **PLACE | place)
    if message is None:
        assert len(opened(tmp_path).val) == 3
        return
    with pytest.raises(InputError, match=rf"val/masks/0\.tif lies on another grid than its image.*{message}"):
        opened(tmp_path)


def with_gap(path, values, marker):
    """Writes a GeoTIFF whose first five rows have no data, and hold other values unless a value marks them."""
    has_data = np.full(values.shape[1:], 255, np.uint8)
    has_data[:5] = 0
    if marker == "value":
        return write_geotiff(path, np.where(has_data, values, 255), nodata=255)
    if marker == "alpha":
        return write_geotiff(path, np.concatenate([values, has_data[None]]), alpha="yes")
    write_geotiff(path, values)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=marker == "mask"), rasterio.open(path, "r+") as file:
        file.write_mask(has_data)
    assert Path(f"{path}.msk").exists() == (marker == "mask file")
    return path


@pytest.mark.parametrize("marker", ["value", "alpha", "mask", "mask file"])
@pytest.mark.parametrize("kind", ["images", "masks"])
def test_a_gap_in_an_image_or_its_mask_is_neither_learnt_nor_scored(tmp_path, kind, marker):
    (mask,) = write_scenes(tmp_path, [(12, 12)])
    path = tmp_path / f"val/{kind}/0.tif"
    with rasterio.open(path) as file:
        values = file.read().clip(max=254)
    with_gap(path, values, marker)
    for fit in ("windows", "resize"):
        inputs, targets = experiment_on(tmp_path, **{"data.fit": fit}).validation.batches.read(0)
        assert (targets["mask"][:5] == -1).all()
        np.testing.assert_array_equal(targets["mask"][5:], mask[0, 5:])
        assert (len(inputs[:, :5].unique()) <= 3) == (kind == "images")  # the mean colour
    has_data = experiment_on(tmp_path, task="pixel_regression").validation.batches.read(0)[1]["has_data"]
    assert has_data[0].all(1).tolist() == [False] * 5 + [True] * 7


def hills(highest):
    rows, columns = np.mgrid[:64, :64]
    return (highest * (np.sin(rows / 9) * np.cos(columns / 7) + 1) / 2).round()


def test_heights_in_whole_metres_are_no_classes(tmp_path):
    def write(name, values):
        write_masks(tmp_path / name, 2, (64, 64), lambda _, stem: Image.fromarray(values).save(f"{stem}.tif"))
        return tmp_path / name

    heights = write("heights", hills(33).astype(np.uint8))
    with pytest.raises(Unsettled, match=r"34 values .* pixel_regression") as refusal:
        opened(heights)
    assert len(opened(heights, **refusal.value.choices[0]).classes) == 34
    assert opened(heights, "pixel_numbers").classes == ["value"]
    with pytest.raises(InputError, match=r"not whole.*pixel_regression"):
        opened(write("fractions", hills(33).astype(np.float32) / 2))
    regions = np.random.default_rng(0).permutation(64).reshape(8, 8).repeat(8, 0).repeat(8, 1).astype(np.uint8) % 34
    assert len(opened(write("regions", regions)).classes) == 34


def test_a_value_that_may_mean_no_data_is_asked_about(tmp_path):
    depths = (800 + hills(2000)).astype(np.uint16)
    depths[:5] = 0
    depths[9, 9] = 65535
    write_masks(tmp_path, 2, (64, 64), lambda _, stem: Image.fromarray(depths).save(f"{stem}.png"))
    with pytest.raises(Unsettled, match=r"hold 0 \(7.81%\) and 65535") as refusal:
        opened(tmp_path, "pixel_numbers")
    with pytest.raises(Unsettled, match=r"ignore_value: \[0, 65535\]"):
        opened(tmp_path, "pixel_numbers", ignore_value=0)
    ignoring, keeping = (opened(tmp_path, "pixel_numbers", **choice).val[0]["mask"] for choice in refusal.value.choices)
    np.testing.assert_array_equal(as_numbers(keeping, 0)[0], depths)
    np.testing.assert_array_equal(as_numbers(ignoring, 0)[0], np.where(depths % 65535, depths, np.nan))


def test_either_of_two_kinds_of_file_could_hold_the_numbers(tmp_path):
    for number in range(3):
        Image.new("RGB", (64, 64), (number, 90, 200)).save(tmp_path / f"frame-{number}.color.jpg")
        Image.fromarray(hills(900).astype(np.uint16)).save(tmp_path / f"frame-{number}.depth.png")
    with pytest.raises(Unsettled, match="in several ways") as refusal:
        opened(tmp_path, "pixel_numbers")
    assert {choice["masks"] for choice in refusal.value.choices} == {"{id}.color.jpg", "{id}.depth.png"}
    data = load_config("pixel_regression.yaml", [f"data.root={tmp_path}", "data.masks={id}.depth.png"]).data
    assert open_data(data, World(), Fields.of("pixel_numbers")).train[0]["image"].suffix == ".jpg"


def test_numbers_as_people_save_them(tmp_path):
    numbers = np.float32([hills(30), -hills(7)])
    numbers[:, 3] = np.nan
    forms = {
        "first.npy": lambda path: np.save(path, numbers),
        "last.npy": lambda path: np.save(path, np.moveaxis(numbers, 0, 2).astype(np.float64)),
        "tagged.tif": lambda path: write_geotiff(path, np.nan_to_num(numbers, nan=-99).astype(np.int16), nodata=-99),
        "lowest.tif": lambda path: write_geotiff(path, np.nan_to_num(numbers, nan=np.finfo(np.float32).min)),
    }
    for name, save in forms.items():
        write_masks(tmp_path / name, 1, (64, 64), lambda _, stem, n=name, s=save: s(stem.with_suffix(n[-4:])))
        np.testing.assert_array_equal(as_numbers(opened(tmp_path / name, "pixel_numbers").val[0]["mask"], 0), numbers)
    colours = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
    write_masks(tmp_path / "shown", 1, save=lambda _, stem: Image.fromarray(colours).save(f"{stem}.png"))
    with pytest.raises(InputError, match="it is in colour"):
        opened(tmp_path / "shown", "pixel_numbers")


def test_the_check_reads_every_tile_of_a_scene(tmp_path):
    write_scenes(tmp_path, [(64, 64), (12, 12)])
    path = tmp_path / "train/images/0.tif"
    with rasterio.open(path) as file:
        offset = int(file.get_tag_item("BLOCK_OFFSET_3_3", "TIFF", bidx=1))
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(30))
    config = load_config(None, given=job(tmp_path) | {"data.max_pixels": 1000})
    (problem,) = Preview.of(config).unreadable_samples()
    assert "train/images/0.tif cannot be read" in problem
