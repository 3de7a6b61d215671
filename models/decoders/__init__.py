"""Models that decode a ViT's tokens into something other than one vector a sample."""

from .autoencoder import DecoderSize, MaskedAutoencoder
from .segmenter import Segmenter

__all__ = ["DecoderSize", "MaskedAutoencoder", "Segmenter"]
