"""Pictures as the loader decodes them."""

from vit2d.engine.data.decode.images import opened
from vit2d.models.preprocessing import upright


def open_image(file, max_pixels):
    with opened(file, max_pixels) as image:
        return upright(image)
