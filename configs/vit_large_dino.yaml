# DINOv2's short recipe for ViT-L/16, from scratch on the images in data.root. The planner chooses the grid and the
# accumulation, and the run is the same on any number of GPUs. It has not been trained to its end.
recipe: none
task: {name: dino, teacher_momentum: [0.992, 1.0]}
model: {name: vit_large_2d_patch16_224, init_values: 1.0e-5, drop_path_rate: 0.3}
parallel: {grid: auto}
data: {source: folder, root: data/imagenet}
augment: {scale: [0.32, 1.0], hflip: 0.5}
train: {batch_size: 2048, max_steps: 125000, eval_every_steps: 12500, precision: bf16, clip_grad_norm: 3.0}
optimizer: {name: adamw, lr: 5.66e-3, weight_decay: 0.04, final_weight_decay: 0.4, layer_decay: 0.9}
schedule: {name: cosine, warmup_steps: 12500, min_lr: 1.0e-6}
