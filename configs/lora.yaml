# finetune.yaml with LoRA: the body stays frozen, and adapters of rank 8 are trained with the head.
# For a smaller body: --set model.quantization=int8, or --set 'model.bf16_weights=*'
base: finetune.yaml
model: {lora: {rank: 8, alpha: 16}}
