"""Reads weights of any format into a model on a grid, and writes them back out.

A source passes through `sources/` (finds and opens the files), `formats/` (renames the tensors), `open.py` (fills in
`Weights`), `arguments.py` (chooses the model), `adapt.py` and `head.py` (fit the tensors to it) and `load.py`.
"""

from .adapt import is_adapter
from .arguments import require_preprocessing, require_settled, resolve_arguments
from .bases import fingerprint, require_same_base, slots_supplied_by
from .contents import Weights
from .exporter import default_format, export, require_finished, save_weights
from .formats import timm_model, timm_names
from .head import (
    as_two_classes,
    has_regression_head,
    in_standardised_units,
    match_classes,
    rows_named,
    with_head_for,
    without_head,
)
from .inspection import describe
from .load import LoadReport, full_state_dict, load_extra_tensors, load_opened, load_weights
from .open import open_weights, open_without_base
from .quantization import dequantize, quantize
from .sources import WeightsSource, find
from .text_head import DEFAULT_TEMPLATES, load_text_head
from .whole_model import load_model

__all__ = [
    "DEFAULT_TEMPLATES",
    "LoadReport",
    "Weights",
    "WeightsSource",
    "as_two_classes",
    "default_format",
    "dequantize",
    "describe",
    "export",
    "find",
    "fingerprint",
    "full_state_dict",
    "has_regression_head",
    "in_standardised_units",
    "is_adapter",
    "load_extra_tensors",
    "load_model",
    "load_opened",
    "load_text_head",
    "load_weights",
    "match_classes",
    "open_weights",
    "open_without_base",
    "quantize",
    "require_finished",
    "require_preprocessing",
    "require_same_base",
    "require_settled",
    "resolve_arguments",
    "rows_named",
    "save_weights",
    "slots_supplied_by",
    "timm_model",
    "timm_names",
    "with_head_for",
    "without_head",
]
