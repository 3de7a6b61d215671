"""transformers' DINOv2, DINOv3 and SigLIP, in and out."""

import json

import pytest
import torch
import transformers as hf
from PIL import Image

from tests.support.pool import on_grids
from tests.support.reference import assert_equal, randomised
from tests.support.runs import cli, prepared, train, write_images
from vit2d.models import full_state_dict, load_model, load_text_head

SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 12, "patch_size": 4}
MLP = {"intermediate_size": 37}
LABELS = {"id2label": dict(enumerate("abcde"))}
IMAGES = torch.randn(3, 3, 12, 12, generator=torch.Generator().manual_seed(0))
MODELS = {
    "dinov2 classifier": lambda: hf.Dinov2ForImageClassification(
        hf.Dinov2Config(**SIZES, **LABELS, use_swiglu_ffn=True)
    ),
    "registers": lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**SIZES, num_register_tokens=2)),
    "registers classifier": lambda: hf.Dinov2WithRegistersForImageClassification(
        hf.Dinov2WithRegistersConfig(**SIZES, **LABELS, use_swiglu_ffn=True)
    ),
    "dinov3": lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**SIZES, **MLP, mlp_bias=False)),
    "dinov3 gated": lambda: hf.DINOv3ViTModel(
        hf.DINOv3ViTConfig(
            **SIZES, **MLP, use_gated_mlp=True, hidden_act="silu", num_register_tokens=4, query_bias=False
        )
    ),
    "siglip": lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**SIZES, **MLP)),
    "siglip classifier": lambda: hf.SiglipForImageClassification(hf.SiglipConfig(vision_config=SIZES | MLP, **LABELS)),
}


def answer(model):
    output = model.eval()(IMAGES)
    return output.logits if "logits" in output else output.pooler_output


@pytest.mark.parametrize("name", MODELS)
def test_it_loads_from_disk_and_memory_and_goes_back(tmp_path, capsys, name):
    reference = randomised(MODELS[name]())
    reference.save_pretrained(tmp_path / "saved")
    wanted = answer(reference)
    assert_equal(load_model(tmp_path / "saved")[0](IMAGES), wanted, 1e-5)
    model, report = load_model(reference.state_dict(), num_heads=3, img_size=12)
    assert_equal(model(IMAGES), wanted, 1e-5)
    assert "transformers' defaults are assumed" in str(report)
    assert "loads         yes" in cli(capsys, "inspect", tmp_path / "saved")[1]

    status, _, errors = cli(capsys, "export", tmp_path / "saved", tmp_path / "back", "--format", "transformers")
    assert status == 0, errors
    kind = hf.AutoModelForImageClassification if "classifier" in name else hf.AutoModel
    exported, info = kind.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert type(exported) is type(reference)
    assert not any(info.values())
    assert_equal(answer(exported), wanted, 1e-5)


def test_msns_classifier(tmp_path):
    reference = randomised(hf.ViTMSNForImageClassification(hf.ViTMSNConfig(**SIZES, **MLP, **LABELS)))
    reference.save_pretrained(tmp_path)
    assert_equal(load_model(tmp_path)[0](IMAGES), answer(reference), 1e-5)


def test_clips_classifier():
    settings = hf.CLIPConfig(vision_config=SIZES | MLP, **LABELS)
    reference = randomised(hf.CLIPForImageClassification(settings))
    assert_equal(load_model(reference.state_dict(), num_heads=3)[0](IMAGES), answer(reference), 1e-5)


@pytest.mark.parametrize(
    ("name", "processor"),
    [
        ("dinov3", lambda: hf.DINOv3ViTImageProcessor(size={"height": 8, "width": 16})),
        ("registers", lambda: hf.BitImageProcessor(size={"shortest_edge": 22}, crop_size={"height": 20, "width": 20})),
        ("registers", lambda: hf.BitImageProcessor(size={"shortest_edge": 7}, crop_size={"height": 8, "width": 8})),
        ("siglip", lambda: hf.SiglipImageProcessor(size={"height": 12, "width": 12})),
    ],
)
def test_from_a_picture_to_the_tokens_at_the_processors_size(tmp_path, name, processor):
    reference = randomised(MODELS[name]()).eval()
    processor = processor()
    for part in (reference, processor):
        part.save_pretrained(tmp_path / "saved")
    image = Image.open(write_images(tmp_path, {"a": 1}, size=(31, 20)) / "a/0.png")
    model, report = load_model(tmp_path / "saved")
    tokens = model.forward_features(report.preprocessing.apply(image, model.architecture.image_shape)[None])
    assert_equal(tokens, reference(**processor(image, return_tensors="pt")).last_hidden_state, 1e-4)


@on_grids("2x2")
def test_dinov2s_classifier_is_trained_on_a_grid(grid):
    reference = randomised(MODELS["registers classifier"]()).double().eval()
    model, _ = load_model(reference.state_dict(), grid=grid, num_heads=3, dtype=torch.float64)
    wanted = reference(IMAGES.double()).logits
    wanted.square().sum().backward()
    found = model(grid.split(IMAGES.double()))
    found.square().sum().mul(grid.rows).backward()
    assert_equal(found, grid.split(wanted))
    torch.optim.SGD(model.parameters(), lr=1).step()
    head = reference.classifier.weight
    state = full_state_dict(model)
    if state:
        assert_equal(state["head.weight"], (head - head.grad).detach())


def test_a_run_keeps_the_pooling_that_it_was_begun_with(tmp_path):
    """vit2d 0.1 left such a classifier out, and pooled by the class token."""
    randomised(MODELS["dinov2 classifier"]()).save_pretrained(tmp_path / "saved")
    settings = f"model.name=null model.embed_dim=null model.weights={tmp_path}/saved"
    train(tmp_path / "run", f"{settings} model.global_pool=token train.max_steps=2")
    manifest = tmp_path / "run/checkpoints/step-00000002/checkpoint.json"
    content = json.loads(manifest.read_text())
    del content["config"]["model"]["global_pool"], content["checksum"], content["file_checksums"]
    manifest.write_text(json.dumps(content))
    assert train(tmp_path / "run", settings).experiment.task_model.architecture.global_pool == "token"
    assert prepared(tmp_path / "new", settings).task_model.architecture.global_pool == "token_avg"


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    """A small random SigLIP, with a tokenizer of a few pieces."""
    import sentencepiece

    folder = tmp_path_factory.mktemp("siglip")
    with (folder / "spiece.model").open("wb") as file:
        lines = iter(["a photo of the cat", "a dog and a sea lion"])
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, model_type="char", vocab_size=17, minloglevel=2
        )
    text = {"hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text |= {"vocab_size": 32, "max_position_embeddings": 24, "bos_token_id": 1, "eos_token_id": 2}
    model = randomised(hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config=SIZES | MLP))).eval()
    model.logit_scale.data.fill_(4.7)
    tokenizer = hf.SiglipTokenizer(str(folder / "spiece.model"), model_max_length=24, model_input_names=["input_ids"])
    processor = hf.SiglipProcessor(hf.SiglipImageProcessor(size={"height": 12, "width": 12}), tokenizer)
    for part in (model, processor):
        part.save_pretrained(folder)
    return folder, model, processor


def test_a_head_from_text_gives_siglips_logits(siglip, tmp_path, capsys):
    folder, reference, processor = siglip
    root = write_images(tmp_path / "data", {"cat": 3, "sea_lion": 3}, size=(20, 31))
    pictures = [Image.open(path) for path in sorted(root.rglob("*.png"))]
    prompts = ["a photo of a cat.", "a photo of a sea lion."]
    inputs = processor(text=prompts, images=pictures, padding="max_length", return_tensors="pt")
    logits = reference(input_ids=inputs["input_ids"], pixel_values=inputs["pixel_values"]).logits_per_image.detach()

    model, _ = load_model(folder, num_classes=2)
    load_text_head(model, folder, ["cat", "sea_lion"])
    assert_equal(model(inputs["pixel_values"]), logits, 1e-3)

    def probabilities(weights, *options):
        lines = cli(capsys, "predict", weights, root, "--format", "jsonl", *options)[1].splitlines()
        return [json.loads(line)["probability"] for line in lines]

    wanted = pytest.approx(logits.softmax(1).amax(1).tolist(), abs=1e-3)
    assert probabilities(folder, "--classes", "cat", "sea_lion") == wanted
    settings = f"model.name=null model.embed_dim=null model.weights={folder} data.source=folder data.root={root}"
    for steps in (1, 2):
        more = f"optimizer.lr=0 train.max_steps={steps}"
        train(tmp_path / "text", f"{settings} {more}", model={"templates": ["a photo of a {}."]})
    assert probabilities(tmp_path / "text") == wanted
    train(tmp_path / "plain", settings)
    assert cli(capsys, "export", tmp_path / "plain", tmp_path / "timm")[0] == 0
