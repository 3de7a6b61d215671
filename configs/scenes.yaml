# Segments scenes of any size, such as tiled GeoTIFFs, from data.root's images and masks. For other bands than RGB, set
# model.in_chans. docs/dense.md has what it reaches.
task: {name: segmentation, dice_weight: 1}
model: {weights: facebook/dinov2-small, img_size: 224}
data: {source: masks, root: data/scenes, rare_class_windows: 0.33}
augment: {hflip: 0.5, quarter_turns: true}    # seen from above, no direction is special
