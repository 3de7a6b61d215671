"""Decoders from a file to its pixels: images, rasters, volumes, video and masks."""
