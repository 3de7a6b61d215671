"""Tubelets, inflation, and clips from files."""

import random

import av
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.reference import AWKWARD, assert_equal, backward, batch, gradients, randomised, timm_model
from tests.support.runs import cli, losses, train, train_each
from vit2d.engine.data.decode.clips import ClipReader
from vit2d.models import Grid, InputError, VisionTransformer2D, dequantize, load_weights, quantize
from vit2d.models.preprocessing import Preprocessing


class Tubelets(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Conv3d(3, 15, (2, 4, 4), (2, 4, 4))

    def forward(self, clips):
        return self.proj(clips).flatten(2).mT


def check_video():
    grid = Grid(2, 2)
    reference = timm_model()
    reference.patch_embed, reference.pos_embed = Tubelets(), nn.Parameter(torch.zeros(1, 19, 15))
    reference = randomised(reference.double())
    model = VisionTransformer2D(grid=grid, dtype=torch.float64, num_frames=4, tubelet_size=2, **AWKWARD)
    load_weights(model, reference.state_dict(), quiet=True)
    clips, labels = batch(3, (3, 4, 12, 12))
    expected = reference(clips)
    F.cross_entropy(expected, labels).backward()
    assert_equal(backward(grid, model, clips, labels), grid.split(expected.detach()))
    assert_equal(gradients(model), {name: parameter.grad for name, parameter in reference.named_parameters()})
    small = quantize(model, "int8")
    assert small.patch_embed.proj.weight.dtype == torch.int8
    assert_equal(small(grid.split(clips)), dequantize(small)(grid.split(clips)), 1e-5)
    assert_equal(small(grid.split(clips)), grid.split(expected), 0.1)

    still, images = timm_model(), batch(3)[0]
    inflated = VisionTransformer2D(grid=grid, dtype=torch.float64, num_frames=3, tubelet_size=3, **AWKWARD)
    assert "inflated" in str(load_weights(inflated, still.state_dict(), quiet=True))
    assert_equal(inflated(grid.split(images[:, :, None].expand(-1, -1, 3, -1, -1))), grid.split(still(images)))
    assert "1x3x3 to 2x3x3" in str(load_weights(model, still.state_dict(), quiet=True))


@pytest.mark.slow
def test_tubelets_equal_conv3d_and_image_weights_inflate_on_2x2(ranks):
    ranks(4, check_video)


def write_video(path, frames=30, edit=list):
    """Frame n is a flat grey of 8n."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            {".webm": "libvpx-vp9", ".mkv": "libx264", ".mp4": "libx264"}.get(path.suffix, "mpeg4"), 10
        )
        stream.width, stream.height, stream.gop_size = 32, 16, 7
        pictures = (av.VideoFrame.from_ndarray(np.full((16, 32, 3), 8 * index, np.uint8)) for index in range(frames))
        for packet in edit([packet for picture in [*pictures, None] for packet in stream.encode(picture)]):
            packet.stream = stream
            container.mux(packet)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "a.avi", "a.npy"])
def test_clips_are_the_frames_asked_for(tmp_path, name):
    if name.endswith(".npy"):
        np.save(tmp_path / name, (8 * 257 * np.arange(30, dtype=np.uint16)).repeat(4).reshape(30, 2, 2))
    else:
        write_video(tmp_path / name)

    def numbers(frames, stride, training):
        reader = ClipReader(frames, stride, 3, 10**6, training, Preprocessing(value_range=(0, 65535)))
        return (reader.read(tmp_path / name).mean((1, 2, 3)) * 255 / 8).round().tolist()

    assert numbers(4, 3, False) == [10, 13, 16, 19]
    assert numbers(3, 20, False) == [0, 20, 29]
    for seed in range(8):
        random.seed(seed)
        start = random.Random(seed).randint(0, 27)
        assert numbers(2, 2, True) == [start, start + 2]


def with_a_placeholder(packets):
    """As XviD writes them, and HMDB51 has them: one byte that gives no frame, marked as a key frame."""
    signed, placeholder = av.Packet(b"\0\0\1\xb2XviD0050" + bytes(packets[0])), av.Packet(b"\x7f")
    signed.is_keyframe = placeholder.is_keyframe = True
    signed.time_base = placeholder.time_base = packets[0].time_base
    packets = [signed, placeholder, *packets[1:]]
    for time, packet in enumerate(packets):
        packet.pts = packet.dts = time
    return packets


def trimmed(packets):
    """Without encoding again, so that the first frames shown depend on hidden ones."""
    for packet in packets:
        packet.pts, packet.dts = packet.pts - 4, packet.dts - 4
    return packets


@pytest.mark.parametrize(("name", "edit"), [("a.avi", with_a_placeholder), ("a.mp4", trimmed), ("a.mkv", list)])
def test_clips_have_the_frames_of_decoding_from_the_start_whatever_the_tags(tmp_path, name, edit):
    write_video(path := tmp_path / name, edit=edit)
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"La\x8cf"))
    with av.open(str(path), metadata_errors="ignore") as container:
        played = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    for frames in (2, 20, len(played)):
        start = (len(played) - frames) // 2
        assert np.array_equal(
            ClipReader(frames, 1, 3, 10**6, False).stored_values(path), played[start : start + frames]
        )


@pytest.mark.slow
def test_a_video_folder_trains_alike_on_every_grid(ranks, tmp_path, capsys):
    for name in ("a", "b"):
        (tmp_path / "data" / name).mkdir(parents=True)
        write_video(tmp_path / "data" / name / "0.mkv")
        for index in range(4):
            np.save(tmp_path / "data" / name / f"{index}.npy", np.random.default_rng(index).random((9, 10, 12)))
    settings = f"data.source=video data.root={tmp_path}/data model.num_frames=4 model.tubelet_size=2"
    settings += " augment.crop=resized augment.cutmix=1"
    train(tmp_path / "one", settings)
    ranks(4, train_each, tmp_path, {"four": f"{settings} data.workers=1"})
    assert losses(tmp_path / "four") == pytest.approx(losses(tmp_path / "one"), rel=1e-5)
    assert len(cli(capsys, "predict", tmp_path / "four", tmp_path / "data")[1].splitlines()) == 10
    assert "(10 samples)" in cli(capsys, "eval", tmp_path / "four", "--data", tmp_path / "data")[1]
    for name in ("bad.mp4", "bad.npy"):
        (tmp_path / name).write_bytes(b"ffconcat version 1.0\nfile data/a/0.mkv\n")
        with pytest.raises(InputError, match=f"{name} cannot be read"):
            ClipReader(2, 1, 3, 10**6, False).read(tmp_path / name)
