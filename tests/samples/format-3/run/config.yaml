# vit2d run folder, format 1
task:
  name: classification
  best: null
  balanced_sampling: false
  class_weights: null
  threshold: null
  error: null
  layers: []
  detail: null
  mask_ratio: null
  normalize_patches: null
  decoder_dim: null
  decoder_depth: null
  decoder_heads: null
  decoder_mlp_ratio: null
  own: null
model:
  quantization: int8
  lora:
    rank: 2
    alpha: null
    targets:
    - qkv
    - proj
    - fc1
    - fc2
  weights: base
  strict: true
  ema: false
  class_order: data
  bf16_weights: []
  templates: []
  arguments: {}
parallel:
  grid: null
  memory: null
  offload: false
  transport: auto
  overlap: auto
  token_split: auto
  device: auto
  timeout: 600.0
  device_memory_gb: null
  device_tflops: null
  bandwidth_gbit: null
  node_bandwidth_gbit: null
  gpus_per_node: null
data:
  source: digits
  root: null
  classes: []
  val_fraction: 0.1
  max_train_samples: 16
  max_val_samples: 8
  download: true
  workers: 0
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
  batch_size: 8
  epochs: 2
  max_steps: 2
  accumulation: 1
  precision: fp32
  initial_scale: 65536.0
  tf32: true
  recompute: false
  compile: false
  loss: ce
  label_smoothing: 0.1
  bce_threshold: null
  clip_grad_norm: 1.0
  ema_decay: null
  freeze: []
  freeze_backbone: false
  shuffle: true
  drop_last: false
  log_every: 1
  eval_every_epochs: 1
  eval_every_steps: null
  patience: null
optimizer:
  name: adamw
  lr: 0.03
  weight_decay: 0.05
  decay_everything: false
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  momentum: 0.9
  nesterov: false
  layer_decay: null
schedule:
  name: cosine
  warmup_epochs: 2.0
  warmup_steps: null
  min_lr: 0.0
  by_epoch: false
checkpoint:
  every_steps: 500
  every_epochs: null
  keep: 3
  allow_changes: []
seed: 0
output: run
resume: auto
notice: null
