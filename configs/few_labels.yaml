# Fashion-MNIST with 1,000 labels: from scratch, or with --set model.weights=RUN from a run of mae.yaml.
# docs/tasks.md has both scores.
recipe: none
model: {name: vit_mini_2d_patch4_28, in_chans: 1}
data: {source: fashion_mnist, max_train_samples: 1000}
augment: {hflip: 0.5}
train: {batch_size: 50, epochs: 20, label_smoothing: 0.1, clip_grad_norm: 1.0, eval_every_epochs: 20}
optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.05}
schedule: {name: cosine, warmup_epochs: 2}
