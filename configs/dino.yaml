# Adapts DINOv2-small to the images in data.root, without labels. It is sized for a CPU: on a GPU, leave out
# model.img_size, task.local_crops and train. docs/self_supervised.md has what it gains.
task: {name: dino, local_crops: 4}
model: {weights: facebook/dinov2-small, img_size: 84}
data: {source: folder, root: data/images}
train: {batch_size: 32, max_steps: 100}
