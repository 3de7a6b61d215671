import pytest
import torch

from tests.support.planning import Stepper, counting_messages
from tests.support.runs import SAMPLES, cli, losses, prepared, train
from vit2d.engine.cli import commands
from vit2d.engine.config import load_config
from vit2d.engine.model_builder import ModelBuilder
from vit2d.engine.placement import planned_model
from vit2d.engine.planning import Hardware, estimate_for, plan, recommend
from vit2d.engine.tasks import task_for

slow = pytest.mark.slow
SMALL = "model.name=vit_micro_2d_patch4_8 model.embed_dim=128 model.depth=4 model.img_size=32 train.batch_size=16"
GATED = "model.mlp_layer=swiglu model.rope_type=cat model.qk_norm=true model.scale_mlp_norm=true model.global_pool=map"


def measured_and_estimated(settings):
    stepper = Stepper(SMALL, settings)
    stepper.step()
    with counting_messages() as sent:
        memory = stepper.peak_memory()
    estimate = stepper.estimate()
    return (max(stepper.task_model.grid.world.collect(sum(sent))), memory), (estimate.bytes_sent, estimate.memory)


@pytest.mark.parametrize(
    "settings",
    [
        "parallel.grid=2x2",
        "parallel.grid=2x2 parallel.memory=saving parallel.token_split=2",
        pytest.param("parallel.grid=1x4 train.recompute=true", marks=slow),
        pytest.param("parallel.grid=2x2 train.recompute.full=1 train.recompute.selective=2", marks=slow),
        pytest.param(f"parallel.grid=4x1 train.recompute=selective {GATED}", marks=slow),
        pytest.param("parallel.grid=4x1 parallel.memory=saving train.accumulation=2", marks=slow),
        pytest.param("parallel.grid=4x1 parallel.token_split=4 model.num_heads=2", marks=slow),
        pytest.param("parallel.grid=2x2 model.lora.rank=4", marks=slow),
        pytest.param("parallel.grid=2x2 train.freeze_backbone=true", marks=slow),
        pytest.param(f"parallel.grid=2x2 {GATED}", marks=slow),
        pytest.param("parallel.grid=4x1 parallel.token_split=2 task=segmentation", marks=slow),
        pytest.param(
            "parallel.grid=4x1 parallel.token_split=2 task=mae task.decoder_dim=64 task.decoder_heads=2", marks=slow
        ),
    ],
)
def test_estimates_match_a_measured_step(ranks, settings):
    (sent, memory), (estimated_sent, estimated_memory) = ranks(4, measured_and_estimated, settings)[0]
    assert estimated_sent == pytest.approx(sent, rel=0.05)
    assert estimated_memory == pytest.approx(memory, rel=0.15)


def estimates(settings, processes=8):
    config = load_config("vit_large.yaml", settings.split())
    model = planned_model(ModelBuilder.for_training(config), task_for(config.task), [])
    return plan(model, config, processes, Hardware.of(config.parallel))


def choice(settings, processes=8):
    return recommend(estimates(settings, processes))


def test_the_choice_follows_the_workload():
    assert choice("train.batch_size=8192 train.accumulation=4").layout.name == "8 replicas of 1x1"
    assert choice("train.batch_size=1 model.img_size=4096", 32).layout.token_split > 1
    tight = choice("train.batch_size=8 parallel.device_memory_gb=2")
    assert tight.layout.rows * tight.layout.cols > 1
    assert tight.memory < 2e9
    kept, offloaded = (choice(f"train.batch_size=2 parallel.offload={flag}", 1) for flag in (False, True))
    assert offloaded.memory < kept.memory / 2
    assert offloaded.host_memory == pytest.approx(16 * 305e6, rel=0.01)


def test_columns_that_leave_a_node_are_slower():
    def seconds(gpus_per_node):
        found = estimates(f"train.batch_size=512 parallel.gpus_per_node={gpus_per_node} parallel.bandwidth_gbit=50")
        return {one.layout.name: one.seconds for one in found if one.layout.mode == "fast"}

    one_node, four_nodes = seconds(8), seconds(2)
    assert four_nodes["1x8"] > 3 * one_node["1x8"]
    assert four_nodes["4 replicas of 1x2"] < four_nodes["1x8"] / 3


def test_a_small_pass_waits_for_the_host():
    few, many = (choice(f"train.batch_size={size}", 1).seconds for size in (1, 2))
    assert few == many


def test_the_hosts_time_does_not_buy_wasted_columns(capsys):
    output = cli(capsys, "plan", "vit_tiny_2d_patch16_224", "--nproc", 8, "--set", "parallel.grid=3x3")[1]
    assert "Recommended: 1x8" not in output
    assert "wait for the host" in output
    assert "3x3, cannot run" in output


@pytest.mark.parametrize(("dropout", "is_advised"), [(0, True), (0.1, False)])
def test_a_graph_is_advised_only_where_it_can_run(capsys, dropout, is_advised):
    output = cli(capsys, "plan", "vit_tiny_2d_patch16_224", "--nproc", 8, "--set", f"model.drop_rate={dropout}")[1]
    assert "wait for the host" in output
    assert ("train.cuda_graph" in output) == is_advised
    settings = ["--set", f"model.drop_rate={dropout}", "--set", "train.cuda_graph=true"]
    assert cli(capsys, "plan", "vit_tiny_2d_patch16_224", *settings)[0] == (not is_advised)


def test_accumulation_and_recomputation_are_tried_only_when_nothing_fits():
    assert all(one.layout.accumulation == 1 and not one.layout.recompute for one in estimates("train.batch_size=256"))
    assert choice("train.batch_size=4096", 1).layout.accumulation > 1
    assert choice("train.batch_size=1 model.img_size=6144", 1).layout.recompute


def test_auto_recomputes_as_little_as_the_memory_allows():
    def chosen(gigabytes):
        settings = (
            "train.batch_size=256 train.accumulation=1 train.compile=false train.recompute=auto parallel.memory=fast"
        )
        (estimate,) = estimates(f"{settings} parallel.device_memory_gb={gigabytes}", 1)
        return estimate

    plenty, less, little = chosen(80), chosen(24), chosen(16)
    assert not plenty.layout.recompute
    assert less.layout.recompute.full == 0 < less.layout.recompute.selective < 24
    assert 0 < little.layout.recompute.full < 24
    assert plenty.seconds < less.seconds < little.seconds
    for estimate, gigabytes in ((less, 24), (little, 16)):
        assert 0.96 < estimate.memory / (0.92e9 * (gigabytes - 2)) <= 1


def test_auto_is_never_slower_than_the_accumulation_that_it_replaces():
    def seconds(recompute):
        settings = (
            f"model.name=vit_7b_2d_patch16_224 train.precision=bf16 train.batch_size=4096 train.recompute={recompute}"
        )
        config = load_config(None, [*settings.split(), "parallel.device_memory_gb=40"])
        model = ModelBuilder.for_training(config).outline()
        return recommend(plan(model, config, 64, Hardware.of(config.parallel))).seconds

    assert seconds("auto") <= 1.02 * seconds("false")


def test_a_run_takes_the_planners_mix_and_has_the_same_losses(tmp_path, capsys):
    settings = "model.depth=4 model.img_size=64 train.max_steps=2"
    plain = train(tmp_path / "plain", settings).experiment.task_model
    needed = estimate_for(plain.model, plain.config, Hardware.of(plain.config.parallel, plain.grid.device)).memory
    run = train(tmp_path / "auto", f"{settings} train.recompute=auto parallel.device_memory_gb={0.75 * needed / 1e9}")
    blocks = run.experiment.task_model.model.blocks
    assert blocks[0].is_recomputed
    assert not blocks[-1].is_recomputed
    assert "this runs with train.recompute={full: " in capsys.readouterr().out
    assert losses(tmp_path / "auto") == losses(tmp_path / "plain")
    train(tmp_path / "auto", f"{settings} train.max_steps=3")  # free to change on a resume


def test_the_command_needs_no_data_devices_or_config(capsys):
    status, output, _ = cli(capsys, "plan", "--config", "vit_base.yaml", "--nproc", 6)
    assert status == 0
    assert "Recommended" in output
    assert "more, with --all" in output
    assert "1x6" not in output
    output = cli(capsys, "plan", "vit_7b_2d_patch16_224", "--nproc", 6, "--all", "--gpus-per-node", 2)[1]
    assert all(text in output for text in ("2x3", "3x2, tokens split 3", "1x6", "6 replicas of 1x1", "2 a node"))
    assert "--set train.accumulation=" in output or "--set train.recompute=true" in output
    status, _, errors = cli(capsys, "plan", "--config", "vit_base.yaml", "--nproc", 2, "--memory-gb", 0.5)
    assert status == 1
    assert "no grid fits" in errors
    assert "name a model" in cli(capsys, "plan")[2]


def test_a_colossalai_config_is_read_for_the_planned_processes(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path))
    config = tmp_path / "config.py"
    config.write_text((SAMPLES / "colossalai_config.py").read_text() + "\nparallel['pipeline'] = 2\n")
    batch = load_config(config).train.batch_size
    output = cli(capsys, "plan", "--config", config, "--nproc", 32)[1]
    assert "2 pipeline stages" in output
    assert f"batch {4 * batch}," in output


def automatic_grid(output):
    wide = "model.embed_dim=1536 model.num_heads=12 parallel.bandwidth_gbit=1"
    return str(prepared(output, f"parallel.grid=auto train.batch_size=1 {wide}").task_model.grid)


@slow
def test_grid_auto_takes_the_planners_choice(ranks, tmp_path):
    assert ranks(2, automatic_grid, tmp_path) == ["1x2", "1x2"]


def test_running_out_of_memory_points_to_the_planner(monkeypatch, capsys):
    monkeypatch.setattr(commands, "run_config", lambda _: torch.empty(2**60, dtype=torch.uint8))
    status, _, errors = cli(capsys, "train", "--config", "quickstart.yaml")
    assert status == 1
    assert errors.startswith("error: out of memory. `vit2d plan")
