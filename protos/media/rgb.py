"""From any of Pillow's images to the upright 8-bit RGB that a person would see."""

import contextlib
import threading

import numpy as np
from PIL import Image, ImageOps

# Pillow reads a file at an image's first use, and many requests may share a caller's image.
_FIRST_USE = threading.Lock()


def own_copy(image: Image.Image) -> Image.Image:
    """A copy of a caller's image, which `upright_rgb` may change."""
    with _FIRST_USE:
        return image.copy()


def upright_rgb(image: Image.Image) -> Image.Image:
    """The first frame, turned as its EXIF says, and over white where it is transparent."""
    image.load()
    with contextlib.suppress(Exception):  # damaged EXIF is common, and viewers pass over it too
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit grey at 255, which leaves nearly all of it white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey)
