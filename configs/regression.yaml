# How many shoes and other articles does a mosaic of Fashion-MNIST show, and how much of it do they cover?
# docs/tasks.md has the score beside a trivial baseline.
# For your own list of files and numbers: --set data.source=list --set data.train=numbers.csv
recipe: none
task: {name: regression}
model: {name: vit_mini_2d_patch4_28, img_size: 56, patch_size: 14, in_chans: 1}
data: {source: fashion_mosaics}
train: {batch_size: 128, epochs: 4, clip_grad_norm: 1.0}
optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.05}
schedule: {name: cosine, warmup_epochs: 0.5}
