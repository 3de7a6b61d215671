# Fine-tunes DINOv2-Small on 300 Fashion-MNIST images, in minutes on a CPU.
# For your own: --set data.source=folder --set data.root=PATH
#               --set data.max_train_samples=null --set data.max_val_samples=null
# Expected: far above the same model from scratch; docs/results.md has the measurement.
model: {weights: facebook/dinov2-small, img_size: 112}
data: {source: fashion_mnist, max_train_samples: 300, max_val_samples: 300, crop_pct: 1.0}
augment: {hflip: 0.5}
train: {batch_size: 20, epochs: 3, label_smoothing: 0.1, clip_grad_norm: 1.0, eval_every_epochs: 3, log_every: 5}
optimizer: {name: adamw, lr: 2e-4, weight_decay: 0.05, layer_decay: 0.65}
schedule: {name: cosine, warmup_epochs: 0.5}
