"""Pixels of more than 8 bits, and any number of bands, from the file to the model."""

import json

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from tests.support.reference import assert_equal
from tests.support.runs import as_options, cli, losses, metrics, prepared, train
from vit2d.engine.data import DamagedSample, fits_in_bytes
from vit2d.engine.data.decode.decoder import Decoder
from vit2d.models import InputError, load_model
from vit2d.models.architecture import Architecture
from vit2d.models.preprocessing import Preprocessing

VALUES = np.random.default_rng(0).integers(4096, size=(6, 7, 13))


def decoded(path, channels, value_range=(0, 4095)):
    """[height, width, channels], in the file's units."""
    low, high = value_range
    picture = Decoder(channels, Preprocessing(value_range=value_range).for_channels(channels), 10**6).decode(path)
    return picture.permute(1, 2, 0).double().numpy() * (high - low) + low


def page_by_page(path, values):
    for band in np.moveaxis(values, 2, 0):
        tifffile.imwrite(path, band, append=True)


WRITERS = {
    "interleaved": lambda path, v: tifffile.imwrite(path, v, photometric="minisblack", planarconfig="contig"),
    "planar": lambda path, v: tifffile.imwrite(
        path, np.moveaxis(v, 2, 0), photometric="minisblack", planarconfig="separate"
    ),
    "pages": page_by_page,
    "ImageJ": lambda path, v: tifffile.imwrite(path, np.moveaxis(v, 2, 0), imagej=True),
    "any array": tifffile.imwrite,
    "compressed tiles": lambda path, v: tifffile.imwrite(
        path, v, photometric="minisblack", planarconfig="contig", compression="lzw", tile=(16, 16), byteorder=">"
    ),
    "npy, bands last": lambda path, v: np.save(path.open("wb"), v),
    "npy, bands first": lambda path, v: np.save(path.open("wb"), np.moveaxis(v, 2, 0)),
}


@pytest.mark.parametrize("dtype", ["uint16", "int16", "float32"])
@pytest.mark.parametrize("writer", WRITERS)
def test_every_value_of_every_band_arrives(tmp_path, writer, dtype):
    values = (VALUES - (0 if dtype == "uint16" else 1024)).astype(dtype)
    WRITERS[writer](tmp_path / "a", values)
    np.testing.assert_allclose(decoded(tmp_path / "a", 13, (-1024, 4095)), values, atol=1e-3)
    with pytest.raises(DamagedSample, match=r"bands or pages, and the model takes 3 channels: see model\.in_chans"):
        decoded(tmp_path / "a", 3)


def test_png_keeps_16_bits_of_each_colour_and_grey_fills_three_channels(tmp_path):
    values = VALUES[..., :3].astype(np.uint16)
    (tmp_path / "colour.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))
    Image.fromarray(values[..., 0]).save(tmp_path / "grey.png")
    tifffile.imwrite(tmp_path / "packed.tif", values[..., 0], bitspersample=12)
    np.testing.assert_allclose(decoded(tmp_path / "colour.png", 3), values, atol=1e-3)
    for name in ("grey.png", "packed.tif"):
        np.testing.assert_allclose(decoded(tmp_path / name, 3), values[..., :1].repeat(3, 2), atol=1e-3)


def test_what_has_no_data_is_zero_to_the_model(tmp_path):
    values = np.array([[np.nan, -9999, 30, np.inf]], np.float32)
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "-9999")])
    preprocessing = Preprocessing((0.25,), (0.5,), value_range=(10, 30))
    assert preprocessing.normalise(Decoder(1, preprocessing, 99).decode(tmp_path / "a.tif")).tolist() == [
        [[0, 0, 1.5, 0]]
    ]


def write_scans(root, convert, bands=1):
    generator = np.random.default_rng(0)
    for number in range(24):
        (folder := root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        values = generator.integers(128 + 128 * (number % 2), size=(8, 8, bands))
        values[0, :2] = [[0], [255]]
        tifffile.imwrite(folder / f"{number}.tif", convert(values.squeeze()), photometric="minisblack")
    return f"data.source=folder data.root={root} model.in_chans={bands} data.crop_pct=1"


FORMS = {
    (0, 4080): lambda values: (16 * values).astype(np.uint16),
    (-1000, 1040): lambda values: (8 * values - 1000).astype(np.int16),
    (0, 1.01): lambda values: (values * 1.01 / 255).astype(np.float32),
}


@pytest.mark.parametrize("span", FORMS)
def test_the_same_pictures_train_alike_in_any_depth_and_the_weights_keep_the_range(tmp_path, capsys, span):
    same = "data.mean=0.4 data.std=0.3 augment.hflip=0.5 augment.vflip=0.5 augment.quarter_turns=true"
    train(tmp_path / "bytes", f"{write_scans(tmp_path / 'a', np.uint8)} {same}")
    train(tmp_path / "deep", f"{write_scans(tmp_path / 'b', FORMS[span])} {same}")
    assert losses(tmp_path / "deep") == pytest.approx(losses(tmp_path / "bytes"), rel=1e-4)
    assert "values from {:g} to {:g}".format(*span) in (tmp_path / "deep/train.log").read_text()
    assert load_model(tmp_path / "deep")[1].preprocessing.value_range == pytest.approx(span)
    assert load_model(tmp_path / "bytes")[1].preprocessing.value_range is None
    answers = [
        json.loads(cli(capsys, "predict", tmp_path / run, tmp_path / data / "a/0.tif", "--format", "jsonl")[1])
        for run, data in (("bytes", "a"), ("deep", "b"))
    ]
    assert answers[1]["probability"] == pytest.approx(answers[0]["probability"], rel=1e-4)


def test_bands_are_standardised_and_statistics_may_be_in_the_files_units(tmp_path):
    settings = write_scans(tmp_path / "data", lambda values: (values * np.arange(1, 6) + 100).astype(np.uint16), 5)
    inputs = torch.cat([batch.inputs for batch in prepared(tmp_path / "run", settings).batches.one_epoch()])
    assert inputs.mean((0, 2, 3)).abs().max() < 0.05
    assert (inputs.std((0, 2, 3)) - 1).abs().max() < 0.05
    experiment = prepared(
        tmp_path / "run", f"{settings} data.mean=500 data.std=200 train.shuffle=false data.val_fraction=0"
    )
    values = torch.tensor(tifffile.imread(tmp_path / "data/a/0.tif").astype(np.float32))
    expected = (values.permute(2, 0, 1) - 500) / 200
    assert_equal(next(experiment.batches.one_epoch()).inputs[0], expected, 1e-5)
    assert_equal(experiment.task_model.preprocessing.apply(values.numpy(), (8, 8)), expected, 1e-5)
    with pytest.raises(InputError, match=r"data.mean has 4 values, and the model takes 5"):
        prepared(tmp_path / "run", f"{settings} data.mean=[1,2,3,4]")


def test_a_stray_value_does_not_set_the_range_and_two_scales_are_refused(tmp_path):
    settings = write_scans(tmp_path / "data", np.float32)
    tifffile.imwrite(tmp_path / "data/a/0.tif", np.pad(np.ones((6, 6), np.float32) * 100, 1, constant_values=-9999))
    assert prepared(tmp_path / "run", f"{settings} data.val_fraction=0").task_model.preprocessing.value_range == (
        0,
        255,
    )
    tifffile.imwrite(tmp_path / "data/a/0.tif", np.full((8, 8), 0.5, np.float32))
    with pytest.raises(InputError, match=r"0\.tif has values up to 0\.5 and .* up to 255"):
        prepared(tmp_path / "run", f"{settings} data.val_fraction=0")


def test_weights_without_a_range_refuse_deep_pixels_until_it_is_set(tmp_path, capsys):
    train(tmp_path / "run", write_scans(tmp_path / "bytes", np.uint8))
    write_scans(tmp_path / "deep", FORMS[0, 4080])

    def predict(data, *settings):
        options = as_options(" ".join(["data.skip_damaged=true", *settings]))
        return cli(capsys, "predict", tmp_path / "run", tmp_path / data / "a/0.tif", "--format", "jsonl", *options)

    status, _, errors = predict("deep")
    assert status
    assert "uint16 pixels, and the model records no range" in errors
    found = json.loads(predict("deep", "data.value_range=[0,4080]")[1])
    assert found["probability"] == pytest.approx(json.loads(predict("bytes")[1])["probability"], rel=1e-4)


def test_with_an_assumed_range_unsigned_integers_span_their_type(tmp_path):
    values = VALUES[..., 0].astype(np.uint16)
    Image.fromarray(values).save(tmp_path / "a.png")
    preprocessing = Preprocessing(assumed_range="type")
    assert not fits_in_bytes(Architecture(), preprocessing, training=True)
    np.testing.assert_allclose(Decoder(1, preprocessing, 99).decode(tmp_path / "a.png")[0], values / 65535, atol=1e-7)


def resume(output, settings):
    train(output, settings)


def test_a_run_on_many_bands_keeps_its_range_and_losses_on_another_grid(ranks, tmp_path):
    settings = write_scans(tmp_path / "data", FORMS[-1000, 1040], 5)
    settings += " augment.crop=resized augment.vflip=0.5 augment.mixup=1 augment.random_erasing=0.5"
    train(tmp_path / "whole", settings)
    train(tmp_path / "stopped", f"{settings} train.max_steps=2")
    ranks(4, resume, tmp_path / "stopped", settings)
    assert losses(tmp_path / "stopped") == pytest.approx(losses(tmp_path / "whole"), rel=1e-5)


def test_a_mask_turns_with_its_bands(tmp_path):
    generator = np.random.default_rng(0)
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    for number in range(10):
        mask = generator.integers(2, size=(12, 12), dtype=np.uint8)
        np.save(tmp_path / f"images/{number}.npy", (1000.0 * mask[..., None]).repeat(5, 2))
        Image.fromarray(mask).save(tmp_path / f"masks/{number}.png")
    settings = f"task=segmentation data.source=masks data.root={tmp_path} model.in_chans=5"
    settings += (
        " augment.hflip=0.5 augment.vflip=0.5 augment.quarter_turns=true augment.crop=none train.label_smoothing=0"
    )
    for batch in prepared(tmp_path / "run", settings).batches.between(1, 4):
        assert torch.equal(batch.inputs[:, 4] > 0, batch.targets["mask"] == 1)
    train(tmp_path / "run", settings)
    assert metrics(tmp_path / "run")[-1]["val_samples"] == 1


def test_a_tiff_whose_zero_is_white_is_the_same_picture_at_any_depth(tmp_path):
    shades = (VALUES[..., 0] // 16).astype(np.uint8)
    tifffile.imwrite(tmp_path / "8.tif", shades, photometric="miniswhite")
    tifffile.imwrite(tmp_path / "16.tif", shades * np.uint16(257), photometric="miniswhite")
    deep = decoded(tmp_path / "16.tif", 1, (0, 65535))[..., 0] / 257
    assert deep == pytest.approx(np.asarray(Image.open(tmp_path / "8.tif")), abs=1e-3)


@pytest.mark.parametrize("values", [VALUES + 5000.0, VALUES / 4095, VALUES * np.nan])
def test_an_image_on_another_scale_gets_a_warning(tmp_path, values):
    tifffile.imwrite(tmp_path / "a.tif", values[..., 0])
    with pytest.warns(UserWarning, match="another scale than 0 to 4095"):
        decoded(tmp_path / "a.tif", 1)


RGB = np.random.default_rng(1).integers(1, 200, size=(32, 32, 3), dtype=np.uint8)
MEAN = [124, 116, 104]


def as_bytes(path, channels=3):
    return np.asarray(Decoder(channels, Preprocessing().for_channels(channels), 10**6).decode(path))


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "CMYK", "YCbCr"])
@pytest.mark.parametrize("channels", [1, 3])
def test_an_ordinary_tiff_is_what_pillow_wrote(tmp_path, mode, channels):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / "a.tif")
    expected = image.convert("RGB").convert("L" if channels == 1 else "RGB")
    assert (as_bytes(tmp_path / "a.tif", channels) == np.asarray(expected)).all()


def test_a_tiff_of_8_bits_keeps_its_values_and_its_gaps(tmp_path):
    path = tmp_path / "a.tif"
    infrared = RGB[..., :1].copy()
    infrared[0, 0] = 0
    tifffile.imwrite(path, np.dstack([RGB, infrared]), photometric="rgb", extrasamples=["unassalpha"])
    with pytest.warns(UserWarning, match="in_chans=4"):
        assert (as_bytes(path) == np.where(infrared == 0, MEAN, RGB)).all()

    tile = RGB[:16, :16].copy()
    tile[0, 0, 0] = 0
    layout = {"shape": (32, 32, 3), "dtype": "uint8", "tile": (16, 16), "photometric": "rgb"}
    tifffile.imwrite(
        path, iter([tile, None, None, tile]), **layout, compression="lerc", extratags=[(42113, "s", 0, "0")]
    )
    assert (as_bytes(path)[:16, :16] == tile).all()
    assert (as_bytes(path)[:16, 16:] == MEAN).all()


def test_a_range_that_clips_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("vit2d.engine.data.survey._FILES", 2)
    for number in range(8):
        (tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        values = np.arange(64, dtype=np.uint16).reshape(8, 8) + 100 * number
        tifffile.imwrite(tmp_path / "data" / "ab"[number % 2] / f"{number}.tif", values)
    data = {"source": "folder", "root": tmp_path / "data", "val_fraction": 0}
    with pytest.raises(InputError, match=r"(?s)of the values in 6 further samples lie beyond .*value_range: \["):
        prepared(tmp_path / "run", data=data)
    assert prepared(tmp_path / "run", data=data | {"value_range": [0, 300]}).task_model.preprocessing.value_range == (
        0,
        300,
    )
