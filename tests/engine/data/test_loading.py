"""The loader: what travels, who decodes, and what a run says of it."""

import json
import os
import socket
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from sklearn.datasets import load_sample_image
from timm.data import create_transform
from torchvision.transforms.v2.functional import resized_crop

from tests.support.images import open_image
from tests.support.reference import assert_equal
from tests.support.runs import metrics, prepared, train
from vit2d.engine.config import AugmentConfig, DataConfig
from vit2d.engine.data import ImageTransform, cores, transforms, workers
from vit2d.engine.data import loader as loader_module
from vit2d.engine.training import loader_watch
from vit2d.models import InputError
from vit2d.models.architecture import Architecture
from vit2d.models.preprocessing import Preprocessing


def test_images_travel_as_bytes_and_evaluation_has_timms_pixels(tmp_path):
    for name in ("china", "flower"):
        (tmp_path / "val" / name).mkdir(parents=True)
        Image.fromarray(load_sample_image(f"{name}.jpg")).save(tmp_path / "val" / name / "0.jpg")
    settings = f"data.source=folder data.root={tmp_path} data.train=val model.img_size=32"
    batches = prepared(tmp_path / "run", f"{settings} data.crop_pct=0.875").validation.batches
    assert batches[1].inputs.dtype == torch.uint8
    timms = create_transform(32, interpolation="bicubic", crop_pct=0.875)
    expected = torch.stack([timms(Image.open(path)) for path in sorted(tmp_path.glob("val/*/*"))])
    assert torch.equal(next(batches.one_epoch()).inputs, expected)


@pytest.mark.parametrize(("orientation", "progressive"), [(1, False), (1, True), (6, False)])
def test_a_large_jpeg_that_is_decoded_in_part_shows_the_chosen_box(tmp_path, monkeypatch, orientation, progressive):
    exif, box = Image.Exif(), (200, 136, 1120, 1280)
    exif[0x0112] = orientation
    Image.fromarray(load_sample_image("china.jpg")).resize((2400, 1600)).save(
        tmp_path / "a.jpg", exif=exif, progressive=progressive
    )
    monkeypatch.setattr(transforms.ImageTransform, "_random_box", lambda *_: box)
    augment = AugmentConfig(crop="resized")
    ours = ImageTransform(Architecture(img_size=64), Preprocessing(), DataConfig(), augment, as_bytes=True)
    sample = {"image": tmp_path / "a.jpg"}
    expected = resized_crop(open_image(tmp_path / "a.jpg", 10**7), *box, [64, 64], Image.Resampling.BICUBIC)
    assert np.abs(ours(sample)["image"].permute(1, 2, 0).numpy() - np.int16(expected)).mean() < 1
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-2000])  # far below the box
    with pytest.raises(InputError, match="truncated"):
        ours(sample)


def test_odd_metadata_costs_no_picture(tmp_path):
    picture, text = Image.new("RGB", (16, 8)), PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    picture.save(tmp_path / "a.png", pnginfo=text)
    # Two tags: a rotation, and a resolution that is stored as text.
    tags = b"\x12\x01\x03\0\x01\0\0\0\x06\0\0\0" + b"\x1a\x01\x02\0\x03\0\0\x0072\0\0"
    picture.save(tmp_path / "b.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4))
    assert [open_image(tmp_path / name, 200).size for name in ("a.png", "b.jpg")] == [(16, 8), (8, 16)]


def test_a_thin_strip_is_not_enlarged_whole(monkeypatch):
    sizes, resize = [], Image.Image.resize
    monkeypatch.setattr(
        Image.Image, "resize", lambda image, size, **how: sizes.append(size) or resize(image, size, **how)
    )
    plain = Preprocessing((0,) * 3, (1,) * 3)
    assert_equal(plain.apply(Image.new("RGB", (10000, 1), "white"), (224, 224)), torch.ones(3, 224, 224))
    assert max(max(size) for size in sizes) < 2000


class Noting:
    """Notes which processes read it."""

    classes = ("a", "b")

    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 16

    def __getitem__(self, index):
        with self.file.open("a") as file:
            print(os.getpid(), file=file)
        return np.zeros((8, 8, 3), np.uint8), index % 2


def test_workers_last_for_the_whole_run(tmp_path):
    data = {"source": "custom", "train": Noting(tmp_path / "train"), "val": Noting(tmp_path / "val"), "workers": 2}
    train(tmp_path / "run", "train.epochs=3", data=data)
    for split in ("train", "val"):
        assert len(set((tmp_path / split).read_text().split()) - {str(os.getpid())}) == 2


@pytest.mark.parametrize(
    ("cores_of_ranks", "quota", "slurm", "expected"),
    [
        ([range(128)] * 8, 128, "", 15),
        ([range(128)] * 2, 128, "24", 11),
        ([range(128)] * 2, 10, "", 4),
        ([range(12 * rank, 12 * rank + 12) for rank in range(8)], 96, "96", 11),
        ([range(48)] * 4 + [range(48, 96)] * 4, 96, "", 11),
        ([range(2)] * 4, 2, "", 0),
    ],
    ids=["unbound", "SLURM", "a container", "bound to cores", "bound to sockets", "too few"],
)
def test_the_number_of_workers_follows_the_ranks_own_cores(monkeypatch, cores_of_ranks, quota, slurm, expected):
    own = set(cores_of_ranks[0])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: own)
    monkeypatch.setattr(cores.joblib, "cpu_count", lambda: min(quota, len(own)))
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", slurm)
    answers = [(socket.gethostname(), set(some)) for some in cores_of_ranks] + [("another node", own)]
    assert workers.default_workers(cores.cores_of_this_rank(SimpleNamespace(collect=lambda _: answers)), 1) == expected


def test_a_large_batch_travels_in_pieces_and_arrives_the_same(tmp_path, monkeypatch):
    settings = "data.workers=2 augment.crop=resized augment.mixup=0.5 augment.random_erasing=0.5"
    whole = prepared(tmp_path, settings).batches
    monkeypatch.setattr(workers, "_MAX_PREFETCHED_BYTES", 2500)  # for two items of each of two workers
    in_pieces = prepared(tmp_path, settings).batches
    assert max(in_pieces[item].inputs.nbytes for item in range(3, 9)) <= 2500 / 4 < whole[1].inputs.nbytes
    for found, expected in zip(in_pieces.between(3, 6), whole.between(3, 6), strict=True):
        assert_equal((found.inputs, found.targets), (expected.inputs, expected.targets), 0)


def mixed_share(output):
    (batch,) = prepared(output, "data.max_train_samples=200 train.batch_size=150 augment.mixup=8").batches.between(1, 1)
    return batch.inputs, batch.targets["own_weight"]


def test_every_64_positions_have_a_mix_of_their_own_on_any_grid(ranks, tmp_path):
    inputs, weights = mixed_share(tmp_path)
    assert weights.unique_consecutive(return_counts=True)[1].tolist() == [64, 64, 22]
    (plain,) = prepared(tmp_path, "data.max_train_samples=200 train.batch_size=150").batches.between(1, 1)
    partners = plain.inputs[torch.arange(150) ^ 1]
    assert_equal(inputs, partners.lerp(plain.inputs, weights.float().view(-1, 1, 1, 1)), 1e-5)
    assert_equal(
        [torch.cat(parts) for parts in zip(*ranks(2, mixed_share, tmp_path), strict=True)], [inputs, weights], 0
    )


def test_the_wait_is_logged_and_a_few_steps_are_traced(tmp_path):
    train(
        tmp_path / "run", "train.profile=2 train.epochs=5", data={"source": "custom", "train": Noting(tmp_path / "log")}
    )
    assert all(0 < record["data_wait"] < 1 for record in metrics(tmp_path / "run"))
    events = json.loads((tmp_path / "run/trace.json").read_text())["traceEvents"]
    assert {e["name"] for e in events if e["name"].startswith("ProfilerStep")} == {"ProfilerStep#5", "ProfilerStep#6"}


def test_a_wait_counts_in_the_step_that_it_held_up(tmp_path, monkeypatch):
    """Step 3's samples are fetched before step 2 starts. On a made-up clock, only they take time."""
    loader, now = prepared(tmp_path).batches, [0]
    monkeypatch.setattr(loader_module, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    read_chunk = loader._read_chunk

    def slow_at_step_3(step, number):
        now[0] += 7 if step == 3 else 0
        return read_chunk(step, number)

    loader._read_chunk = slow_at_step_3
    assert [batch.waited for batch in loader.between(1, 4)] == [0, 7, 0, 0]


@pytest.mark.parametrize(("shares", "notices"), [([0.6] * 12, 1), ([0.9] + [0.01] * 11, 0)])
def test_a_slow_loader_is_pointed_out_once_and_a_slow_start_is_not(monkeypatch, shares, notices):
    said, watch = [], loader_watch.LoaderWatch()
    monkeypatch.setattr(loader_watch.log, "info", said.append)
    for share in shares:
        watch.note(5, 3, share)
    assert len(said) == notices
