# DeiT III's second stage: 20 epochs at 224 pixels, from the run of vit_large.yaml.
# Published: 84.9% top-1. Not reproduced here.
base: vit_large.yaml
model: {img_size: 224, weights: runs/vit_large-vit_large_2d_patch16_224-folder}
augment: {auto_augment: rand-m9-mstd0.5-inc1, color_jitter: 0, repeats: 1}
train: {batch_size: 512, epochs: 20, loss: ce, label_smoothing: 0.1, clip_grad_norm: null}
optimizer: {name: adamw, lr: 1e-5, weight_decay: 0.1}
