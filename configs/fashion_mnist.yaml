# Fashion-MNIST, from Debian's dataset-fashion-mnist package if it is installed, or else downloaded.
# Expected: above 86% top-1 on the 10,000 test images; docs/performance.md has the measurement.
recipe: none
model: {name: vit_mini_2d_patch4_28, in_chans: 1}
data: {source: fashion_mnist}
train: {batch_size: 256, epochs: 5, label_smoothing: 0.1, clip_grad_norm: 1.0}
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.05}
schedule: {name: cosine, warmup_epochs: 0.5}
