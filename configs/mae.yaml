# Masked autoencoding on Fashion-MNIST, without its labels. docs/tasks.md has the loss beside a trivial baseline, and
# what it is worth to few_labels.yaml. For your own images: --set data.source=folder --set data.root=PATH
recipe: none
task: {name: mae, decoder_dim: 64, decoder_depth: 1, decoder_heads: 4}
model: {name: vit_mini_2d_patch4_28, in_chans: 1}
data: {source: fashion_mnist}
train: {batch_size: 256, epochs: 4, clip_grad_norm: 1.0}
optimizer: {name: adamw, lr: 3e-3, weight_decay: 0.05, betas: [0.9, 0.95]}
schedule: {name: cosine, warmup_epochs: 0.5}
