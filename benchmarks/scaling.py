"""The planner's estimates for large clusters: python -m benchmarks.scaling"""

from vit2d.engine.config import load_config
from vit2d.engine.model_builder import ModelBuilder
from vit2d.engine.planning import Hardware, plan, recommend, size_text

from .report import markdown

MODELS = {
    "ViT-L/16": "",
    "ViT-L/16, CUDA graph": "train.cuda_graph=true",
    "22B": "model.embed_dim=6144 model.depth=48 model.num_heads=48 model.patch_size=14 train.recompute=true",
}
COMMON = "model.name=vit_large_2d_patch16_224 model.num_classes=1000 train.batch_size=4096 train.precision=bf16"

if __name__ == "__main__":
    rows = [["Model", "GPUs", "Recommended", "Memory a GPU", "Sent a step", "Images/s", "Plain data parallelism"]]
    for title, settings in MODELS.items():
        config = load_config(None, f"{COMMON} {settings}".split())
        outline = ModelBuilder.for_training(config).outline()
        for gpus in (64, 256, 1024):
            estimates = plan(outline, config, gpus, Hardware.of(config.parallel))
            best, plain = recommend(estimates), next(one for one in estimates if one.layout.replicas == gpus)
            speeds = [f"{4096 / one.seconds:,.0f}" if one.fits else "does not fit" for one in (best, plain)]
            rows.append(
                [
                    title,
                    str(gpus),
                    f"{best.layout.name}, {best.layout.mode}",
                    size_text(best.memory),
                    size_text(best.bytes_sent),
                    *speeds,
                ]
            )
    print(markdown(rows))
