# ViT-Tiny on ImageNet-1k with DeiT's recipe. Set data.root.
# Published: 72.2% top-1. Not reproduced here.
base: deit.yaml
model: {name: vit_tiny_2d_patch16_224}
