# The bundled 8x8 handwritten digits. Needs no download and no GPU.
# Expected: above 93% top-1 on the held-out digits; docs/results.md has the measurement.
recipe: none
model: {name: vit_micro_2d_patch4_8}
data: {source: digits}
train: {batch_size: 64, epochs: 15, label_smoothing: 0.1, clip_grad_norm: 1.0}
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.05}
schedule: {name: cosine, warmup_epochs: 2}
