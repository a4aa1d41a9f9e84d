"""Bounds that real use stays under, so that a mistake or a hostile file is refused before it takes the machine."""

import math

from parallelvlm.errors import VideoError
from parallelvlm.options import MAX_FRAMES

MAX_FILE_BYTES = 256 << 30
MAX_FRAME_PIXELS = 1 << 27  # four times 8K video, and more than a 108-megapixel photo
MAX_ANIMATION_PIXELS = 1 << 24  # twice 4K. A few bytes can declare any canvas, and decoders hold several of them
MAX_KEPT_BYTES = 16 << 30  # 2,700 frames of 1080p

Size = tuple[int, int]  # height, width


def check_file(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise VideoError(f"{name} is larger than the limit of {MAX_FILE_BYTES / 2**30:g} GiB")
    if not size:
        raise VideoError(f"{name} is empty")


def check_frame(name: str, size: Size) -> None:
    if math.prod(size) > MAX_FRAME_PIXELS:
        raise VideoError(f"{name} has frames of {size[1]}x{size[0]}; the limit is {MAX_FRAME_PIXELS:,} pixels")


def check_animation(name: str, size: Size) -> None:
    if math.prod(size) > MAX_ANIMATION_PIXELS:
        problem = f"{name} is an animation of {size[1]}x{size[0]}"
        raise VideoError(f"{problem}; the limit for those is {MAX_ANIMATION_PIXELS:,} pixels")


def check_count(count: int) -> None:
    if count > MAX_FRAMES:
        raise VideoError(f"{count:,} frames are more than the limit of {MAX_FRAMES:,}; lower fps, or give num_frames")


def check_kept(count: int, size: Size) -> None:
    check_count(count)
    if (needed := 3 * count * math.prod(size)) > MAX_KEPT_BYTES:
        problem = f"{count:,} frames of {size[1]}x{size[0]} take {needed / 2**30:.1f} GiB"
        raise VideoError(f"{problem}; the limit is {MAX_KEPT_BYTES / 2**30:g}, so lower num_frames, fps or max_pixels")


def fitted(size: Size, max_pixels: int | None) -> Size:
    """The largest size of the same shape that has at most `max_pixels`. It never enlarges."""
    height, width = size
    if max_pixels is None or height * width <= max_pixels:
        return size
    down, across = math.isqrt(max_pixels * height // width), math.isqrt(max_pixels * width // height)
    return min(max(down, 1), max_pixels), min(max(across, 1), max_pixels)
