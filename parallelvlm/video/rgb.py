"""From any of Pillow's modes to the upright RGB that a viewer would show."""

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import TiffImageFile

STRIP_PIXELS = 1 << 20  # a conversion takes several copies, so a large picture is done a strip at a time


def _converted(picture: Image.Image) -> NDArray[np.uint8]:
    if picture.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to 8 bits and not scale
        levels = np.asarray(picture)
        grey = np.where(levels == picture.info.get("transparency"), 255, levels.clip(0, 65535) / 257 + 0.5)
        return grey.astype(np.uint8)[..., None]
    if picture.has_transparency_data:
        straight = picture.convert("LA") if picture.mode == "La" else picture
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), straight.convert("RGBA"))
    return np.asarray(picture.convert("RGB"))


def as_rgb(picture: Image.Image) -> NDArray[np.uint8]:
    """What is transparent comes out white, as on a page."""
    (width, height), rows = picture.size, max(1, STRIP_PIXELS // max(picture.width, 1))
    out = np.empty((height, width, 3), np.uint8)
    for top in range(0, height, rows):
        out[top : top + rows] = _converted(picture.crop((0, top, width, min(top + rows, height))))
    return out


def _load(picture: Image.Image) -> None:
    """Pillow maps an uncompressed TIFF whose name it knows, and then scrambles one that is stored on its side."""
    if not isinstance(picture, TiffImageFile):
        picture.load()
        return
    name, picture.filename = picture.filename, ""
    try:
        picture.load()
    finally:
        picture.filename = name


def as_shown(picture: Image.Image) -> NDArray[np.uint8]:
    """`as_rgb`, turned as its EXIF orientation says."""
    _load(picture)  # which turns a TIFF, and finds a PNG's EXIF
    upright = picture.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return as_rgb(picture if upright else ImageOps.exif_transpose(picture))
