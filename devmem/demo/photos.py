"""Photos, and their preparation for an ImageNet classifier."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from devmem.errors import InvalidArgument

SHORT_SIDE = 235
CROP = 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def sample(name: str) -> Image.Image:
    """Give a photo that scikit-image ships: "chelsea" (a cat), "coffee" or "astronaut"."""
    from skimage import data

    return Image.fromarray(getattr(data, name)())


def load(path: Path) -> Image.Image:
    """Read a picture as a viewer shows it: upright, 8-bit RGB, transparent parts white."""
    try:
        with Image.open(path) as stored:
            photo = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InvalidArgument(f"Cannot read {path} as a picture: {error}") from error
    if photo.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it.
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    white = Image.new("RGBA", photo.size, "white")
    return Image.alpha_composite(white, photo.convert("RGBA")).convert("RGB")


def preprocess(photo: Image.Image) -> NDArray[np.float32]:
    """Scale the short side to 235, crop the centre and normalise: shape (1, 3, 224, 224)."""
    # Resampling only the crop keeps the work small whatever the aspect ratio.
    (left, right), (top, bottom) = (_centre(extent, min(photo.size)) for extent in photo.size)
    crop = photo.resize((CROP, CROP), Image.Resampling.BICUBIC, (left, top, right, bottom))
    pixels = (np.asarray(crop, np.float32) / 255 - MEAN) / DEVIATION
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[np.newaxis], np.float32)


def _centre(extent: int, short_side: int) -> tuple[float, float]:
    """Give the span of one axis that the crop covers, in the photo's own pixels."""
    scaled = extent * SHORT_SIDE // short_side
    start = (scaled - CROP) // 2
    return start * extent / scaled, (start + CROP) * extent / scaled
