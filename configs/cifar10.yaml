# CIFAR-10 from scratch, for GPUs. It is downloaded unless data.root holds it.
# Expected: not measured. This recipe has not been trained to its end.
recipe: none
model: {name: vit_tiny_2d_patch4_32, drop_path_rate: 0.1}
data: {source: cifar10}
augment: {crop: padded, padding: 4, hflip: 0.5, auto_augment: rand-m9-mstd0.5-inc1, mixup: 0.8, cutmix: 1.0}
parallel: {grid: auto}
train: {batch_size: 512, epochs: 200, precision: bf16, compile: auto, label_smoothing: 0.1, clip_grad_norm: 1.0}
optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.05}
schedule: {name: cosine, warmup_epochs: 10, min_lr: 1e-5}
