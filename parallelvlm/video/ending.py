"""A file's packets may end before its header says. Either it was cut off, or its last frame stays on screen."""

import math
import re
import struct
import warnings
from dataclasses import dataclass, field
from fractions import Fraction
from typing import BinaryIO

import av
from av.container import InputContainer

from parallelvlm.video.boxes import MATROSKA_SEGMENT, Box, find, matroska_children
from parallelvlm.video.container import Packet, is_last
from parallelvlm.video.source import Source

CUT_OFF_SECONDS = 0.5  # how far short of its header a file may end before that means anything
INDEX_BYTES = 48  # for each packet, in an index after the last
TRAILER_BYTES = {"avi": 512, "flv": 64, "matroska,webm": 512, "asf": 1 << 13}  # what else may follow it
FLV_SIZE = re.compile(rb"\0\x08filesize\0(.{8})", re.DOTALL)
ASF_SIZE = re.compile(rb"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8})", re.DOTALL)  # in its file properties


@dataclass
class Reach:
    """How far the packets of all streams go."""

    count: int = 0
    byte: int = 0
    is_cut: bool = False  # in mid-packet
    _ticks: dict[int, int] = field(default_factory=dict)  # by stream. Asking each packet for its time base is slow
    _tick_seconds: dict[int, Fraction | None] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        ends = (float(tick * base) for stream, tick in self._ticks.items() if (base := self._tick_seconds[stream]))
        return max(ends, default=-math.inf)

    def add(self, container: InputContainer, packet: Packet, tick: int | None) -> bool:
        """Returns whether the packet is whole."""
        if packet.is_corrupt and is_last(container, packet):
            self.is_cut = True
            return False
        self.byte = max(self.byte, (packet.pos or 0) + packet.size)
        if tick is not None:
            stream, end = packet.stream_index, tick + (packet.duration or 0)
            if stream not in self._ticks:
                self._ticks[stream], self._tick_seconds[stream] = end, packet.time_base
            elif end > self._ticks[stream]:
                self._ticks[stream] = end
        return True


def _has_its_stated_size(file: BinaryIO, form: str) -> bool:
    whole = Box.whole(file)
    if form == "avi":  # a long one has several parts
        rest = whole
        while (header := rest.head(file, 8)).startswith(b"RIFF"):
            rest = rest.after(8 + int.from_bytes(header[4:], "little"))
        return rest.start == whole.end
    if form == "matroska,webm":
        segment = next(find(file, matroska_children, whole, MATROSKA_SEGMENT), None)
        return segment is not None and segment.end == whole.end
    pattern, layout = (FLV_SIZE, ">d") if form == "flv" else (ASF_SIZE, "<Q")
    found = pattern.search(whole.head(file, 1 << 16))
    return found is not None and struct.unpack(layout, found[1]) == (whole.end,)


def _is_whole(source: Source, stream: av.VideoStream, reach: Reach) -> bool:
    """Whether the file has the size that it states, and has packets up to its end, unlike an unfinished download."""
    form = stream.container.format.name
    if reach.is_cut or form not in TRAILER_BYTES:
        return False
    with source.open() as file:
        whole = Box.whole(file)
        trailer = TRAILER_BYTES[form] + (form != "flv") * INDEX_BYTES * (reach.count + stream.frames)
        is_blank = form != "asf" and not any(whole.after(max(whole.end - 32, 0)).head(file, 32))  # ASF pads with zeros
        return whole.end - reach.byte <= trailer and not is_blank and _has_its_stated_size(file, form)


def held_until(source: Source, stream: av.VideoStream, stream_count: int, reach: Reach) -> float | None:
    """The second until which the header has the last frame shown. It warns instead if the file is cut off.

    `stream_count` is how many of the packets were the stream's.
    """
    container, base = stream.container, float(stream.time_base or 0)
    assert isinstance(container, InputContainer)
    start, promised = (container.start_time or 0) / av.time_base, (container.duration or 0) / av.time_base
    is_avi = container.format.name == "avi"
    if is_avi:  # it counts the empty frames that hold a picture. FFmpeg scales its duration to the bytes that are there
        promised = stream.frames * base
    if "mp4" in container.format.name and stream.duration and stream_count == stream.frames and not reach.is_cut:
        return ((stream.start_time or 0) + stream.duration) * base
    # Some formats count their duration from zero, and others from their first frame.
    short = reach.seconds - min(start, 0) < promised - CUT_OFF_SECONDS
    if (short or is_avi) and _is_whole(source, stream, reach):
        return promised
    if reach.seconds > start and (short or reach.is_cut):
        whole = f" of {promised:.1f} s" if short else ""
        warnings.warn(f"{source.name} is cut off: {reach.seconds - start:.1f} s{whole} can be read", stacklevel=2)
    return None
