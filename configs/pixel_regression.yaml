# Predicts numbers for each pixel, such as depth or height, from data.root's images and masks of numbers.
# docs/dense.md has what it reaches.
task: {name: pixel_regression, decoder: dpt}
model: {weights: facebook/dinov2-small, img_size: 224}
data: {source: masks, root: data/depth}
