"""The built-in sources of data and tasks, by the names that a config gives them.

Entries are import paths, so that a config's names can be checked before torch is imported.
"""

SOURCES = {
    "digits": "vit2d.engine.data.sources.digits:Digits",
}

TASKS = {
    "classification": "vit2d.engine.tasks.classification:Classification",
    "multilabel": "vit2d.engine.tasks.multilabel:Multilabel",
    "regression": "vit2d.engine.tasks.regression:Regression",
    "segmentation": "vit2d.engine.tasks.segmentation:Segmentation",
    "mae": "vit2d.engine.tasks.mae:MaskedAutoencoding",
}
