# finetune.yaml with LoRA: DINOv2-Small stays frozen, and adapters of rank 8 are trained with the head.
# For a smaller body: --set model.quantization=int8, or --set 'model.bf16_weights=*'
# Expected: near finetune.yaml's score; docs/results.md has the measurement.
base: finetune.yaml
model: {lora: {rank: 8, alpha: 16}}
optimizer: {lr: 1e-3, layer_decay: null}
