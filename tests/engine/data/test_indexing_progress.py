"""What slow indexing shows of itself."""

import io
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.support.runs import cli, write_images
from vit2d.engine.data.sources import indexing_progress
from vit2d.engine.data.sources.indexing_progress import counted, share_out_counted
from vit2d.engine.monitoring import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def slow(monkeypatch):
    for name in ("_SECONDS_UNTIL_SHOWN", "_SECONDS_BETWEEN_UPDATES", "_SECONDS_BETWEEN_COUNTS"):
        monkeypatch.setattr(indexing_progress, name, 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)


@pytest.mark.parametrize(("delay", "rank", "is_shown"), [(0, 0, True), (1000, 0, False), (0, 1, False)])
def test_rank_0_shows_a_bar_once_indexing_takes_a_while(monkeypatch, delay, rank, is_shown):
    monkeypatch.setattr(indexing_progress, "_SECONDS_UNTIL_SHOWN", delay)
    monkeypatch.setattr(progress, "launched_rank", lambda: rank)
    monkeypatch.setattr(sys, "stderr", Terminal())
    assert list(counted("abc", "indexing")) == ["a", "b", "c"]
    assert ("indexing" in sys.stderr.getvalue()) == is_shown


def test_shared_work_counts_for_all_ranks(slow, caplog):
    world = SimpleNamespace(size=4, has_peers=True, share_out=lambda work, items: [work(item) for item in items[::4]])
    with caplog.at_level("INFO", "vit2d"):
        assert share_out_counted(world, abs, range(14), "reading", "masks") == [0, 4, 8, 12]
    assert caplog.messages[-1].startswith("reading: 12 of 14 masks")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("data: {source: folder, root: pets}", ["indexing pets: 8 files so far", "checking training: 2 of"]),
        ("data: {source: folder, root: pets}\ntask: {name: mae}", ["indexing pets: 8 files so far"]),
        ("data: {source: list, train: all.csv}", ["all.csv: 7 of 8 files"]),
        ("data: {source: masks, root: .}\ntask: {name: segmentation}", ["indexing masks: 3 files", "2 of 3 masks"]),
        ("data: {source: shards, train: '*.tar'}", ["indexing: 1 of 2 shards"]),
    ],
)
def test_without_a_terminal_it_comes_as_lines(tmp_path, monkeypatch, capsys, slow, settings, expected):
    monkeypatch.chdir(tmp_path)
    files = write_images(tmp_path / "pets", {"cat": 4, "dog": 4}).glob("*/*")
    (tmp_path / "all.csv").write_text("".join(f"{file},{file.parent.name}\n" for file in files))
    write_images(tmp_path, {"images": 3, "masks": 0})
    for number in range(3):
        Image.new("L", (8, 10), number).save(f"masks/{number}.png")
    for label, name in enumerate(("cat", "dog")):
        Path("label").write_text(str(label))
        with tarfile.open(f"{name}.tar", "w") as shard:
            for number in range(4):
                shard.add(f"pets/{name}/{number}.png", f"{name}{number}.png")
                shard.add("label", f"{name}{number}.cls")
    (tmp_path / "job.yaml").write_text(f"model: {{name: vit_micro_2d_patch4_8}}\n{settings}")
    status, _, errors = cli(capsys, "data", "--config", "job.yaml", "--check")
    assert status == 0
    for line in expected:
        assert line in errors
