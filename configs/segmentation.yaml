# Which article does each pixel of a mosaic of Fashion-MNIST belong to? docs/tasks.md has the score beside a trivial
# baseline. For your own images and masks: --set data.source=masks --set data.root=PATH
recipe: none
task: {name: segmentation, detail: 14}
model: {name: vit_mini_2d_patch4_28, img_size: 56, patch_size: 14, in_chans: 1}
data: {source: fashion_mosaics}
train: {batch_size: 64, epochs: 4, clip_grad_norm: 1.0}
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.05}
schedule: {name: cosine, warmup_epochs: 0.5}
