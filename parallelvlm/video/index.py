"""When each frame is shown. Headers lie or are empty, so this comes from the packets, or failing that from decoding."""

import warnings
from array import array
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition
from numpy.typing import NDArray

from parallelvlm.errors import VideoError
from parallelvlm.video.clock import Clock
from parallelvlm.video.container import Packet, decode, open_container, packets, tick_of, why_unreadable
from parallelvlm.video.ending import CUT_OFF_SECONDS, Reach, held_until
from parallelvlm.video.keyframes import Keyframes
from parallelvlm.video.limits import check_animation, check_frame
from parallelvlm.video.source import Source

SHARED_TICKS = 0.01  # a recorder may give a few frames the time of the one before; then only the first is read
VP8_SHOW_FRAME = 0x10  # in a frame's first byte
PICTURE_CODECS = ("mjpeg", "png", "bmp", "gif", "webp")
ANIMATION_CODECS = ("gif", "apng", "webp")
ORDER_BLIND_FORMATS = ("avi", "asf")  # they store no time of showing, so FFmpeg takes that of decoding


@dataclass(frozen=True)
class Index:
    stream: int
    ticks: NDArray[np.int64]  # of the frames that are shown, ascending
    sizes: NDArray[np.int64]  # of their packets, in bytes, if it is `seekable`
    keyframes: Keyframes
    clock: Clock
    last_tick_seconds: float  # how long the last frame is shown
    rates: tuple[Fraction, ...]  # the header's: the average, if it has one, and then FFmpeg's guess
    pixel_aspect: Fraction | None
    seekable: bool  # frames can be told by their ticks; otherwise only by counting them
    restarts: bool  # its clock does, as where recordings were joined
    timed: bool

    @cached_property
    def _constant_rate(self) -> float | None:
        return next((float(rate) for rate in self.rates if self.clock.is_constant(self.ticks, rate)), None)

    @property
    def times(self) -> NDArray[np.float64]:
        """The frames' seconds from the first that is shown.

        At a constant rate they are transformers', to the last bit.
        """
        if self._constant_rate:
            return np.arange(len(self.ticks), dtype=float) / self._constant_rate
        elapsed: NDArray[np.float64] = self.ticks.astype(float) - float(self.ticks[0])
        return elapsed * self.clock.tick_seconds.numerator / self.clock.tick_seconds.denominator

    @property
    def last_seconds(self) -> float:
        rate, stated = self._constant_rate, self.last_tick_seconds
        return 1 / rate if rate and abs(stated * rate - 1) < 0.5 else stated


@dataclass
class _StreamScan:
    """One stream's packets, in sixteen bytes each, however long the file."""

    is_vp8: bool
    keyframes: Keyframes
    ticks: "array[int]" = field(default_factory=lambda: array("q"))
    sizes: "array[int]" = field(default_factory=lambda: array("q"))
    latest: tuple[int, int] = (-(1 << 63), 0)  # the last frame's tick and duration
    last_decode_tick: int = 0  # of the packet that is stored last
    last_duration: int = 0
    count: int = 0
    untimed: int = 0
    corrupt: int = 0
    restarts: bool = False

    def add(self, packet: Any, tick: int | None) -> None:
        self.count += 1
        self.corrupt += packet.is_corrupt
        self.last_decode_tick, self.last_duration = packet.dts or 0, packet.duration or 0
        is_keyframe = self.keyframes.add(packet, tick)
        if tick is None:
            self.untimed += 1
            return
        if is_keyframe or (packet.is_keyframe and not self.keyframes.all_flagged):
            self.restarts |= tick < self.latest[0]  # a keyframe is shown after all that is stored before it
        hidden = self.is_vp8 and not memoryview(packet)[0] & VP8_SHOW_FRAME  # other codecs give these no packet
        if not (packet.is_discard or hidden):
            self.ticks.append(tick)
            self.sizes.append(packet.size)
            self.latest = max(self.latest, (tick, packet.duration or 0))


def _scan(container: InputContainer, scans: dict[int, _StreamScan]) -> Reach:
    reach, last_of_others = Reach(), dict[int, Packet]()
    for packet in packets(container):
        if not packet.size:
            continue
        reach.count += 1
        if (scan := scans.get(packet.stream_index)) is None:  # sound has many packets, and only its end counts
            last_of_others[packet.stream_index] = packet
        elif reach.add(container, packet, tick := tick_of(packet)):
            scan.add(packet, tick)
    for packet in last_of_others.values():
        reach.add(container, packet, tick_of(packet))
    return reach


def _last_seconds(scan: _StreamScan, ticks: NDArray[np.int64], stream: av.VideoStream, until: float | None) -> float:
    """How long the last frame is shown: by its packet, unless the file says in some other way that it is held."""
    base, (last_tick, duration) = stream.time_base or Fraction(1), scan.latest
    step = int(ticks[-1] - ticks[-2]) * base if len(ticks) > 1 else 1 / (stream.guessed_rate or Fraction(25))
    seconds = max(float(duration * base or step), 0)
    if not len(ticks):
        return seconds
    if until is not None and stream.container.format.name == "avi":  # its length is exact, in the time of decoding
        return max(seconds, until - float(scan.last_decode_tick * base))
    # With B-frames, the packet that is stored last may have the duration of the frame that is shown last.
    held = max(float(scan.last_duration * base), 0 if until is None else until - float(last_tick * base))
    return held if held > seconds + CUT_OFF_SECONDS else seconds


def index_packets(source: Source) -> Index:
    with open_container(source) as container:
        streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
        if not streams:
            raise VideoError(f"{source.name} has sound only") if container.streams.audio else why_unreadable(source)
        scans = {
            each.index: _StreamScan(getattr(each.codec_context, "name", "") == "vp8", Keyframes(each.codec_context))
            for each in streams
        }
        reach = _scan(container, scans)
        # A cover may be a track of one frame.
        stream = max(streams, key=lambda stream: len(scans[stream.index].ticks) + scans[stream.index].untimed)
        scan, codec, form = scans[stream.index], stream.codec_context, container.format.name
        if codec is None:
            raise VideoError(f"{source.name} is in a video format that cannot be decoded")
        if len(scan.ticks) == 1 and container.streams.audio and codec.name in PICTURE_CODECS:
            raise VideoError(f"{source.name} has sound only, and a cover picture")
        check_frame(source.name, (codec.height, codec.width))
        if codec.name in ANIMATION_CODECS and len(scan.ticks) > 1:
            check_animation(source.name, (codec.height, codec.width))
        until = held_until(source, stream, scan.count, reach)
        if scan.corrupt:
            warnings.warn(
                f"{source.name} has a break in its data: the frames after it may be only partly right", stacklevel=2
            )

        stored = np.asarray(scan.ticks, np.int64)
        ticks, places = np.unique(stored, return_index=True)
        base, rate = stream.time_base or Fraction(1), stream.guessed_rate or Fraction(25)
        last = _last_seconds(scan, ticks, stream, until)
        clock = Clock(base, broadcast=Flags.ts_discont in Flags(container.format.flags))
        timed = form != "mjpeg" and not form.endswith("_pipe")
        misordered = form in ORDER_BLIND_FORMATS and codec.has_b_frames and (np.diff(stored) >= 0).all()
        shared = len(stored) - len(ticks) > SHARED_TICKS * len(stored)
        unsure = scan.untimed or scan.restarts or misordered or shared or clock.is_doubtful(stored)
        seekable, rates = bool(len(ticks) and timed and not unsure), (stream.average_rate or rate, rate)
        aspect = stream.sample_aspect_ratio
        timing = (ticks, np.asarray(scan.sizes, np.int64)[places], scan.keyframes, clock, last, rates)
        return Index(stream.index, *timing, aspect, seekable, scan.restarts, timed)


def index_frames(source: Source, index: Index) -> Index:
    """The slow and sure way, for damaged files and those that cannot seek: what really decodes, in order."""
    shown, keys, count, errors = array("q"), array("b"), 0, list[av.FFmpegError]()
    with open_container(source) as container:
        for frame in decode(container, index.stream, on_error=errors.append):
            count += 1
            if frame.pts is not None:
                shown.append(frame.pts)
                keys.append(frame.key_frame)
    if not count:
        raise VideoError(f"{source.name} has no frame that can be decoded")
    # A sound file may have more packets than frames: two fields make one, and a frame that repeats may be left out.
    lost_opening = (min(shown) - int(index.ticks[0])) * index.clock.tick_seconds if shown and len(index.ticks) else 0
    if count < len(index.ticks) - 1 and (errors or lost_opening > CUT_OFF_SECONDS):
        warnings.warn(f"{source.name} is damaged: {count} of {len(index.ticks)} frames decode", stacklevel=2)
    if index.timed and len(shown) == count and min(shown) < max(shown):
        return _on_one_timeline(source.name, index, np.asarray(shown, np.int64), np.asarray(keys, bool))
    rate = index.rates[-1]
    if count > 1:
        guess = f"taking it to have {float(rate):g} frames a second"
        warnings.warn(f"{source.name} has no timestamps; {guess}", stacklevel=2)
    clock = Clock(1 / rate, broadcast=False)
    return replace(index, ticks=np.arange(count), clock=clock, last_tick_seconds=float(1 / rate), seekable=False)


def _on_one_timeline(name: str, index: Index, shown: NDArray[np.int64], keyframes: NDArray[np.bool_]) -> Index:
    ticks, jumped = index.clock.mended(shown, keyframes & index.restarts)
    if jumped:
        warnings.warn(f"{name} has timestamps far out of line; the gaps that they left are closed", stacklevel=2)
    ticks.sort()
    last = float(int(ticks[-1] - ticks[-2]) * index.clock.tick_seconds) if jumped else index.last_tick_seconds
    return replace(index, ticks=ticks, last_tick_seconds=last, seekable=False)
