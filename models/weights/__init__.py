"""Reads weights of any format into a model on a grid, and writes them back out.

A source passes through `sources/` (finds and opens the files), `formats/` (renames the tensors), `open.py` (fills in
`Weights`), `arguments.py` (chooses the model), `adapt.py` and `head.py` (fit the tensors to it) and `load.py`.
"""

from ..checkpoint import Description, best_checkpoint
from .adapt import is_adapter
from .arguments import require_preprocessing, require_settled, resolve_arguments
from .bases import fingerprint, require_same_base, supplied_by
from .contents import Weights
from .exporter import default_format, export, require_finished, save_weights
from .formats import timm_model, timm_names
from .head import as_two_classes, gives_numbers, match_classes, rows_named, standardised, with_rows_for, without_head
from .inspection import describe
from .load import LoadReport, full_state_dict, load_beside, load_opened, load_weights
from .open import open_weights, recorded_with
from .quantization import dequantize, quantize
from .sources import WeightsSource, find
from .text_head import DEFAULT_TEMPLATES, load_text_head
from .whole_model import load_model

__all__ = [
    "DEFAULT_TEMPLATES",
    "Description",
    "LoadReport",
    "Weights",
    "WeightsSource",
    "as_two_classes",
    "best_checkpoint",
    "default_format",
    "dequantize",
    "describe",
    "export",
    "find",
    "fingerprint",
    "full_state_dict",
    "gives_numbers",
    "is_adapter",
    "load_beside",
    "load_model",
    "load_opened",
    "load_text_head",
    "load_weights",
    "match_classes",
    "open_weights",
    "quantize",
    "recorded_with",
    "require_finished",
    "require_preprocessing",
    "require_same_base",
    "require_settled",
    "resolve_arguments",
    "rows_named",
    "save_weights",
    "standardised",
    "supplied_by",
    "timm_model",
    "timm_names",
    "with_rows_for",
    "without_head",
]
