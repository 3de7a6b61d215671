# Segments the NIfTI volumes in data.root in 3D, from 2D weights. The window suits small organs and a CPU: for whole
# scans, raise model.num_frames and model.img_size. docs/dense.md has what it reaches.
task: {name: segmentation}
model: {weights: facebook/dinov2-small, in_chans: 1, patch_size: 8, tubelet_size: 8, num_frames: 32, img_size: [48, 32]}
data: {source: masks, root: data/volumes}
train: {batch_size: 4}
