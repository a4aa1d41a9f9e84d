"""From an open stream's packets to its sampled frames."""

import logging
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

import av
from av.container import InputContainer
from av.format import Flags

from parallelvlm.live.frames import Frame, FrameSampler, StreamClock
from parallelvlm.live.sources import LiveSource, Recording, has_stamps, video_stream
from parallelvlm.options.live import WatchOptions
from parallelvlm.system.times import clock
from parallelvlm.video.cancelling import check_cancelled
from parallelvlm.video.clock import BROADCAST_STEP_SECONDS, FILE_STEP_SECONDS
from parallelvlm.video.container import Packet, decode, packets
from parallelvlm.video.picture import Painter
from parallelvlm.video.sequence import Picture

LATE_SECONDS = 2  # decoding may fall this far behind a live stream, and then skips to a keyframe
CUT_OFF_SECONDS = 2  # a recording that ends this much before its stated length is cut off or damaged
USUAL_RATE = 25  # for a recording that states none

log = logging.getLogger("parallelvlm.live")


def _from_last_keyframe(stream: Iterator[Packet], backlog_bytes: int) -> list[Packet]:
    """Reads past the backlog without decoding it. Returns the packets that the next one depends on."""
    group: list[Packet] = []
    for packet in stream:
        check_cancelled()
        if packet.is_keyframe:
            group.clear()
        group.append(packet)
        if (packet.pos or 0) + packet.size >= backlog_bytes:
            break
    return group


class StreamReader:
    """One source's clock and sampling, which go on from one connection to the next."""

    def __init__(self, source: LiveSource, options: WatchOptions) -> None:
        self._source, self._max_pixels = source, options.max_pixels
        self._sampler, self._clock = FrameSampler(options), StreamClock()
        self._last_arrival = time.monotonic()
        self._painter: tuple[tuple[int, int], Painter] | None = None  # with the size that it is for
        self._has_been_late = False

    def frames(self, container: InputContainer) -> Iterator[Frame]:
        stream = video_stream(container, self._source.name)
        self._sampler.restart()
        self._clock.forget_stamp()
        self._painter = None
        timed = self._recorded if self._source.is_finished else self._live
        for seconds, frame in timed(container, stream):
            if sampled := self._sampler.sample(seconds, partial(self._paint, frame, stream)):
                yield sampled

    def _recorded(self, container: InputContainer, stream: av.VideoStream) -> Iterator[tuple[float, av.VideoFrame]]:
        is_broadcast = Flags.ts_discont in Flags(container.format.flags)
        longest = BROADCAST_STEP_SECONDS if is_broadcast else FILE_STEP_SECONDS
        guess = 1 / float(stream.guessed_rate or USUAL_RATE)
        # A file is read up to any damage. A broken connection is an error.
        given = packets(container, stream) if isinstance(self._source, Recording) else container.demux(stream)
        seconds = 0.0
        for frame in decode(container, stream.index, given=given):
            check_cancelled()
            yield (seconds := self._clock.advance(frame.time, guess, longest)), frame
        stated = float((stream.duration or 0) * (stream.time_base or 0))
        if stream.frames and not is_broadcast and stated - seconds > max(CUT_OFF_SECONDS, 2 * guess):
            log.warning("%s has no frames after %s of its %s", self._source.name, clock(seconds), clock(stated))

    def _live(self, container: InputContainer, stream: av.VideoStream) -> Iterator[tuple[float, av.VideoFrame]]:
        arriving, is_stamped = container.demux(stream), has_stamps(container)
        given = chain(self._past_backlog(arriving, stream), arriving)
        for frame in decode(container, stream.index, given=self._keeping_up(given)):
            now = time.monotonic()
            waited, self._last_arrival = now - self._last_arrival, now
            seconds = self._clock.advance(frame.time if is_stamped else None, waited, waited + BROADCAST_STEP_SECONDS)
            if not frame.is_corrupt:
                yield seconds, frame

    def _past_backlog(self, arriving: Iterator[Packet], stream: av.VideoStream) -> list[Packet]:
        """The times of a growing recording count from its own start."""
        group = _from_last_keyframe(arriving, self._source.backlog_bytes) if self._source.backlog_bytes else []
        if group and group[0].pts is not None and group[0].time_base:
            start = max(float((group[0].pts - (stream.start_time or 0)) * group[0].time_base), 0)
            self._clock = StreamClock(start)
            log.warning("%s is still being written, so it is watched from %s on", self._source.name, clock(start))
        return group

    def _keeping_up(self, given: Iterable[Packet]) -> Iterator[Packet]:
        """Counts the seconds by which decoding has taken longer than the stream lasts."""
        late, is_skipping, asked = 0.0, False, time.monotonic()
        for packet in given:
            check_cancelled()
            lasts = float((packet.duration or 0) * (packet.time_base or 0)) or 1 / USUAL_RATE
            began = time.monotonic()
            late = max(late - max(lasts, began - asked), 0)
            is_skipping = late > LATE_SECONDS or (is_skipping and not packet.is_keyframe)
            if not is_skipping:
                yield packet
            elif not self._has_been_late:
                self._has_been_late = True
                log.warning("%s cannot be decoded as fast as it comes, so parts are skipped", self._source.name)
            asked = time.monotonic()
            late += asked - began

    def _paint(self, frame: av.VideoFrame, stream: av.VideoStream) -> Picture:
        size = frame.height, frame.width
        if not self._painter or self._painter[0] != size:
            painter = Painter(
                frame, stream.codec_context, stream.sample_aspect_ratio, self._max_pixels, self._source.crop
            )
            self._painter = size, painter
        return self._painter[1](frame)
