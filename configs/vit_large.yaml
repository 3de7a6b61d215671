# ViT-Large on ImageNet-1k with DeiT III's recipe (Touvron et al., 2022): 800 epochs at 192 pixels. Set data.root.
# Published: 84.9% top-1, after vit_large_finetune.yaml. Not reproduced here.
recipe: none
model:
  name: vit_large_2d_patch16_224
  img_size: 192
  no_embed_class: true
  init_values: 1e-4
  drop_path_rate: 0.45
  drop_path_uniform: true
data: {source: folder, root: data/imagenet, crop_pct: 1.0}
augment: {crop: resized, hflip: 0.5, auto_augment: 3a, color_jitter: 0.3, mixup: 0.8, cutmix: 1.0, repeats: 3}
parallel: {grid: auto}
train:
  batch_size: 2048
  epochs: 800
  precision: bf16
  compile: auto
  loss: bce
  bce_threshold: 0
  clip_grad_norm: 1.0
  drop_last: true
optimizer: {name: lamb, lr: 3e-3, weight_decay: 0.05}
schedule: {name: cosine, warmup_epochs: 5, min_lr: 1e-5}
