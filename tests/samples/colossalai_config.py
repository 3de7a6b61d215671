import os
from pathlib import Path

from colossalai.engine import AMP_TYPE

BATCH_SIZE = 8
IMG_SIZE = 32
PATCH_SIZE = 8
DIM = 16
NUM_EPOCHS = 2
NORMALIZE = dict(type="Normalize", mean=[0.49, 0.48, 0.45], std=[0.2, 0.2, 0.2])

train_data = dict(
    dataset=dict(
        type="CIFAR10Dataset",
        root=Path(os.environ["DATA"]),
        transform_pipeline=[
            dict(type="RandomCrop", size=IMG_SIZE, padding=4),
            dict(type="RandomHorizontalFlip"),
            dict(type="ToTensor"),
            NORMALIZE,
        ],
    ),
    dataloader=dict(batch_size=BATCH_SIZE, pin_memory=True, num_workers=0, shuffle=True, drop_last=True),
)
test_data = dict(
    dataset=dict(
        type="CIFAR10Dataset",
        root=Path(os.environ["DATA"]),
        train=False,
        transform_pipeline=[dict(type="Resize", size=IMG_SIZE), dict(type="ToTensor"), NORMALIZE],
    ),
    dataloader=dict(batch_size=BATCH_SIZE, pin_memory=True),
)
optimizer = dict(type="Adam", lr=0.003, weight_decay=0)
loss = dict(type="CrossEntropyLoss2D")
model = dict(
    type="VisionTransformerFromConfig",
    tensor_splitting_cfg=dict(type="ViTInputSplitter2D"),
    embedding_cfg=dict(type="ViTPatchEmbedding2D", img_size=IMG_SIZE, patch_size=PATCH_SIZE, embed_dim=DIM),
    token_fusion_cfg=dict(
        type="ViTTokenFuser2D", img_size=IMG_SIZE, patch_size=PATCH_SIZE, embed_dim=DIM, drop_rate=0.1
    ),
    norm_cfg=dict(type="LayerNorm2D", normalized_shape=DIM, eps=1e-6),
    block_cfg=dict(
        type="ViTBlock",
        attention_cfg=dict(
            type="ViTSelfAttention2D",
            hidden_size=DIM,
            num_attention_heads=4,
            attention_dropout_prob=0.0,
            hidden_dropout_prob=0.1,
            checkpoint=True,
        ),
        droppath_cfg=dict(type="VanillaViTDropPath"),
        mlp_cfg=dict(type="ViTMLP2D", in_features=DIM, dropout_prob=0.1, mlp_ratio=1, checkpoint=True),
        norm_cfg=dict(type="LayerNorm2D", normalized_shape=DIM, eps=1e-6),
    ),
    head_cfg=dict(type="ViTHead2D", hidden_size=DIM, num_classes=10),
    embed_dim=DIM,
    depth=2,
    drop_path_rate=0.0,
)
hooks = [
    dict(type="LogMetricByEpochHook"),
    dict(type="Accuracy2DHook"),
    dict(type="LossHook"),
    dict(type="TensorboardHook", log_dir="./tb_logs"),
    dict(type="SaveCheckpointHook", interval=1, checkpoint_dir="./ckpt"),
]
parallel = dict(pipeline=dict(size=1), tensor=dict(size=4, mode="2d"))
fp16 = dict(mode=AMP_TYPE.PARALLEL, initial_scale=2**8)
lr_scheduler = dict(type="LinearWarmupLR", warmup_epochs=1)
num_epochs = NUM_EPOCHS
logging = dict(root_path="./logs")
