"""From a file to pixels: images, rasters, volumes, video and masks."""
