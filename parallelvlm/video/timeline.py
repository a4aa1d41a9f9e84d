"""Puts the packets of sound and subtitles on the frames' timeline, which starts at the first frame that is shown."""

from collections.abc import Iterator

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition

from parallelvlm.video.clock import BROADCAST_STEP_SECONDS, FILE_STEP_SECONDS
from parallelvlm.video.container import Packet, decode, open_container, packets, tick_of
from parallelvlm.video.source import Source

STEP_BACK_SECONDS = 1  # a longer one is a clock that restarts


def first_frame_seconds(source: Source) -> float:
    """The time of the first frame, by the file's own clock."""
    with open_container(source) as container:
        streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
        stream = max(streams, key=lambda stream: stream.frames, default=None)
        frame = next(decode(container, stream.index), None) if stream and stream.codec_context else None
        return frame.time if frame and frame.pts is not None else opening_seconds(container)


def opening_seconds(container: InputContainer) -> float:
    """Where a player starts, by the file's own clock. That is before the first frame if the sound starts sooner."""
    return (container.start_time or 0) / av.time_base


def timed_packets(container: InputContainer, stream: av.AudioStream, origin: float) -> Iterator[tuple[float, Packet]]:
    """Each with its seconds after `origin`. As for frames, a pause is kept, and a jump of the clock is closed."""
    is_broadcast = Flags.ts_discont in Flags(container.format.flags)
    longest_pause = BROADCAST_STEP_SECONDS if is_broadcast else FILE_STEP_SECONDS
    expected: float | None = None
    for packet in packets(container, stream):
        tick, base = tick_of(packet), packet.time_base or 0
        seconds = (expected or 0) if tick is None else float(tick * base) - origin
        if expected is not None and not -STEP_BACK_SECONDS < seconds - expected < longest_pause:
            origin, seconds = origin + seconds - expected, expected
        expected = seconds + float((packet.duration or 0) * base)
        yield seconds, packet
