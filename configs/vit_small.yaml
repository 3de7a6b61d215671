# ViT-Small on ImageNet-1k with DeiT's recipe. Set data.root.
# Published: 79.9% top-1. Not reproduced here.
base: deit.yaml
model: {name: vit_small_2d_patch16_224}
