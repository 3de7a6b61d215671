# DeiT's ImageNet-1k recipe (Touvron et al., 2021), shared by vit_tiny.yaml, vit_small.yaml and vit_base.yaml.
# data.root needs train/ and val/, each with one folder a class.
recipe: none
model: {name: vit_base_2d_patch16_224, drop_path_rate: 0.1}
data: {source: folder, root: data/imagenet}
augment:
  crop: resized
  hflip: 0.5
  auto_augment: rand-m9-mstd0.5-inc1
  random_erasing: 0.25
  mixup: 0.8
  cutmix: 1.0
  repeats: 3
parallel: {grid: auto}
train:
  batch_size: 1024
  epochs: 300
  precision: bf16
  compile: auto
  label_smoothing: 0.1
  ema_decay: 0.99996
  drop_last: true
optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.05}
schedule: {name: cosine, warmup_epochs: 5, min_lr: 1e-5}
