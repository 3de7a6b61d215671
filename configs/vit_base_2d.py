"""ViT-Base on the image folder in $DATA, with DeiT's recipe. Without $DATA, a short run on the bundled digits.

Published for the recipe on ImageNet-1k: 81.8% top-1. Not reproduced here.
"""

import os

model = {"name": "vit_base_2d_patch16_224", "drop_path_rate": 0.1}
parallel = {"grid": None}  # the squarest, where the recipe would ask the planner

data: dict[str, object]

if os.environ.get("DATA"):
    base = "deit.yaml"
    data = {"source": "folder", "root": os.environ["DATA"]}
else:
    notice = "$DATA is not set, so this is a short run on the bundled digits. It shows that the grid works, no more."
    recipe = "none"
    data = {"source": "digits", "max_val_samples": 32}
    train = {"batch_size": 8, "epochs": 1, "max_steps": 10, "log_every": 1, "clip_grad_norm": 1.0}
    optimizer = {"name": "adamw", "lr": 1e-4}
    schedule = {"warmup_steps": 5}
