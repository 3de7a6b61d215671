"""Models that decode a ViT's tokens into something other than one vector per sample."""

from .autoencoder import DecoderSize, MaskedAutoencoder
from .segmenter import Segmenter
from .standalone import StandaloneAutoencoder, StandaloneSegmenter

__all__ = ["DecoderSize", "MaskedAutoencoder", "Segmenter", "StandaloneAutoencoder", "StandaloneSegmenter"]
