"""When each frame is shown. Headers lie or are empty, so this comes from the packets, or failing that from decoding."""

import math
import warnings
from array import array
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from parallelvlm.errors import VideoError
from parallelvlm.video.container import decode, is_last, open_container, packets, why_unreadable
from parallelvlm.video.limits import check_frame
from parallelvlm.video.source import Source

CUT_OFF_SECONDS = 0.5  # how far short of its header a file may end before it counts as cut off
SHARED_TICKS = 0.01  # a recorder may give a few frames the time of the one before; then only the first is read
PICTURE_CODECS = ("mjpeg", "png", "bmp", "gif", "webp")
ORDER_BLIND_FORMATS = ("avi", "asf")  # they store no time of showing, so FFmpeg takes that of decoding


@dataclass(frozen=True)
class Index:
    stream: int
    ticks: NDArray[np.int64]  # of the frames that are shown, ascending
    keyframes: NDArray[np.int64]
    tick_seconds: Fraction
    last_seconds: float  # how long the last frame is shown
    rate: float  # the header's, for a stream that has nothing else
    pixel_aspect: Fraction | None
    seekable: bool  # frames can be told by their ticks; otherwise only by counting them
    restarts: bool  # its clock does, as where recordings were joined
    timed: bool

    @property
    def times(self) -> NDArray[np.float64]:
        """In seconds from the first frame that is shown."""
        elapsed: NDArray[np.float64] = self.ticks.astype(float) - float(self.ticks[0])
        return elapsed * self.tick_seconds.numerator / self.tick_seconds.denominator


@dataclass
class _Tally:
    """One stream's packets, in eight bytes each, however long the file."""

    ticks: "array[int]" = field(default_factory=lambda: array("q"))
    keyframes: "array[int]" = field(default_factory=lambda: array("q"))
    latest: tuple[int, int] = (-(1 << 63), 0)  # the last frame's tick and duration
    untimed: int = 0
    corrupt: int = 0
    restarts: bool = False

    def add(self, packet: Any, tick: int | None) -> None:
        self.corrupt += packet.is_corrupt
        if tick is None:
            self.untimed += 1
            return
        if packet.is_keyframe:
            self.keyframes.append(tick)
            self.restarts |= tick < self.latest[0]  # a keyframe is shown after all that is stored before it
        if not packet.is_discard:
            self.ticks.append(tick)
            self.latest = max(self.latest, (tick, packet.duration or 0))


def _scan(container: InputContainer, tallies: dict[int, _Tally]) -> tuple[float, bool]:
    """The second that any stream reaches, and whether the file ends in mid-packet."""
    reached, cut = -math.inf, False
    for packet in packets(container):
        if not packet.size or (cut := packet.is_corrupt and is_last(container, packet)):
            continue
        tick = packet.dts if packet.pts is None else packet.pts
        if tick is not None and (base := packet.time_base):
            reached = max(reached, (tick + (packet.duration or 0)) * base.numerator / base.denominator)
        if tally := tallies.get(packet.stream_index):
            tally.add(packet, tick)
    return reached, cut


def _warn_if_cut(name: str, container: InputContainer, stream: av.VideoStream, reached: float, cut: bool) -> None:
    start, promised = (container.start_time or 0) / av.time_base, (container.duration or 0) / av.time_base
    if container.format.name == "avi":  # FFmpeg scales its duration to the bytes that are there
        promised = stream.frames * float(stream.time_base or 0)
    # Some formats count their duration from zero, and others from their first frame.
    short = reached - min(start, 0) < promised - CUT_OFF_SECONDS
    if reached > start and (short or cut):
        whole = f" of {promised:.1f} s" if short else ""
        warnings.warn(f"{name} is cut off: {reached - start:.1f} s{whole} can be read", stacklevel=2)


def index_packets(source: Source) -> Index:
    with open_container(source) as container:
        streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
        if not streams:
            raise VideoError(f"{source.name} has sound only") if container.streams.audio else why_unreadable(source)
        tallies = {stream.index: _Tally() for stream in streams}
        reached, cut = _scan(container, tallies)
        # A cover may be a track of one frame.
        stream = max(streams, key=lambda stream: len(tallies[stream.index].ticks) + tallies[stream.index].untimed)
        tally, codec, form = tallies[stream.index], stream.codec_context, container.format.name
        if codec is None:
            raise VideoError(f"{source.name} is in a video format that cannot be decoded")
        if len(tally.ticks) == 1 and container.streams.audio and codec.name in PICTURE_CODECS:
            raise VideoError(f"{source.name} has sound only, and a cover picture")
        check_frame(source.name, (codec.height, codec.width))
        _warn_if_cut(source.name, container, stream, reached, cut)
        if tally.corrupt:
            warnings.warn(
                f"{source.name} has a break in its data: the frames after it may be only partly right", stacklevel=2
            )

        stored, keyframes = np.asarray(tally.ticks, np.int64), np.sort(np.asarray(tally.keyframes, np.int64))
        ticks, base, rate = np.unique(stored), stream.time_base or Fraction(1), float(stream.guessed_rate or 25)
        last = tally.latest[1] * float(base) or (
            float(int(ticks[-1] - ticks[-2]) * base) if len(ticks) > 1 else 1 / rate
        )
        timed = form != "mjpeg" and not form.endswith("_pipe")
        misordered = form in ORDER_BLIND_FORMATS and codec.has_b_frames and (np.diff(stored) >= 0).all()
        shared = len(stored) - len(ticks) > SHARED_TICKS * len(stored)
        seekable = bool(len(ticks) and timed and not (tally.untimed or tally.restarts or misordered or shared))
        aspect = stream.sample_aspect_ratio
        return Index(stream.index, ticks, keyframes, base, max(last, 0), rate, aspect, seekable, tally.restarts, timed)


def index_frames(source: Source, index: Index) -> Index:
    """The slow and sure way, for damaged files and those that cannot seek: what really decodes, in order."""
    ticks, count, offset = array("q"), 0, 0
    with open_container(source) as container:
        for frame in decode(container, index.stream):
            count += 1
            if frame.pts is None:
                continue
            if index.restarts and ticks and frame.key_frame and frame.pts + offset < ticks[-1]:
                offset = ticks[-1] - frame.pts + round(index.last_seconds / index.tick_seconds)
            ticks.append(min(frame.pts + offset, (1 << 63) - 1))
    if not count:
        raise VideoError(f"{source.name} has no frame that can be decoded")
    if count < len(index.ticks) - 1:
        warnings.warn(f"{source.name} is damaged: {count} of {len(index.ticks)} frames decode", stacklevel=2)
    if index.timed and len(ticks) == count and min(ticks) < max(ticks):
        return replace(index, ticks=np.sort(np.asarray(ticks, np.int64)), seekable=False)
    if count > 1:
        guess = f"taking it to have {index.rate:g} frames a second"
        warnings.warn(f"{source.name} has no timestamps; {guess}", stacklevel=2)
    gap = 1 / index.rate
    return replace(
        index, ticks=np.arange(count), tick_seconds=Fraction(gap).limit_denominator(), last_seconds=gap, seekable=False
    )
