"""Pictures through Pillow, so that a file gives what its PIL image does. FFmpeg misreads or refuses some of them."""

import copy
import re
import struct
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence

from parallelvlm.errors import VideoError, first_line
from parallelvlm.options import FrameOptions
from parallelvlm.video import hdr, limits
from parallelvlm.video.cancelling import check_cancelled
from parallelvlm.video.file import VideoFile
from parallelvlm.video.frames import Rule, Video, scaled, within
from parallelvlm.video.mjpeg import is_mjpeg
from parallelvlm.video.rgb import as_shown
from parallelvlm.video.source import Source

HEAD_BYTES = 1 << 16
LOOK_AHEAD = 16 << 20
STILL_SECONDS = 0.04  # as FFmpeg has it
SIGNATURES = {b"\xff\xd8": "JPEG", b"\x89PNG": "PNG", b"II*": "TIFF", b"MM\0*": "TIFF", b"BM": "BMP"}
JP2_SIGNATURE = b"\0\0\0\x0cjP  \r\n\x87\n"
HEIC_BRANDS, AVIF_BRANDS = {b"heic", b"heix", b"heim", b"heis"}, {b"avif", b"avis"}
UNREADABLE = (OSError, ValueError, EOFError, SyntaxError, RuntimeError)  # what Pillow's plugins raise


class Colours(NamedTuple):
    """A picture's colour tags, as ITU-T H.273 numbers them."""

    primaries: int
    transfer: int


def _avif_colours(head: bytes) -> Colours | None:
    """Pillow does not tell them."""
    box = re.search(rb"colrnclx(....)", head, re.DOTALL)
    return Colours(*struct.unpack(">HH", box[1])) if box else None


def _kind(head: bytes) -> str | None:
    """Pillow's name for the format, if it is one that Pillow may have to read."""
    if head[4:8] == b"ftyp":
        brands = {head[at : at + 4] for at in range(8, min(int.from_bytes(head[:4], "big"), len(head)), 4)}
        if brands & AVIF_BRANDS:  # FFmpeg would give one of a grid's tiles, and leave out the transparency
            colours = _avif_colours(head)
            ordinary_still = b"avis" not in brands and colours and colours.transfer not in (hdr.PQ, hdr.HLG)
            return "AVIF" if ordinary_still or b"grid" in head or b"auxiliary:alpha" in head else None
        return "HEIF" if brands & HEIC_BRANDS and b"msf1" not in brands else None  # that brand is a sequence
    if head[8:12] == b"WEBP":
        return "WEBP"
    if head.startswith(JP2_SIGNATURE) and head[16:24] == b"ftypjp2 ":  # and not Motion JPEG 2000
        return "JPEG2000"
    return next((kind for signature, kind in SIGNATURES.items() if head.startswith(signature)), None)


def _open(file: BinaryIO, kind: str) -> Image.Image:
    if kind == "HEIF":
        from pillow_heif import HeifImageFile  # registering it would change the caller's Pillow

        return HeifImageFile(file)  # type: ignore[no-untyped-call]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have a limit of our own
        return Image.open(file, formats=(kind,))


def _is_animation(picture: Image.Image) -> bool:
    return picture.format in ("WEBP", "AVIF") and getattr(picture, "is_animated", False)


def _is_for_pillow(picture: Image.Image, source: Source) -> bool:
    if picture.format == "TIFF":
        return picture.mode not in ("I", "F")  # 32 bits have no agreed white
    if picture.format == "PNG":  # it may be animated, HDR, or the first of many
        return not re.search(rb"\0\0\0(\x08acTL|\x04cICP)|IEND....\x89PNG", source.head(LOOK_AHEAD), re.DOTALL)
    if picture.format in ("JPEG", "MPO"):
        with source.open() as file:
            return not is_mjpeg(file)
    if picture.format == "BMP":  # its header has its length, after which another may follow
        length = int.from_bytes(source.head(6)[2:], "little")
        return not 0 < length < LOOK_AHEAD or source.head(length + 2)[length:] != b"BM"
    if picture.format == "JPEG2000":
        return source.head(LOOK_AHEAD).count(JP2_SIGNATURE) == 1
    if picture.format == "WEBP" and b"ANIM" not in source.head(HEAD_BYTES):  # Pillow takes as much as for an animation
        return picture.width * picture.height <= limits.MAX_ANIMATION_PIXELS
    return True


def open_still(source: Source, options: FrameOptions, rule: Rule | None) -> Video | VideoFile | None:
    """None if the file is of another kind, or one that FFmpeg may make more of."""
    if not (kind := _kind(source.head(HEAD_BYTES))):
        return None
    with source.open() as file:
        try:
            picture = _open(file, kind)
        except (*UNREADABLE, Image.DecompressionBombError) as error:
            if kind in ("AVIF", "HEIF"):
                raise VideoError(f"{source.name} cannot be read as {kind}: {first_line(error)}") from error
            return None
        limits.check_frame(source.name, (picture.height, picture.width))
        if not _is_for_pillow(picture, source):
            return None
        if kind == "WEBP" or _is_animation(picture):
            limits.check_animation(source.name, (picture.height, picture.width))
        if _is_animation(picture):
            return VideoFile(source, options, rule, AnimationTrack(source, options.max_pixels))
        within(np.zeros(1), options)
        try:
            return Video(_fitted(picture, _colours(picture, source), options.max_pixels)[None], [0.0], STILL_SECONDS)
        except UNREADABLE as error:
            if kind in SIGNATURES.values() and "jpeg" not in picture.info.get("compression", ""):
                return None
            raise VideoError(f"{source.name} is damaged: {first_line(error)}") from error


def _colours(picture: Image.Image, source: Source) -> Colours | None:
    if profile := picture.info.get("nclx_profile"):
        return Colours(profile["color_primaries"], profile["transfer_characteristics"])
    return _avif_colours(source.head(HEAD_BYTES)) if picture.format == "AVIF" else None


def _rgb(picture: Image.Image, colours: Colours | None) -> NDArray[np.uint8]:
    shown = as_shown(picture)
    if colours and colours.transfer in (hdr.PQ, hdr.HLG):
        wide_gamut = colours.primaries != hdr.BT709_PRIMARIES
        return hdr.tone_map(list(shown.transpose(2, 0, 1)), 8, colours.transfer, wide_gamut)
    return shown


def _fitted(picture: Image.Image, colours: Colours | None, max_pixels: int | None) -> NDArray[np.uint8]:
    upright = _rgb(picture, colours)
    return scaled(upright, limits.fitted((upright.shape[0], upright.shape[1]), max_pixels))


class AnimationTrack:
    """An animated WebP, or an animated AVIF that FFmpeg would misread."""

    packets = None

    def __init__(self, source: Source, max_pixels: int | None) -> None:
        self._source, self._max_pixels = source, max_pixels
        with self._open() as animation:
            self._colours = _colours(animation, source)
            first = _fitted(animation, self._colours, max_pixels)
            self.size, self.stored_pixels = (first.shape[0], first.shape[1]), animation.width * animation.height
            seconds = [_seconds_of(frame) for frame in ImageSequence.Iterator(animation)]
        self.times, self.last_seconds = np.cumsum([0.0, *seconds[:-1]]), seconds[-1]

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        kind = _kind(self._source.head(HEAD_BYTES))
        with self._source.open() as file:
            try:
                yield _open(file, str(kind))
            except UNREADABLE as error:
                raise VideoError(f"{self._source.name} is damaged: {first_line(error)}") from error

    def scaled(self, max_pixels: int | None) -> "AnimationTrack":
        other = copy.copy(self)
        with self._open() as animation:
            height, width, _ = _fitted(animation, self._colours, max_pixels).shape
        other._max_pixels, other.size = max_pixels, (height, width)
        return other

    def reindex(self) -> bool:
        return False

    def pictures(self, numbers: Sequence[int]) -> Generator[NDArray[np.uint8], None, None]:
        wanted = set(numbers)
        with self._open() as animation:
            for number in range(numbers[-1] + 1):  # each frame is drawn over the one before
                animation.seek(number)
                _seconds_of(animation)
                if number in wanted:
                    yield _fitted(animation, self._colours, self._max_pixels)


def _seconds_of(frame: Image.Image) -> float:
    """Pillow tells it only once the frame is decoded."""
    check_cancelled()
    frame.load()
    return float(frame.info["duration"] / 1000)


def declared_size(source: Source) -> limits.Size | None:
    """From the header alone. None if the file is not a picture that Pillow opens."""
    if kind := _kind(source.head(HEAD_BYTES)):
        with source.open() as file, suppress(*UNREADABLE, Image.DecompressionBombError):
            picture = _open(file, kind)
            return picture.height, picture.width
    return None
