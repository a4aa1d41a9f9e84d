"""The video stream of a file: its frames' times, and any of them as a picture."""

import copy
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

import av
import numpy as np
from numpy.typing import NDArray

from parallelvlm.errors import VideoError
from parallelvlm.video.container import Packet, decode, open_container, packets, tick_of
from parallelvlm.video.crop import read_crop
from parallelvlm.video.file import Packets
from parallelvlm.video.index import index_frames, index_packets
from parallelvlm.video.keyframes import BadSeek
from parallelvlm.video.limits import check_frame
from parallelvlm.video.picture import Painter
from parallelvlm.video.source import Source

Frames = Generator[av.VideoFrame, None, None]


class DecodedTrack:
    def __init__(self, source: Source, max_pixels: int | None) -> None:
        self._source, self.index, self._warned = source, index_packets(source), False
        keyframes = self.index.keyframes
        with open_container(source) as container:
            first = next(decode(container, self.index.stream), None)
            if first is None:
                raise VideoError(f"{source.name} has no frame that can be decoded; it is damaged, or far too large")
            stream = container.streams[self.index.stream]
            assert isinstance(stream, av.VideoStream)
            codec = stream.codec_context
            self._paint = Painter(first, codec, self.index.pixel_aspect, max_pixels, read_crop(source, stream))
            has_table = not keyframes.all_flagged and codec.name != "smc"  # whose keyframes can need earlier frames
        self.size, self.stored_pixels = self._paint.size, first.width * first.height
        check_frame(source.name, self.size)
        self._marks_keyframes = first.key_frame  # some decoders never do
        self._may_seek = keyframes.are_checked or self._marks_keyframes or has_table
        if not self.index.seekable or first.pts != self.index.ticks[0]:
            self.index = index_frames(source, self.index)

    @property
    def times(self) -> NDArray[np.float64]:
        return self.index.times

    @property
    def last_seconds(self) -> float:
        return self.index.last_seconds

    @property
    def packets(self) -> Packets | None:
        if not (self.index.seekable and self._may_seek):
            return None
        return Packets.of(self.index.sizes, np.flatnonzero(np.isin(self.index.ticks, self.index.keyframes.ticks)))

    def scaled(self, max_pixels: int | None) -> "DecodedTrack":
        other = copy.copy(self)
        other._paint = self._paint.scaled(max_pixels)
        other.size = other._paint.size
        check_frame(self._source.name, other.size)
        return other

    def reindex(self) -> bool:
        if was_seekable := self.index.seekable:
            self.index = index_frames(self._source, self.index)
        return was_seekable

    def pictures(self, numbers: Sequence[int]) -> Generator[NDArray[np.uint8], None, None]:
        with closing(self._find_each(numbers) if self.index.seekable else self._count_to_each(numbers)) as frames:
            for frame in frames:
                try:
                    picture = self._paint(frame)
                except MemoryError:  # PyAV's is an FFmpegError too
                    raise
                except av.FFmpegError as error:
                    coding = f"{frame.format.name} with colour matrix {frame.colorspace}"
                    raise VideoError(f"FFmpeg cannot convert {self._source.name}, {coding}, to RGB") from error
                yield picture

    def _find_each(self, numbers: Sequence[int]) -> Frames:
        """Finds each frame by seeking. From the first seek that cannot be trusted, it reads in order."""
        ticks, done = self.index.ticks[list(numbers)].tolist(), 0
        try:
            with closing(self._frames_at(ticks, self._may_seek)) as frames:
                for frame in frames:
                    yield frame
                    done += 1
        except BadSeek:
            self._may_seek = False
            yield from self._frames_at(ticks[done:], may_seek=False)

    def _frames_at(self, ticks: list[int], may_seek: bool) -> Frames:
        index = self.index
        wanted = set(ticks) if index.keyframes.allows_threads else None
        reached = int(index.ticks[0])  # the latest tick that the decoder has been given

        def noted(given: Iterator[Packet]) -> Iterator[Packet]:
            nonlocal reached
            for packet in given:
                if (tick := tick_of(packet)) is not None:
                    reached = max(reached, tick)
                yield packet

        with open_container(self._source) as container:
            stream = container.streams[index.stream]
            assert isinstance(stream, av.VideoStream)
            frames = self._in_order(decode(container, index.stream, wanted, noted(packets(container, stream))))
            for tick in ticks:
                keyframe = index.keyframes.before(tick)
                if may_seek and keyframe is not None and keyframe > reached:
                    keyframe, following = index.keyframes.seek(container, stream, keyframe)
                    frames = self._after_seek(decode(container, index.stream, wanted, noted(following)), keyframe)
                frame = next((frame for frame in frames if frame.pts is None or frame.pts >= tick), None)
                if frame is None or frame.pts != tick:
                    return
                yield frame

    def _in_order(self, frames: Iterator[av.VideoFrame]) -> Frames:
        """Damage to any frame spreads to those that are built from it."""
        for frame in frames:
            if frame.is_corrupt and not self._warned:
                self._warned = True
                warnings.warn(f"{self._source.name} is damaged: some frames are only partly right", stacklevel=2)
            yield frame

    def _after_seek(self, frames: Iterator[av.VideoFrame], keyframe: int) -> Frames:
        """Those from the keyframe's tick on. Whether any is damaged is left for reading in order to say."""
        is_confirmed = self.index.keyframes.are_checked or not self._marks_keyframes
        for frame in frames:
            if frame.pts is not None and frame.pts < keyframe:
                continue
            is_confirmed = is_confirmed or (frame.key_frame and frame.pts == keyframe)
            if frame.is_corrupt or not is_confirmed:
                raise BadSeek
            yield frame
        if not is_confirmed:
            raise BadSeek

    def _count_to_each(self, numbers: Sequence[int]) -> Frames:
        wanted = set(numbers)
        with open_container(self._source) as container:
            frames = self._in_order(decode(container, self.index.stream))
            for number, frame in zip(range(numbers[-1] + 1), frames, strict=False):
                if number in wanted:
                    yield frame
