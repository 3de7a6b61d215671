# vit2d run folder, format 1
task:
  name: mae
  best: null
  balanced_sampling: false
  class_weights: null
  threshold: null
  error: null
  layers: []
  detail: null
  mask_ratio: null
  normalize_patches: null
  decoder_dim: 4
  decoder_depth: 1
  decoder_heads: 1
  decoder_mlp_ratio: 1.0
  own: null
model:
  embed_dim: 4
  depth: 1
  num_heads: 2
  mlp_ratio: 1.0
  name: vit_micro_2d_patch4_8
  strict: true
  ema: false
  bf16_weights: []
  templates: []
  arguments: {}
parallel:
  grid: null
  memory: null
  offload: false
  transport: auto
  overlap: auto
  device: auto
  timeout: 600.0
  device_memory_gb: null
  device_tflops: null
  bandwidth_gbit: null
data:
  source: masks
  root: data
  classes: []
  val_fraction: 0.1
  max_train_samples: null
  max_val_samples: null
  download: true
  workers: null
  skip_damaged: false
  max_pixels: 100000000
  frame_stride: 1
  columns:
    path: null
    label: []
  tag_separator: null
  mask_values: []
  ignore_value: auto
  fit: null
  window_overlap: 0.25
  mean: []
  std: []
  crop_pct: null
  interpolation: null
  train: null
  val: null
augment:
  crop: none
  scale:
  - 0.08
  - 1.0
  padding: 4
  hflip: 0.0
  color_jitter: 0.0
  auto_augment: null
  random_erasing: 0.0
  mixup: 0.0
  cutmix: 0.0
  mix_prob: 1.0
  repeats: 1
train:
  batch_size: 2
  epochs: 2
  max_steps: 2
  accumulation: 1
  precision: fp32
  initial_scale: 65536.0
  tf32: true
  recompute: false
  compile: false
  loss: ce
  label_smoothing: 0.0
  bce_threshold: null
  clip_grad_norm: null
  ema_decay: null
  freeze: []
  shuffle: true
  drop_last: false
  log_every: 1
  eval_every_epochs: 1
  eval_every_steps: null
  patience: null
optimizer:
  name: sgd
  lr: 0.05
  weight_decay: 0.05
  decay_everything: false
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  momentum: 0.0
  nesterov: false
  layer_decay: null
schedule:
  name: cosine
  warmup_epochs: 0.0
  warmup_steps: null
  min_lr: 0.0
  by_epoch: false
checkpoint:
  every_steps: 500
  every_epochs: null
  keep: 3
  allow_changes: []
seed: 0
output: mae
resume: auto
notice: null
