"""A video's sound as speech models take it: one channel, at 16 kHz, a few minutes at a time."""

import math
import warnings
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from parallelvlm.errors import VideoError
from parallelvlm.video.container import Packet, open_container
from parallelvlm.video.languages import language_code
from parallelvlm.video.source import Source
from parallelvlm.video.timeline import first_frame_seconds, timed_packets

RATE = 16_000
BLOCK_SECONDS = 480
GAP_SECONDS = 0.25  # a shorter one is the rounding of a timestamp, or a lost packet
LONGEST_FILLED_GAP = 5  # seconds: a longer one ends a block
ASIDE = Disposition.comment | Disposition.visual_impaired | Disposition.karaoke  # tracks beside the main one
Samples = NDArray[np.float32]


class Sound(NamedTuple):
    start: float  # seconds on the frames' timeline
    samples: Samples

    @property
    def end(self) -> float:
        return self.start + len(self.samples) / RATE

    def between(self, start: float, end: float) -> "Sound":
        first, last = (round((min(max(time, self.start), self.end) - self.start) * RATE) for time in (start, end))
        return Sound(self.start + first / RATE, self.samples[first:last])


class SoundTrack(NamedTuple):
    stream: int
    language: str | None  # as its tag says
    seconds: float  # the file's length as its header says, or 0


def sound_tracks(container: InputContainer, language: str | None) -> list[SoundTrack]:
    """The best first: the one in `language`, and otherwise the one that a player would take."""

    def rank(stream: av.AudioStream) -> tuple[bool, ...]:
        is_other_language = language is not None and language_code(stream.language) != language
        return is_other_language, bool(stream.disposition & ASIDE), not stream.disposition & Disposition.default

    seconds = (container.duration or 0) / av.time_base
    ranked = sorted(container.streams.audio, key=rank)
    return [SoundTrack(stream.index, language_code(stream.language), seconds) for stream in ranked]


def read_sound(
    source: Source, track: SoundTrack, start: float = 0, end: float = math.inf
) -> Generator[Sound, None, None]:
    """The sound, in order. With no `start`, it includes any before the first frame, whose times are negative."""
    origin, start = first_frame_seconds(source), start or -math.inf
    with open_container(source) as container:
        stream = container.streams[track.stream]
        assert isinstance(stream, av.AudioStream)
        if stream.codec_context is None:
            raise VideoError(f"the sound of {source.name} is in a format that cannot be decoded")
        wanted = _within(timed_packets(container, stream, origin), start - 1, end)  # a decoder needs a lead
        for block in _blocks(_decoded(source.name, wanted)):
            if len((inside := block.between(start, end)).samples):
                yield inside


def _within(timed: Iterable[tuple[float, Packet]], start: float, end: float) -> Iterator[tuple[float, Packet]]:
    for seconds, packet in timed:
        if seconds > end:
            return
        if seconds >= start:
            yield seconds, packet


def _decoded(name: str, timed: Iterable[tuple[float, Packet]]) -> Iterator[Sound]:
    """Without the packets that do not decode. The rate and the channels may change on the way."""
    resampler, form, lost, has_sound = av.AudioResampler(), None, 0, False
    for seconds, packet in timed:
        try:
            for frame in packet.decode():
                assert isinstance(frame, av.AudioFrame)
                if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
                    resampler = av.AudioResampler("flt", "mono", RATE)
                frame.pts, has_sound = None, True
                for converted in resampler.resample(frame):
                    yield (sound := Sound(seconds, np.nan_to_num(converted.to_ndarray()[0]).astype(np.float32)))
                    seconds = sound.end
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            lost += bool(packet.size)
    if lost and not has_sound:
        raise VideoError(f"the sound of {name} is damaged: none of it can be decoded")
    if lost > 1:  # a stream that was cut begins or ends with half a packet
        warnings.warn(f"the sound of {name} is damaged: {lost:,} packets cannot be decoded", stacklevel=1)


def _blocks(pieces: Iterable[Sound]) -> Iterator[Sound]:
    """Joins them, with silence in any short gap."""
    parts, start, end = list[Samples](), 0.0, 0.0
    for piece in pieces:
        if parts and (piece.start - end > LONGEST_FILLED_GAP or end - start >= BLOCK_SECONDS):
            yield Sound(start, np.concatenate(parts))
            parts = []
        if not parts:
            start = end = piece.start
        if piece.start - end > GAP_SECONDS:
            parts.append(np.zeros(round((piece.start - end) * RATE), np.float32))
            end = piece.start
        parts.append(piece.samples)
        end += len(piece.samples) / RATE
    if parts:
        yield Sound(start, np.concatenate(parts))
