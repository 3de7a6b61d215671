# ViT-Base on ImageNet-1k with DeiT's recipe. Set data.root.
# Published: 81.8% top-1. Not reproduced here.
base: deit.yaml
model: {name: vit_base_2d_patch16_224}
