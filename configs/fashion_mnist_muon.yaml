# Fashion-MNIST to 87%, quickly: Muon, larger patches and fewer blocks. docs/performance.md has the measurement.
base: fashion_mnist.yaml
model: {patch_size: 7, depth: 3}
parallel: {grid: 1x1}
train: {epochs: 2}
optimizer: {name: muon, lr: 8e-3, momentum: 0.8, betas: [0.9, 0.95]}
schedule: {name: linear, warmup_epochs: 0.1}
