"""The pictures that FFmpeg misreads or refuses, through Pillow: photos with more inside them, WebP, and some TIFF."""

import warnings
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from parallelvlm.errors import VideoError, first_line
from parallelvlm.options import FrameOptions
from parallelvlm.video.frames import Video, as_rgb, sample, scaled
from parallelvlm.video.limits import check_frame, check_kept, fitted
from parallelvlm.video.source import Source

LOOK_AHEAD = 16 << 20
STILL_SECONDS = 0.04  # as FFmpeg has it


def _is_ours(picture: Image.Image, source: Source) -> bool:
    if picture.format == "TIFF":
        return "jpeg" in picture.info.get("compression", "")
    if picture.format == "JPEG" and not {"mp", "exif"} & picture.info.keys():
        return b"\xff\xd9\xff\xd8" not in source.head(LOOK_AHEAD)  # one after another, they are a video
    return True


def _open(file: BinaryIO) -> Image.Image | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have a limit of our own
            return Image.open(file, formats=("JPEG", "WEBP", "TIFF"))
    except (OSError, ValueError, Image.DecompressionBombError):
        return None


def read_still(source: Source, options: FrameOptions) -> Video | None:
    """None if the file is of another kind, or one that FFmpeg may make more of."""
    head = source.head(12)
    if not (head.startswith((b"\xff\xd8", b"II*", b"MM\0*")) or head[8:] == b"WEBP"):
        return None
    with source.open() as file:
        if (picture := _open(file)) is None or not _is_ours(picture, source):
            return None
        check_frame(source.name, (picture.height, picture.width))
        try:
            return _frames(picture, options)
        except (OSError, ValueError, EOFError) as error:
            if picture.format == "JPEG":
                return None
            raise VideoError(f"{source.name} is damaged: {first_line(error)}") from error


def _frames(picture: Image.Image, options: FrameOptions) -> Video:
    seconds = [STILL_SECONDS]
    if picture.format == "WEBP" and getattr(picture, "is_animated", False):
        seconds = [frame.copy().info["duration"] / 1000 for frame in ImageSequence.Iterator(picture)]
    times = np.cumsum([0, *seconds])
    chosen, frames = sample(times[:-1], options), []
    for number in chosen:
        picture.seek(number)
        upright = as_rgb(ImageOps.exif_transpose(picture))
        size = fitted((upright.shape[0], upright.shape[1]), options.max_pixels)
        check_kept(len(chosen), size)
        frames.append(scaled(upright, size))
    return Video(frames, times[chosen].tolist(), times[-1])
