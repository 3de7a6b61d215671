"""Blended windows against MONAI's, and the scores and files that come of them."""

import json
import resource
import signal
import sys
from unittest.mock import patch

import numpy as np
import pytest
import rasterio
import torch
import torch.nn.functional as F
from PIL import Image
from rasterio.control import GroundControlPoint
from sklearn import metrics

from tests.support.dense import (
    PLACE,
    VOLUME_MODEL,
    import_monai,
    job,
    randomised_experiment,
    run_job,
    write_geotiff,
    write_scenes,
    write_volumes,
)
from tests.support.reference import assert_equal
from tests.support.runs import cli, command, without_pictures
from tests.support.stored import MASK_VALUES, write_segmenter
from vit2d.engine import Predictor, Task, loaders
from vit2d.engine.data import whole
from vit2d.engine.inference import evaluate, evaluating
from vit2d.engine.inference.blending import Blender, gaussian_weights
from vit2d.engine.inference.tiff_writer import TiffWriter

slow = pytest.mark.slow
GRIDS = [
    (1, {}),
    (4, {"grid": "2x2"}),
    (4, {"grid": "2x2", "token_split": 2}),
    pytest.param(4, {"grid": "4x1", "token_split": 1, "memory": "saving"}, marks=slow),
]


def blend_both_ways(given):
    """Returns the scores, each image's blended logits and its mask, and the whole inputs with the model's function."""
    with patch.object(loaders, "_MOST_WINDOWS_ACROSS", 3):
        experiment = randomised_experiment(given)
    task_model = experiment.task_model
    loader = experiment.validation
    scenes = loader.windows.scenes
    blender = Blender(task_model, loader.blocks)
    with evaluating(task_model):
        own = [piece for batch in loader.batches.one_epoch() for *_, piece in blender.run(batch) if piece]
        blended = [torch.full((3, *sizes.own), torch.nan, dtype=torch.float64) for sizes in loader.windows.sizes]
        for pieces in task_model.grid.world.collect(own):
            for image, extent, values in pieces:
                assert blended[image][:, *extent].isnan().all()
                blended[image][:, *extent] = values

        # Each rank runs every window for MONAI.
        expected = []
        weights = gaussian_weights(task_model.architecture.sample_shape[1:])
        for index, sizes in enumerate(loader.windows.sizes):
            inputs = task_model.preprocessing.normalise(scenes[index].read(whole(sizes.own)))
            inputs = inputs.transpose(0, 1) if inputs.ndim == 4 else inputs
            logits = import_monai().inferers.sliding_window_inference(
                inputs[None].double(),
                task_model.architecture.sample_shape[1:],
                sw_batch_size=64,
                predictor=lambda windows: task_model.model.bands.all_gather(task_model.model(windows), 2),
                overlap=task_model.config.data.window_overlap,
                roi_weight_map=weights,
            )
            expected.append(logits[0])
    masks = [scenes[index].labels(whole(sizes.own))["mask"].numpy() for index, sizes in enumerate(loader.windows.sizes)]
    return evaluate(task_model, loader).scores, blended, expected, masks


@pytest.mark.parametrize(("processes", "parallel"), GRIDS, ids=str)
@pytest.mark.parametrize("kind", ["scenes", "volumes"])
def test_blending_is_monais(ranks, tmp_path, kind, processes, parallel):
    """The first image is cut into blocks, both to save memory and to give each row some."""
    given = job(tmp_path, parallel=parallel)
    if kind == "scenes":
        write_scenes(tmp_path, [(31, 70), (12, 12), (12, 17)])
    else:
        write_volumes(tmp_path, [(43, 13, 10), (12, 8, 6), (12, 9, 7)])
        given = job(tmp_path, model=VOLUME_MODEL, parallel=parallel) | {"data.window_overlap": 0.55}
    scores, blended, expected, masks = ranks(processes, blend_both_ways, given)[0]
    for found, wanted in zip(blended, expected, strict=True):
        assert_equal(found, wanted)
    logits = torch.cat([one.flatten(1) for one in expected], dim=1).T
    true = np.concatenate([mask.ravel() for mask in masks])
    assert scores["samples"] == 3
    assert scores["loss"] == pytest.approx(F.cross_entropy(logits, torch.tensor(true).long()).item(), rel=1e-9)
    assert scores["pixel_accuracy"] == pytest.approx(100 * metrics.accuracy_score(true, logits.argmax(1)))


@pytest.mark.parametrize("shape", [(12, 12), (224, 112), (6, 8, 12)])
def test_the_weights_are_monais_without_its_floor(shape):
    expected = import_monai().data.utils.compute_importance_map(shape, "gaussian")
    assert torch.equal(gaussian_weights(shape).clamp(min=1e-3), expected)
    assert gaussian_weights(shape).min() < 1e-4


def scores_of(given):
    experiment = randomised_experiment(given)
    return evaluate(experiment.task_model, experiment.validation).scores


def test_a_datasets_float_tensors_are_blended_also_where_a_row_runs_out_of_windows(ranks, tmp_path):
    generator = torch.Generator().manual_seed(0)
    rows = [
        (torch.randn(3, 12, width, generator=generator), torch.arange(12 * width).view(12, -1) % 2)
        for width in (30, 9, 9)
    ]
    given = job(tmp_path) | {"data": {"source": "custom", "train": rows, "val": rows, "classes": ["a", "b"]}}
    found = ranks(4, scores_of, given | {"parallel.grid": "4x1"})[0]
    assert found == pytest.approx(scores_of(given), rel=1e-9)


def predict_scene(weights, source, output):
    command("predict", weights, source, "--output", output, "--set", "train.batch_size=8", "--set", "data.workers=0")


@pytest.fixture
def scene(tmp_path):
    """Wider than a tile of the output, with a corner that has no data."""
    write_segmenter(tmp_path / "w.safetensors")
    values = np.random.default_rng(0).integers(1, 256, (3, 30, 270), dtype=np.uint8)
    values[:, :7, :9] = 0
    values[0, 20] = 0  # one band alone, as in a dark colour
    return write_geotiff(tmp_path / "in/scene.tif", values, nodata=0)


@pytest.mark.parametrize("processes", [1, 4])
def test_a_geotiff_gives_a_tiled_geotiff_on_its_place_with_its_gaps(ranks, tmp_path, scene, processes):
    ranks(processes, predict_scene, tmp_path / "w.safetensors", scene, tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["scene.tif"]
    (record,) = Predictor(tmp_path / "w.safetensors")(scene)
    with rasterio.open(tmp_path / "out/scene.tif") as file:
        assert (file.crs, file.transform, file.nodata) == (PLACE["crs"], PLACE["transform"], 255)
        assert (file.block_shapes, file.compression.name) == ([(256, 256)], "deflate")
        written = file.read(1)
    assert (written == 255).sum() == (written[:7, :9] == 255).sum() == 63
    assert len(np.unique(written)) > 2
    np.testing.assert_array_equal(written, np.array([*MASK_VALUES, 255])[record["mask"]])


def test_a_png_with_a_world_file_keeps_its_place(tmp_path, capsys, scene):
    folder = tmp_path / "pictures"
    folder.mkdir()
    Image.new("RGB", (20, 14)).save(folder / "a.png")
    (folder / "a.pgw").write_text("10\n0\n0\n-10\n500005\n3999995\n")
    (folder / "notes.txt").touch()
    status, _, errors = cli(capsys, "predict", tmp_path / "w.safetensors", folder, "--output", tmp_path / "out")
    assert status == 0
    assert f"passed over in {folder}: 1 .txt\n" in errors
    with rasterio.open(tmp_path / "out/a.tif") as file:
        assert file.transform == PLACE["transform"]


def test_control_points_stay_and_a_tiff_without_coordinates_gives_a_png_unless_it_is_huge(tmp_path, capsys, scene):
    values = np.ones((3, 40, 40), np.uint8)
    points = [
        GroundControlPoint(row, column, 3 + column / 99, 50 - row / 99) for row, column in ((0, 0), (0, 9), (9, 0))
    ]
    write_geotiff(tmp_path / "other/points.tif", values, transform=None, crs="EPSG:4326", gcps=points)
    with pytest.warns(rasterio.errors.NotGeoreferencedWarning):
        write_geotiff(tmp_path / "other/huge.tif", values, transform=None, crs=None)
    Image.new("RGB", (20, 14)).save(tmp_path / "other/plain.tif")
    limit = ["--set", "data.max_pixels=1000"]
    assert (
        cli(capsys, "predict", tmp_path / "w.safetensors", tmp_path / "other", "--output", tmp_path / "out", *limit)[0]
        == 0
    )
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"points.tif", "huge.tif", "plain.png"}
    with rasterio.open(tmp_path / "out/points.tif") as file:
        assert [(point.x, point.y) for point in file.gcps[0]] == [(point.x, point.y) for point in points]


def predict_on_a_full_disk(*arguments):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2500, limits[1]))
    try:
        return cli(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_an_unfinished_file_never_has_its_name(tmp_path, capsys, scene):
    out = tmp_path / "out"
    arguments = ["predict", tmp_path / "w.safetensors", scene, "--output", out, "--set", "data.workers=0"]
    status, _, errors = predict_on_a_full_disk(capsys, *arguments)
    assert (status, list(out.iterdir())) == (1, [])
    assert "scene.tif" in errors

    left = {}

    def as_if_killed(writer):
        left.update({path: path.read_bytes() for path in out.iterdir()})
        raise OSError("killed")

    with patch.object(TiffWriter, "finish", as_if_killed):
        cli(capsys, *arguments)
    ((path, content),) = left.items()
    assert path.name.startswith(".")
    path.write_bytes(content)
    assert cli(capsys, *arguments)[0] == 0
    assert [path.name for path in out.iterdir()] == ["scene.tif"]


def test_without_rasterio_the_message_has_the_line_to_install(tmp_path, capsys, scene):
    with patch.dict(sys.modules, rasterio=None):
        status, _, errors = cli(capsys, "predict", tmp_path / "w.safetensors", scene, "--output", tmp_path / "out")
    assert status == 1
    assert "pip install rasterio" in errors


def damage_last_tile(path):
    with rasterio.open(path) as file:
        offset = int(file.get_tag_item("BLOCK_OFFSET_3_2", "TIFF", bidx=1))
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(8))


def score_and_predict(root, *settings):
    options = [word for setting in settings for word in ("--set", setting)]
    command("eval", root / "run", "--output", root / "scores.json", *options)
    command("predict", root / "run", root / "val/images", "--output", root / "out", *options)


@pytest.mark.filterwarnings("ignore:skipped")
@without_pictures()
def test_a_scene_with_one_damaged_tile_is_refused_or_skipped_whole(ranks, tmp_path):
    masks = write_scenes(tmp_path)
    run_job(job(tmp_path))
    damage_last_tile(tmp_path / "val/images/0.tif")
    ranks(4, score_and_predict, tmp_path, "data.skip_damaged=true", "train.batch_size=4")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert (scores["samples"], scores["skipped"]) == (2, 1)
    assert sum(line["pixels"] for line in scores["classes"]) == masks[1].size + masks[2].size
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"1.tif", "2.tif"}
    with pytest.raises(RuntimeError, match=r"images/0\.tif cannot be read.*skip_damaged"):
        ranks(4, score_and_predict, tmp_path)


def test_a_mask_that_fails_on_one_rank_stops_all(ranks, tmp_path):
    write_scenes(tmp_path)
    messages = ranks(4, evaluate_after_damage, tmp_path)
    assert len(set(messages)) == 1
    assert "masks/0.tif cannot be read" in messages[0]


def evaluate_after_damage(root):
    experiment = randomised_experiment(job(root))
    experiment.task_model.grid.world.on_first_rank(lambda: damage_last_tile(root / "val/masks/0.tif"))
    with pytest.raises(ValueError, match="skip_damaged") as refusal:
        evaluate(experiment.task_model, experiment.validation)
    return str(refusal.value)


class Threshold(Task):
    """A dense Task of the user's own, whose windows are not blended."""

    labels = "mask"

    def loss(self, outputs, batch):
        return outputs.sum(1)

    def measure(self, outputs, batch):
        return {"pixels": (batch.targets["label"] >= 0).sum((1, 2))}

    def scores(self, rows):
        return {"pixels": rows["pixels"].sum()}

    def predict(self, outputs, batch):
        return [{"mask": mask} for mask in (255 * batch.inputs[:, 0]).round().int().numpy() // 86]


@without_pictures()
def test_a_task_of_your_own_answers_for_each_pixel_once(tmp_path):
    masks = write_scenes(tmp_path)
    result = run_job(job(tmp_path, Threshold()) | {"data.mean": 0, "data.std": 1})
    assert result.scores["val_pixels"] == sum(mask.size for mask in masks)
    (tmp_path / "own.py").write_text(f"from {__name__} import Threshold\ntask = Threshold()\n")
    records = Predictor(tmp_path / "run", config=tmp_path / "own.py")(tmp_path / "val/images")
    for record, mask in zip(records, masks, strict=True):
        np.testing.assert_array_equal(record["mask"], mask[0])
