"""When each frame is shown. Headers lie or are empty, so this comes from the packets, or failing that from decoding."""

import warnings
from array import array
from dataclasses import dataclass, field, replace
from fractions import Fraction

import av
import numpy as np
from av.stream import Disposition
from numpy.typing import NDArray

from parallelvlm.errors import VideoError
from parallelvlm.video.container import decode, is_last, open_container, packets, why_unreadable
from parallelvlm.video.limits import check_frame
from parallelvlm.video.source import Source

CUT_OFF_SECONDS = 0.5  # how far short of its header a file may end before it counts as cut off
RESTART_SECONDS = 1  # frames are reordered by less than this; a longer step back is a clock that started again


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

    @property
    def times(self) -> NDArray[np.float64]:
        """In seconds from the first frame that is shown."""
        elapsed: NDArray[np.float64] = self.ticks.astype(float) - float(self.ticks[0])
        return elapsed * self.tick_seconds.numerator / self.tick_seconds.denominator


@dataclass
class _Tally:
    """Eight bytes a frame, however long the file."""

    ticks: "array[int]" = field(default_factory=lambda: array("q"))
    keyframes: "array[int]" = field(default_factory=lambda: array("q"))
    latest: tuple[int, int] = (-(1 << 63), 0)  # the last frame's tick and duration
    untimed: int = 0


def index_packets(source: Source) -> Index:
    with open_container(source) as container:
        streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
        if not streams:
            raise VideoError(f"{source.name} has sound only") if container.streams.audio else why_unreadable(source)
        tallies, reached, cut = {stream.index: _Tally() for stream in streams}, 0.0, False
        for packet in packets(container):
            tick, tally = packet.dts if packet.pts is None else packet.pts, tallies.get(packet.stream_index)
            if not packet.size or (cut := packet.is_corrupt and is_last(container, packet)):
                continue
            if tick is not None and (base := packet.time_base):
                reached = max(reached, (tick + (packet.duration or 0)) * base.numerator / base.denominator)
            if tally and tick is None:
                tally.untimed += 1
            elif tally and tick is not None:
                if packet.is_keyframe:
                    tally.keyframes.append(tick)
                if not packet.is_discard:
                    tally.ticks.append(tick)
                    tally.latest = max(tally.latest, (tick, packet.duration or 0))

        # A cover may be a track of one frame.
        stream = max(streams, key=lambda stream: len(tallies[stream.index].ticks) + tallies[stream.index].untimed)
        if stream.codec_context is None:
            raise VideoError(f"{source.name} is in a video format that cannot be decoded")
        tally, base, rate = tallies[stream.index], stream.time_base or Fraction(1), float(stream.guessed_rate or 25)
        if len(tally.ticks) == 1 and container.streams.audio and reached > 1 + tally.latest[1] * base:
            raise VideoError(f"{source.name} has sound only, and a cover picture")
        check_frame(source.name, (stream.codec_context.height, stream.codec_context.width))
        promised, aspect = (container.duration or 0) / av.time_base, stream.sample_aspect_ratio
        number = stream.index

    if 0 < reached < promised - CUT_OFF_SECONDS or (cut and reached):
        whole = f" of {promised:.1f} s" if promised > reached else ""
        warnings.warn(f"{source.name} is cut off: {reached:.1f} s{whole} can be read", stacklevel=2)
    stored, keyframes = np.asarray(tally.ticks, np.int64), np.sort(np.asarray(tally.keyframes, np.int64))
    ticks, steps = np.unique(stored), np.diff(stored) * float(base)
    last = tally.latest[1] * float(base) or (float((ticks[-1] - ticks[-2]) * base) if len(ticks) > 1 else 1 / rate)
    restarted = np.any((steps < -RESTART_SECONDS) & np.isin(stored[1:], keyframes))
    seekable = bool(len(ticks) and not tally.untimed and not restarted)
    return Index(number, ticks, keyframes, base, max(last, 0), rate, aspect, seekable)


def index_frames(source: Source, index: Index) -> Index:
    """The slow and sure way, for damaged files and those that cannot seek: what really decodes, in order."""
    ticks, count, offset = array("q"), 0, 0
    with open_container(source) as container:
        for frame in decode(container, index.stream):
            count += 1
            if frame.pts is None:
                continue
            if ticks and frame.key_frame and (ticks[-1] - frame.pts - offset) * index.tick_seconds > RESTART_SECONDS:
                offset = ticks[-1] - frame.pts + round(index.last_seconds / index.tick_seconds)
            ticks.append(min(frame.pts + offset, (1 << 63) - 1))
    if not count:
        raise VideoError(f"{source.name} has no frame that can be decoded")
    if count < len(index.ticks) - 1:
        warnings.warn(f"{source.name} is damaged: {count} of {len(index.ticks)} frames decode", stacklevel=2)
    if len(ticks) == count:
        return replace(index, ticks=np.sort(np.asarray(ticks, np.int64)), seekable=False)
    if count > 1:
        warnings.warn(
            f"{source.name} has no timestamps; taking it to have {index.rate:g} frames a second", stacklevel=2
        )
    tick_seconds = 1 / Fraction(index.rate).limit_denominator(1001)
    return replace(
        index, ticks=np.arange(count), tick_seconds=tick_seconds, last_seconds=1 / index.rate, seekable=False
    )
