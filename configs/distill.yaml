# Distils DINOv2-small into a small ViT on the images in data.root, without labels.
# docs/self_supervised.md has what it gains.
task: {name: distill, teacher: facebook/dinov2-small}
model: {name: vit_mini_2d_patch4_28, img_size: 48, patch_size: 8}
data: {source: folder, root: data/images}
train: {batch_size: 32, max_steps: 400}
optimizer: {name: muon, lr: 4e-3}
