import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import yaml
from pydantic import BaseModel

from tests.support.runs import ROOT, SAMPLES, cli
from vit2d.engine.config import Section, load_config, shipped_configs, task_schema
from vit2d.engine.config.schema import Config
from vit2d.engine.model_builder import ModelBuilder
from vit2d.engine.registry import TASKS
from vit2d.engine.training.changes import changed_settings
from vit2d.models import InputError

CLEAN = "base: quickstart.yaml\noptimizer:\n  lr: 1e-3\ndata:\n  classes: [yes, no, é, 01]\noutput: 123e4567\n"


def load(tmp_path, content, *assignments, name="a.yaml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(str(tmp_path / name), assignments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_schema_decides_types_however_the_file_is_saved(tmp_path, encoding, newline):
    config = load(tmp_path, CLEAN.replace("\n", newline).encode(encoding))
    assert (config.optimizer.lr, config.data.classes, config.output) == (0.001, ["yes", "no", "é", "01"], "123e4567")


def test_no_break_spaces_and_decomposed_accents(tmp_path):
    config = load(tmp_path, "base:\xa0quickstart\ndata:\n\xa0\xa0classes:\xa0[cafe\u0301]\n")
    assert config.data.classes == ["caf\xe9"]


def test_bases_then_the_file_then_set(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/fast")
    (tmp_path / "base.py").write_text("import os\nBATCH = 12\nbase = 'quickstart'\ntrain = dict(batch_size=BATCH)\n")
    text = "base: base.py\ntrain: {epochs: 1e2, precision: BF16}\ndata:\n  root: ${SCRATCH}/x\ncheckpoint:\n"
    config = load(
        tmp_path, text, "train.clip_grad_norm=null", "parallel.grid=2 X 3", "output=a#b: c", "model.img_size=[8,12]"
    )
    assert (config.train.batch_size, config.train.epochs, config.train.label_smoothing) == (12, 100, 0.1)
    assert (config.train.clip_grad_norm, config.parallel.grid, config.output) == (None, "2x3", "a#b: c")
    assert (config.data.root, config.train.precision, config.model.img_size) == ("/fast/x", "bf16", (8, 12))


def test_the_working_folder_comes_before_the_shipped_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quickstart.yaml").write_text("base: quickstart.yaml\nseed: 7\n")
    assert (load_config("quickstart.yaml").seed, load_config("quickstart.yaml").data.source) == (7, "digits")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "train:\n  epochs: 1\n  epochs: 2\n", r"a.yaml:3: 'epochs' is repeated from line 2"),
        ("a.yaml", "seed: 1\ntrain:\n  epoch: 1\n", r"a.yaml:3: unknown key 'train.epoch'. Did you mean 'epochs'\?"),
        ("a.yaml", "lr: 1\n", r"a.yaml:1: unknown key 'lr'. Did you mean 'optimizer.lr'\?"),
        ("a.yaml", "model: {dept: 1}\n", r"a.yaml:1: unknown key 'model.dept'. Did you mean 'depth'\?"),
        ("a.yaml", "train:\n\tepochs: 1\n", r"a.yaml:2: YAML does not allow a tab"),
        ("a.yaml", "\ntrain: {batch_size: 0}\n", r"a.yaml:2: train.batch_size should be greater than or equal to 1"),
        ("a.yaml", "optimizer: {lr: nan}\n", r"optimizer.lr should be a finite number"),
        ("a.yaml", "parallel: {grid: 4}\n", r"parallel.grid should be auto, or rows x columns"),
        ("a.yaml", "model: vit\n", r"a.yaml:1: model should be a section of keys"),
        ("a.yaml", "seed: 1\n", r"set model.name"),
        ("a.yaml", "", r"should hold settings"),
        ("a.yaml", "base: a.yaml\n", r"inherits from itself"),
        ("a.yaml", "base: quikstart.yaml\n", r"a.yaml:1: there is no config named .* Did you mean 'quickstart.yaml'"),
        ("a.yaml", "seed: !!python/object/apply:os.getpid []\n", r"a.yaml:1: the tag .* is not allowed"),
        ("a.yaml", "a: &a [*a]\n", r"nested without end"),
        ("a.yaml", "#" * 5_000_000, r"limit of 4 MiB"),
        ("a.py", "train = dict(\n  epoch=1)\n", r"a.py:2: unknown key 'train.epoch'"),
        ("a.py", "train = {'epochs': 1,\n 'epochs': 2}\n", r"a.py:2: 'epochs' is repeated"),
        ("a.py", "import os\nx = os.environ['NO_SUCH']\n", r"a.py:2: the environment variable 'NO_SUCH' is not set"),
        ("a.py", "train = (\n", r"a.py:1: '\(' was never closed"),
    ],
    ids=range(20),
)
def test_a_mistake_gets_its_file_line_and_a_hint(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content, name=name)


def test_swapping_the_name_is_the_only_edit_needed():
    default, swapped = (load_config("quickstart.yaml", more) for more in ([], ["model.name=vit_small_2d_patch32_384"]))
    spec = ModelBuilder.for_training(swapped).outline().architecture
    assert (spec.img_size, spec.embed_dim, spec.num_classes) == (384, 384, 10)
    assert swapped.output != default.output


def test_the_resolved_config_reads_back(tmp_path):
    for name in set(shipped_configs()) - {"moving_digits.py", "two_views.py", "image_text.py"}:
        config = load_config(name)
        assert load(tmp_path, yaml.safe_dump(config.plain())).plain() == config.plain()


def test_the_docs_list_every_key():
    page = (ROOT / "docs/config.md").read_text()
    for name, field in Config.model_fields.items():
        is_section = isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
        section = re.search(rf"^## {name}\n(.*?)(?=^## |\Z)", page, re.M | re.S)[1] if is_section else page
        if name == "model":
            section += (ROOT / "docs/models.md").read_text().partition("## Keys")[2]
        for key in field.annotation.model_fields if is_section else [name]:
            assert f"`{key}`" in section, f"{name}.{key}"


def test_failures_before_training_are_one_line(tmp_path, capsys):
    cases = {
        "parallel.grid=2x2": "needs 4 processes",
        "model.name=vit_huge": "no model named",
        "model.num_heads=5": "embed_dim 64 is not a multiple of num_heads 5",
        "model.num_classes=3": "the data has 10",
        "data.source=folder": "needs data.root",
        "augment.auto_augment=wild": "'wild' is unknown",
        "model.weights=missing.pt": "does not exist",
        "parallel.device=cuda": "sees no GPU",
        "train.epochs": "expected key=value",
    }
    for setting, message in cases.items():
        status, _, errors = cli(
            capsys, "train", "--config", "quickstart", "--set", setting, "--set", f"output={tmp_path}/r"
        )
        assert status == 1, errors
        assert message in errors, errors
        assert errors.count("\n") == 1, errors
        assert not (tmp_path / "r").exists()


def test_the_docs_give_the_true_defaults():
    """Of the rows that give each key's default as a number, true, false, none or a single word of its choices."""
    page = (ROOT / "docs/config.md").read_text()
    defaults = Config.model_construct().plain()
    compared = 0
    for name, section in re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", page, re.M | re.S):
        for keys, written in re.findall(r"^\| (`.*?`) \| (.*?) \|", section, re.M):
            keys, values = re.findall(r"`(\w+)`", keys), written.removeprefix("recipe; ").split(", ")
            if name == "model" or name not in defaults or len(keys) != len(values):
                continue
            for key, value in zip(keys, values, strict=True):
                actual = defaults[name][key]
                if type(actual) in (int, float):
                    assert float(value.replace(",", "")) == actual, f"{name}.{key}"
                elif type(actual) in (bool, str):
                    assert value == str(actual).lower(), f"{name}.{key}"
                compared += type(actual) in (int, float, bool, str)
    assert compared >= 45


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "base: quickstart\ntrain: {epoch: 3}", "unknown key 'train.epoch'. Did you mean 'epochs'?\n"),
        ("a.py", "import torch\ntrain = dict(epoch=torch.pi)", "unknown key 'train.epoch'. Did you mean 'epochs'?\n"),
        ("a.yaml", "base: mae\ntask: {mask_rato: 0.5}", "unknown key 'task.mask_rato'. Did you mean 'mask_ratio'?\n"),
        ("a.yaml", "base: mae\ntask: {threshold: 0.5}", "task.threshold is for multilabel, and this is mae\n"),
        ("a.yaml", "base: mae\ntask: {name: mea}", "task.name should be 'classification', 'multilabel', "),
        ("a.yaml", "base: mae\nsed: 1", "unknown key 'sed'. Did you mean 'seed'?\n"),
    ],
    ids=["key", "python", "task's key", "other task's key", "task's name", "beside a task's keys"],
)
def test_a_typo_is_reported_before_torch_is_imported(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    program = "import sys; from vit2d.engine.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    command = [sys.executable, "-c", program, "train", "--nproc", "2", "--config", name]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "1 False\n"
    assert result.stderr.startswith(f"error: {name}:2: {message}")
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("task", TASKS)
def test_the_keys_read_from_a_tasks_source_are_those_of_its_class(task):
    """They differ if `Keys` inherits a key, or annotates a name that is none."""
    keys_class = getattr(import_module(TASKS[task].partition(":")[0]), "Keys", Section)
    assert task_schema._declared_keys(task) == list(keys_class.model_fields)


def test_a_tasks_keys_get_the_types_that_it_declares(tmp_path):
    text = "base: quickstart\ntask:\n  name: segmentation\n  detail: 2\n  layers: -1\n  threshold: null\n"
    assert load(tmp_path, text).task.given_keys == {"layers": [-1], "detail": 2}
    with pytest.raises(InputError, match=r"a.yaml:4: task.detail should be greater than or equal to 1, not '0'"):
        load(tmp_path, text.replace("2", "0"))


@pytest.mark.parametrize("task", ["multilabel", "regression", "segmentation", "mae"])
def test_a_stored_config_with_every_tasks_keys_is_the_same_run(task):
    path = SAMPLES / "format-2" / task / "config.yaml"
    recorded = yaml.safe_load(path.read_text())
    assert changed_settings(recorded, load_config(path)) == {}
    changes = {
        "multilabel": ("task.threshold=0.1", []),  # it does not change what is trained
        "regression": ("task.error=huber", ["task.error"]),
        "segmentation": ("task.layers=[0]", ["task.layers"]),
        "mae": ("task.mask_ratio=0.5", ["task.mask_ratio"]),
    }
    assignment, refused = changes[task]
    assert list(changed_settings(recorded, load_config(path, [assignment]))) == refused


@pytest.mark.parametrize(("source", "recorded"), [("shards", ["a", "b"]), ("custom", "list")])
def test_a_list_of_paths_is_recorded_unless_it_is_a_dataset(source, recorded):
    config = load_config("quickstart", given={"data": {"source": source, "train": [Path("a"), "b"]}})
    assert config.plain()["data"]["train"] == recorded
