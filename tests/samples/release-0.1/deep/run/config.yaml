# vit2d run folder, format 1
model:
  in_chans: 1
  embed_dim: 4
  depth: 1
  num_heads: 1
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
  device: auto
  timeout: 600.0
  device_memory_gb: null
  device_tflops: null
  bandwidth_gbit: null
data:
  source: list
  root: data
  classes: []
  val_fraction: 0.2
  max_train_samples: null
  max_val_samples: null
  download: true
  workers: null
  skip_damaged: false
  max_pixels: 100000000
  frame_stride: 1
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
  hflip: 0.5
  color_jitter: 0.0
  auto_augment: null
  random_erasing: 0.0
  mixup: 1.0
  cutmix: 0.0
  mix_prob: 1.0
  repeats: 1
train:
  batch_size: 4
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
  shuffle: true
  drop_last: false
  log_every: 1
  eval_every_epochs: 1
  eval_every_steps: null
optimizer:
  name: sgd
  lr: 0.1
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
output: run
resume: auto
notice: null
