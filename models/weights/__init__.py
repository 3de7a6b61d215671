"""Other programs' files in and out."""

from .adapters import is_adapter
from .bases import fingerprint, require_same_base, supplied_by
from .beside import load_beside
from .contents import Base, Description, Weights
from .export import default_format, export, require_finished, save_weights
from .formats import timm_model, timm_names
from .head import as_two_classes, match_classes, rows_named, with_rows_for
from .inspection import describe
from .load import LoadReport, full_state_dict, load_opened, load_weights
from .open import arguments_for, open_weights, recorded_with, require_preprocessing, require_settled
from .quantization import dequantize, quantize
from .sources import WeightsSource, best_checkpoint, find
from .text_head import DEFAULT_TEMPLATES, load_text_head
from .units import gives_numbers, standardised
from .whole_model import load_model

__all__ = [
    "DEFAULT_TEMPLATES",
    "Base",
    "Description",
    "LoadReport",
    "Weights",
    "WeightsSource",
    "arguments_for",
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
    "rows_named",
    "save_weights",
    "standardised",
    "supplied_by",
    "timm_model",
    "timm_names",
    "with_rows_for",
]
