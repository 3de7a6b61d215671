"""Cutting the logs back on a resume. TensorBoard's own reader says what the event files hold."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils.tensorboard import SummaryWriter

from vit2d.engine.monitoring import history
from vit2d.engine.monitoring.event_writer import EventWriter
from vit2d.engine.monitoring.history import rewind_events, rewind_metrics

# Like the header of an event at step 0, but for its checksum.
DECOY = "\x09\0\0\0\0\0\0\0abcd\x0912345678abcd"


def write_attempt(folder, after, until):
    writer = EventWriter(folder, after)
    writer.add_text("config", "settings", after)
    for step in range(after + 1, until + 1):
        writer.add_image("picture", np.random.default_rng(step).integers(256, size=(4, 4, 3), dtype=np.uint8), step)
        writer.add_text("note", DECOY, step)
        writer.add_scalars({"loss": step}, step)
    return writer.file.path


def steps_of(folder, tag):
    events = [event for path in sorted(folder.iterdir()) for event in LegacyEventFileLoader(str(path)).Load()]
    return [event.step for event in events for value in event.summary.value if value.tag == tag]


def lines(steps):
    return "".join(f"{json.dumps({'step': step, 'loss': 1 / step})}\n" for step in steps)


@pytest.mark.parametrize("block", [7, 2**16])
@pytest.mark.parametrize("step", [0, 2, 4, 5, 8, 9])
def test_events_are_cut_back_across_attempts(tmp_path, monkeypatch, block, step):
    monkeypatch.setattr(history, "_BLOCK_BYTES", block)
    write_attempt(tmp_path, 0, 4)
    write_attempt(tmp_path, 4, 4)
    write_attempt(tmp_path, 4, 8)
    rewind_events(tmp_path, step)
    assert steps_of(tmp_path, "loss") == steps_of(tmp_path, "picture") == list(range(1, 9))[:step]


def test_an_event_that_a_crash_tore_is_dropped(tmp_path):
    whole = write_attempt(tmp_path, 0, 2).read_bytes()
    path = next(tmp_path.iterdir())
    rewind_events(tmp_path, 1)
    first_step = path.read_bytes()
    later = whole[len(first_step) :]
    without_checksum = later[: 12 + int.from_bytes(later[:8], "little")]
    for rest in (later[:5], later[:40], without_checksum, bytes(100)):
        path.write_bytes(first_step + rest)
        rewind_events(tmp_path, 2)
        assert path.read_bytes() == first_step


def test_files_of_torchs_writer_are_cut_back_too(tmp_path):
    with SummaryWriter(tmp_path, purge_step=3) as writer:
        for step in range(3, 9):
            writer.add_scalar("loss", step, step)
    rewind_events(tmp_path, 5)
    assert steps_of(tmp_path, "loss") == [3, 4, 5]


@pytest.mark.parametrize("block", [7, 2**16])
@pytest.mark.parametrize("rest", ["", '{"step": 1', '{"step": 1}', "\0\0\0\n[]\n"])
@pytest.mark.parametrize("step", [0, 2, 5, 8])
def test_metrics_are_cut_back_to_whole_lines(tmp_path, monkeypatch, block, rest, step):
    monkeypatch.setattr(history, "_BLOCK_BYTES", block)
    path = tmp_path / "metrics.jsonl"
    path.write_text(lines([2, 4, 6]) + rest)
    rewind_metrics(path, step)
    assert path.read_text() == lines(kept for kept in [2, 4, 6] if kept <= step)


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/io"), reason="counts reads through Linux's /proc")
def test_a_resume_reads_only_the_ends_of_long_logs(tmp_path):
    events = write_attempt(tmp_path / "tensorboard", 0, 4)
    events.write_bytes(events.read_bytes() * 2000)
    (tmp_path / "metrics.jsonl").write_text(lines([1]) * 100_000 + lines([4]))
    before = bytes_read()
    rewind_events(events.parent, 3)
    rewind_metrics(tmp_path / "metrics.jsonl", 3)
    assert bytes_read() - before < 400_000
