"""Models that decode a ViT's tokens into something other than one vector per sample."""

from .autoencoder import DecoderSize, MaskedAutoencoder
from .distiller import Distiller, ViTFeatures, features_of
from .dpt import DPT_LEVELS, Dpt
from .pixel_bands import PixelBands
from .segmenter import Segmenter
from .self_distiller import (
    LOGITS_PER_CHUNK,
    Crops,
    Encoded,
    HeadSize,
    Projected,
    PrototypeHead,
    SelfDistiller,
    masked_first,
)
from .standalone import StandaloneAutoencoder, StandaloneSegmenter

__all__ = [
    "DPT_LEVELS",
    "LOGITS_PER_CHUNK",
    "Crops",
    "DecoderSize",
    "Distiller",
    "Dpt",
    "Encoded",
    "HeadSize",
    "MaskedAutoencoder",
    "PixelBands",
    "Projected",
    "PrototypeHead",
    "Segmenter",
    "SelfDistiller",
    "StandaloneAutoencoder",
    "StandaloneSegmenter",
    "ViTFeatures",
    "features_of",
    "masked_first",
]
