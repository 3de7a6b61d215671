"""The built-in sources of data and tasks, by the names that a config gives them.

Entries are import paths, so that a config's names can be checked before torch is imported.
"""

SOURCES = {
    "digits": "vit2d.engine.data.sources.digits:Digits",
    "cifar10": "vit2d.engine.data.sources.small_sets:Cifar10",
    "cifar100": "vit2d.engine.data.sources.small_sets:Cifar100",
    "mnist": "vit2d.engine.data.sources.small_sets:Mnist",
    "fashion_mnist": "vit2d.engine.data.sources.small_sets:FashionMnist",
    "fashion_mosaics": "vit2d.engine.data.sources.mosaics:FashionMosaics",
    "folder": "vit2d.engine.data.sources.folder:ImageFolder",
    "list": "vit2d.engine.data.sources.table:FileList",
    "masks": "vit2d.engine.data.sources.masks:MaskFolders",
    "video": "vit2d.engine.data.sources.folder:VideoFolder",
    "shards": "vit2d.engine.data.sources.shards:Shards",
    "custom": "vit2d.engine.data.sources.dataset:UserDataset",
}

TASKS = {
    "classification": "vit2d.engine.tasks.classification:Classification",
    "multilabel": "vit2d.engine.tasks.multilabel:Multilabel",
    "regression": "vit2d.engine.tasks.regression:Regression",
    "segmentation": "vit2d.engine.tasks.segmentation:Segmentation",
    "pixel_regression": "vit2d.engine.tasks.pixel_regression:PixelRegression",
    "mae": "vit2d.engine.tasks.mae:MaskedAutoencoding",
    "dino": "vit2d.engine.tasks.dino:Dino",
    "distill": "vit2d.engine.tasks.distill:Distill",
}
