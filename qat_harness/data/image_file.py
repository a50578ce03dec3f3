"""One image file, as a viewer shows it: upright, with 8 bits a channel, and on white where it is transparent."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

READ_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
_ONLY_IDENTIFIED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")  # Pillow has no decoder of its own for these
_WHITE_IS_ZERO = 0  # a TIFF's photometric interpretation


@cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.OPEN if name not in _ONLY_IDENTIFIED)


def is_image(path: Path) -> bool:
    """Whether it is named as an image, damaged or not, or else holds one."""
    if Image.registered_extensions().get(path.suffix.lower()) in _formats():
        return True
    try:
        Image.open(path, formats=_formats()).close()
    except READ_ERRORS:
        return False
    return True


def _deep_grey(opened: Image.Image, values: np.ndarray) -> Image.Image:
    """Pillow's own conversion would clip these to 0..255."""
    tags: Any = getattr(opened, "tag_v2", {})
    if opened.mode == "F" and 0 <= values.min() <= values.max() <= 1:
        grey = np.rint(values * 255)
    elif opened.format in ("PNG", "PPM") and opened.mode == "I":
        grey = values >> 8
    elif opened.format != "FITS" and opened.mode.startswith("I;16"):
        (bits,) = tags.get(Tag.BitsPerSample, (16,))
        grey = values >> (bits - 8)
    else:
        raise ValueError(
            f"its pixels are {values.dtype} from {values.min():g} to {values.max():g}, and the file does not say "
            "which value is white. Save it with 8 or 16 unsigned bits, or as floats from 0 to 1."
        )
    if tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in opened.info:
        grey = np.where(values == opened.info["transparency"], 255, grey)
    return Image.fromarray(grey.astype(np.uint8))


def _is_deep(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def read_image(path: Path, least_size: int | None = None) -> Image.Image:
    """In RGB. Given `least_size`, a large JPEG is decoded at a fraction of its size."""
    with Image.open(path) as opened:
        if least_size is not None:
            opened.draft(None, (least_size, least_size))
        image = ImageOps.exif_transpose(opened)
        if _is_deep(image):
            image = _deep_grey(opened, np.asarray(image))
    if image.mode in ("RGBA", "RGBa", "LA", "P", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def check_image(path: Path) -> None:
    """Raises what `read_image` would, as far as the header tells, and reads a file whose values decide that."""
    with Image.open(path) as opened:
        if opened.mode in ("I", "F"):
            read_image(path)


def upright_size(path: Path) -> tuple[int, int]:
    """The width and height that `read_image` gives, from the header."""
    with Image.open(path) as opened:
        is_turned = opened.getexif().get(Tag.Orientation) in (5, 6, 7, 8)
        return (opened.height, opened.width) if is_turned and opened.format != "TIFF" else opened.size
