"""Tiny data and settings for each task."""

import numpy as np
import torch
from PIL import Image

from .reference import AWKWARD, randomised

MODEL = {name: value for name, value in AWKWARD.items() if name != "num_classes"}
NAMES = ["a", "b", "c", "d", "e"]
TASKS = ["classification", "multilabel", "regression", "segmentation", "mae"]
DINO = "task.name=dino task.prototypes=64 task.head_dim=16 task.bottleneck_dim=8 task.local_crops=2"
SMALL_DECODER = {"decoder_dim": 10, "decoder_depth": 2, "decoder_heads": 2, "decoder_mlp_ratio": 1.5}


def samples(task, count, seed, size=(12, 12)):
    """Returns (image, label) pairs. Masks ignore very unequal shares of their pixels, and the second one all."""
    generator = np.random.default_rng(seed)
    images = generator.integers(256, size=(count, *size, 3), dtype=np.uint8)
    if task == "classification":
        labels = generator.permutation([*range(5), *generator.choice(5, count - 5, p=[0.6, 0.2, 0.1, 0.1, 0])]).tolist()
    elif task == "multilabel":
        labels = generator.random((count, 5)) < [0.7, 0.5, 0.3, 0.3, 0.3]
        labels[0], labels[1] = True, False
    elif task == "regression":
        labels = generator.normal([1000, -3, 0, 5, 0.01], [200, 1, 30, 0.1, 0.001], size=(count, 5))
    elif task == "segmentation":
        labels = generator.choice(5, (count, *size), p=[0.5, 0.2, 0.1, 0.1, 0.1]).astype(np.uint8)
        labels[generator.random(labels.shape) < generator.random((count, 1, 1))] = 255
        labels[1] = 255
    else:
        return [Image.fromarray(image) for image in images]
    return list(zip(images, labels, strict=True))


def settings(task, train=21, val=11, size=(12, 12), **task_keys):
    """Returns a config's task and data sections."""
    data = {"source": "custom", "train": samples(task, train, 0, size), "val": samples(task, val, 1, size)}
    data |= {"classes": [] if task == "mae" else NAMES, "mean": 0.5, "std": 0.25, "crop_pct": 1}
    return {"task": {"name": task, **(SMALL_DECODER if task == "mae" else {}), **task_keys}, "data": data}


def overrides(task, output, **task_keys):
    """Returns overrides of quickstart.yaml for `vit2d.engine.train`, with three steps per epoch."""
    train = {"batch_size": 8, "epochs": 2, "log_every": 1}
    optimizer = {"name": "adamw", "lr": 0.003, "eps": 1e-4}
    model = MODEL | {"drop_path_rate": 0.3}
    return settings(task, **task_keys) | {"model": model, "train": train, "optimizer": optimizer, "output": output}


def transformers_mae(**changes):
    import transformers

    sizes = {"hidden_size": 12, "num_attention_heads": 3, "intermediate_size": 29, "num_hidden_layers": 2}
    sizes |= {"decoder_hidden_size": 20, "decoder_num_attention_heads": 5, "decoder_intermediate_size": 37}
    sizes |= {"decoder_num_hidden_layers": 2, "image_size": 12, "patch_size": 4, "mask_ratio": 0.6}
    return randomised(transformers.ViTMAEForPreTraining(transformers.ViTMAEConfig(**sizes | changes)))


def as_inputs(pairs):
    images = np.stack([np.asarray(pair[0] if isinstance(pair, tuple) else pair) for pair in pairs])
    return ((torch.from_numpy(images).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25).double()


def write_masks(root, count=6, size=(12, 12), save=None, splits=("train", "val")):
    """Writes random images, and masks of three classes through `save(classes, path without its ending)`."""
    generator = np.random.default_rng(0)
    masks = {}
    for split in splits:
        for kind in ("images", "masks"):
            (root / split / kind).mkdir(parents=True)
        for index in range(count):
            shape = size(index) if callable(size) else size
            image = generator.integers(256, size=(*shape, 3), dtype=np.uint8)
            Image.fromarray(image).save(root / split / f"images/{index}.png")
            masks[split, index] = mask = (image[..., 0] // 86).astype(np.uint8)
            stem = root / split / f"masks/{index}"
            (save or (lambda classes, stem: Image.fromarray(classes).save(f"{stem}.png")))(mask, stem)
    return masks
