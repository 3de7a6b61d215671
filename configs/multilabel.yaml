# Which articles does a mosaic of Fashion-MNIST show? docs/tasks.md has the score beside a trivial baseline.
# For your own list of files and tags: --set data.source=list --set data.train=tags.csv
recipe: none
task: {name: multilabel}
model: {name: vit_mini_2d_patch4_28, img_size: 56, patch_size: 14, in_chans: 1}
data: {source: fashion_mosaics}
train: {batch_size: 128, epochs: 5, clip_grad_norm: 1.0}
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.05}
schedule: {name: cosine, warmup_epochs: 0.5}
