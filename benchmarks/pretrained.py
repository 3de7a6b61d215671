"""Public weights on real photographs, on 2x2: python -m benchmarks.pretrained {parity,quantization} FILE_OR_FOLDER...

It downloads Google's ViT-B and SigLIP-B, and DINOv2-S with and without registers.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tests.support.processes import on_ranks
from vit2d.engine.config.schema import DataConfig
from vit2d.engine.data.sources import IMAGE_SUFFIXES, files_under
from vit2d.engine.data.transforms import ImageTransform
from vit2d.models import Grid, load_model, load_text_head
from vit2d.models.parallel import fsdp_groups, local, weights_held
from vit2d.models.weights import export, open_weights

from .measuring import timed
from .report import markdown

VIT, DINOV2 = "google/vit-base-patch16-224", "facebook/dinov2-small"
REGISTERS, SIGLIP = "facebook/dinov2-with-registers-small", "google/siglip-base-patch16-224"
LABELS = ["astronaut", "cat", "cup of coffee", "flower", "motorcycle", "rocket", "temple", "dog", "brick wall"]
BATCH = 16


@torch.no_grad()
def from_files(
    source: str, paths: list[Path], tokens: bool = False, labels: list[str] | None = None
) -> tuple[Tensor, int, float]:
    """The outputs for the files, the bytes of this rank's weights, and the median seconds for a batch."""
    grid = Grid(2, 2)
    classes: dict[str, Any] = {"num_classes": len(labels)} if labels else {}
    model, report = load_model(source, grid=grid, quiet=True, **classes)
    if labels:
        load_text_head(model, source, labels)
    assert report.preprocessing is not None
    transform = ImageTransform(model.eval().architecture, report.preprocessing, DataConfig())
    outputs: list[Tensor] = []
    seconds = []

    def run(images: Tensor) -> None:
        outputs.append((model.forward_features if tokens else model)(grid.split(images)).cpu())

    with weights_held(fsdp_groups(model)):
        for start in range(0, len(paths), BATCH):
            images = torch.stack([transform({"image": path})["image"] for path in paths[start : start + BATCH]])
            seconds.append(timed(grid.world, partial(run, images)))
            outputs[-1] = torch.cat(grid.world.collect(outputs[-1])[:: grid.cols])
    return torch.cat(outputs), sum(local(p).nbytes for p in model.parameters()), statistics.median(seconds)


@torch.no_grad()
def parity(paths: list[Path]) -> None:
    import transformers

    photographs = [Image.open(path).convert("RGB") for path in paths]
    for name in (VIT, DINOV2, REGISTERS):
        kind = transformers.AutoModelForImageClassification if name == VIT else transformers.AutoModel
        inputs = transformers.AutoImageProcessor.from_pretrained(name)(photographs, return_tensors="pt")
        theirs = kind.from_pretrained(name).eval()(**inputs)[0]
        ours = on_ranks(4, from_files, name, paths, name != VIT)[0][0]
        print(f"{name}: largest difference from transformers on {len(paths)} files: {(ours - theirs).abs().max():.1e}")
        if name != VIT:
            exact = kind.from_pretrained(name).double().eval()(inputs["pixel_values"].double())[0]
            print(f"  in the class token {(ours - theirs)[:, 0].abs().max():.1e}")
            print(f"  transformers' own rounding, against its float64: {(theirs - exact).abs().max():.1e}")
    siglip_parity(paths, photographs)


def siglip_parity(paths: list[Path], photographs: list[Image.Image]) -> None:
    import transformers

    prompts, processor = (
        [f"a photo of a {label}." for label in LABELS],
        transformers.AutoProcessor.from_pretrained(SIGLIP),
    )
    inputs = processor(text=prompts, images=photographs, padding="max_length", return_tensors="pt")
    theirs = transformers.AutoModel.from_pretrained(SIGLIP).eval()(**inputs)
    features, logits = (on_ranks(4, from_files, SIGLIP, paths, False, labels)[0][0] for labels in (None, LABELS))
    print(f"{SIGLIP}: pooled output {(features - theirs.vision_model_output.pooler_output).abs().max():.1e}")
    print(f"  zero-shot logits {(logits - theirs.logits_per_image).abs().max():.1e}")
    for path, ours, wanted in zip(paths, logits.argmax(1), theirs.logits_per_image.argmax(1), strict=True):
        print(f"  {path.name}: {LABELS[ours]}; transformers says {LABELS[wanted]}")


def quantization(paths: list[Path]) -> None:
    rows = [["Weights", "File MB", "Of fp32", "MB a rank", "Images/s", "Same top-1", "Logit error"]]
    for scheme in (None, "int8", "fp8", "int4"):
        with tempfile.TemporaryDirectory() as folder:
            export(open_weights(VIT), Path(folder), "vit2d", "fp32", scheme, {})
            size = Path(folder, "model.safetensors").stat().st_size
            logits, held, seconds = on_ranks(4, from_files, folder, paths, timeout=3600)[0]
        if scheme is None:
            exact, exact_size = logits, size
        same = (logits.argmax(1) == exact.argmax(1)).float().mean()
        sizes = [f"{size / 1e6:.1f}", f"{size / exact_size:.1%}", f"{held / 1e6:.1f}"]
        rows.append(
            [
                scheme or "fp32",
                *sizes,
                f"{BATCH / seconds:.1f}",
                f"{same:.1%}",
                f"{(logits - exact).norm() / exact.norm():.1%}",
            ]
        )
    print(f"{len(paths)} images\n{markdown(rows)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["parity", "quantization"])
    parser.add_argument("images", type=Path, nargs="+")
    options = parser.parse_args()
    found = [
        path / name
        for path in options.images
        for name in (files_under(path, IMAGE_SUFFIXES) if path.is_dir() else [""])
    ]
    {"parity": parity, "quantization": quantization}[options.check](found)
