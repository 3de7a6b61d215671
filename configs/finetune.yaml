# Fine-tunes published weights. The batch, the rates and the rest follow from the job: see docs/recipes.md.
# For your own images: --set data.source=folder --set data.root=PATH
model: {weights: facebook/dinov2-small}
data: {source: fashion_mnist}
