"""Other programs' files in and out."""

from .beside import load_beside
from .contents import Description, Weights
from .exporting import export, save_weights
from .loading import LoadReport, full_state_dict, load_model, load_opened, load_weights
from .opening import arguments_for, describe, open_weights
from .quantizing import dequantize, quantize
from .sources import best_checkpoint
from .text_head import DEFAULT_TEMPLATES, load_text_head
from .units import gives_numbers, standardised

__all__ = [
    "DEFAULT_TEMPLATES",
    "Description",
    "LoadReport",
    "Weights",
    "arguments_for",
    "best_checkpoint",
    "dequantize",
    "describe",
    "export",
    "full_state_dict",
    "gives_numbers",
    "load_beside",
    "load_model",
    "load_opened",
    "load_text_head",
    "load_weights",
    "open_weights",
    "quantize",
    "save_weights",
    "standardised",
]
