import pytest

from tests.support.runs import losses, prepared, run_to_end, train, train_each
from tests.support.tasks import settings as task_settings
from vit2d.models import InputError

SCHEDULE = "model.img_size=16 train.image_sizes=[8,12,16] model.patch_drop_rate=0.25"


def test_each_part_of_the_run_has_its_size_and_validation_the_models(tmp_path):
    experiment = prepared(tmp_path, f"{SCHEDULE} model.img_size=[16,32]")
    seen = {True: [], False: []}

    def note(model, inputs):
        seen[model.training].append(tuple(inputs[0].shape[2:]))

    experiment.task_model.model.register_forward_pre_hook(note)
    run_to_end(experiment)
    assert seen[True] == [(8, 16)] * 4 + [(12, 24)] * 3 + [(16, 32)] * 3
    assert set(seen[False]) == {(16, 32)}


def test_the_run_is_the_same_on_any_grid_and_across_a_resume(ranks, tmp_path):
    train(tmp_path / "whole", SCHEDULE)
    ranks(4, train_each, tmp_path, {"parts": f"{SCHEDULE} parallel.grid=2x2 train.accumulation=2 train.max_steps=6"})
    ranks(4, train_each, tmp_path, {"parts": f"{SCHEDULE} parallel.grid=4x1 parallel.token_split=2"})
    assert losses(tmp_path / "parts") == pytest.approx(losses(tmp_path / "whole"), abs=1e-4)


@pytest.mark.parametrize("size", [6, 12])
def test_a_size_of_broken_patches_or_above_the_models_is_refused(tmp_path, size):
    with pytest.raises(InputError, match=f"multiples of the patch size, 4, up to the model's height, 8, and {size} is"):
        prepared(tmp_path, f"train.image_sizes={size}")


@pytest.mark.parametrize("setting", ["train.image_sizes=4", "model.patch_drop_rate=0.5"])
@pytest.mark.parametrize("task", ["segmentation", "mae"])
def test_a_task_on_pixels_refuses_both(tmp_path, task, setting):
    with pytest.raises(InputError, match="it is for tasks on whole images"):
        prepared(tmp_path, setting, **task_settings(task))
