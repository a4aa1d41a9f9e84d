"""The part of each frame that a container says to show: MP4's clean aperture, or Matroska's pixel crop."""

import struct
from fractions import Fraction
from itertools import islice
from typing import BinaryIO, NamedTuple

import av

from parallelvlm.video.boxes import MATROSKA_SEGMENT, Box, find, matroska_children, mp4_children
from parallelvlm.video.source import Source

SAMPLE_ENTRY_BYTES = 78  # before its own boxes
TRACKS, TRACK, VIDEO = map(bytes.fromhex, ("1654AE6B", "AE", "E0"))
PIXEL_FIELDS = tuple(map(bytes.fromhex, ("B0", "BA", "54CC", "54BB", "54DD", "54AA")))  # the size, then each margin


class Rectangle(NamedTuple):
    left: int
    top: int
    width: int
    height: int


class Crop(NamedTuple):
    shown: Rectangle
    width: int  # of the whole frame, as the container has it
    height: int

    @property
    def is_proper(self) -> bool:
        left, top, width, height = self.shown
        is_inside = 0 <= left < left + width <= self.width and 0 <= top < top + height <= self.height
        return is_inside and (width, height) != (self.width, self.height)

    def of(self, frame: av.VideoFrame) -> Rectangle:
        """A frame of another size keeps the same share, unless the codec has made this very crop."""
        if (frame.width, frame.height) == (self.shown.width, self.shown.height):
            return Rectangle(0, 0, frame.width, frame.height)
        return Rectangle(
            self.shown.left * frame.width // self.width,
            self.shown.top * frame.height // self.height,
            max(self.shown.width * frame.width // self.width, 1),
            max(self.shown.height * frame.height // self.height, 1),
        )

    def apply(self, frame: av.VideoFrame) -> av.VideoFrame:
        """It comes before scaling, so that nothing from outside bleeds in."""
        left, top, width, height = self.of(frame)
        graph = av.filter.Graph()
        graph.link_nodes(
            graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)),
            graph.add("crop", f"{width}:{height}:{left}:{top}:exact=1"),
            graph.add("buffersink"),
        )
        graph.vpush(frame)
        return graph.vpull()


def read_crop(source: Source, stream: av.VideoStream) -> Crop | None:
    container, crop = stream.container, None
    with source.open() as file:
        if "mp4" in container.format.name:
            crop = _clean_aperture(file, stream.id)
        elif "matroska" in container.format.name:
            crop = _pixel_crop(file, [each.index for each in container.streams.video].index(stream.index))
    return crop if crop and crop.is_proper else None


def _track_id(file: BinaryIO, track: Box) -> int | None:
    for box in find(file, mp4_children, track, b"tkhd"):
        has_long_times = box.head(file, 1) == b"\1"
        return int.from_bytes(box.after(20 if has_long_times else 12).head(file, 4), "big")
    return None


def _clean_aperture(file: BinaryIO, track_id: int) -> Crop | None:
    tracks = find(file, mp4_children, Box.whole(file), b"moov", b"trak")
    track = next((track for track in tracks if _track_id(file, track) == track_id), None)
    table = track and next(find(file, mp4_children, track, b"mdia", b"minf", b"stbl", b"stsd"), None)
    entry = table and next(mp4_children(file, table.after(8)), None)
    aperture = entry and next(find(file, mp4_children, entry.after(SAMPLE_ENTRY_BYTES), b"clap"), None)
    if not (entry and aperture):
        return None
    try:
        whole_width, whole_height = struct.unpack(">HH", entry.after(24).head(file, 4))
        width, height, across, down = (Fraction(*pair) for pair in struct.iter_unpack(">iI", aperture.head(file, 32)))
    except (struct.error, ValueError, ZeroDivisionError):
        return None
    left = (whole_width - width) // 2 + across  # the offsets are from centre to centre
    top = (whole_height - height) // 2 + down
    return Crop(Rectangle(int(left), int(top), round(width), round(height)), whole_width, whole_height)


def _pixel_crop(file: BinaryIO, video_number: int) -> Crop | None:
    tracks = next(find(file, matroska_children, Box.whole(file), MATROSKA_SEGMENT, TRACKS), None)
    video = tracks and next(islice(find(file, matroska_children, tracks, TRACK, VIDEO), video_number, None), None)
    if not video:
        return None
    fields = {box.kind: int.from_bytes(box.head(file, 8), "big") for box in matroska_children(file, video)}
    width, height, left, top, right, bottom = (fields.get(kind, 0) for kind in PIXEL_FIELDS)
    return Crop(Rectangle(left, top, width - left - right, height - top - bottom), width, height)
