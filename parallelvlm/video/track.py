"""The video stream of a file: its frames' times, and any of them as a picture."""

import warnings
from collections.abc import Generator, Sequence
from contextlib import closing, suppress

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from parallelvlm.errors import VideoError
from parallelvlm.video.container import decode, open_container
from parallelvlm.video.index import index_frames, index_packets
from parallelvlm.video.limits import check_frame
from parallelvlm.video.picture import Painter
from parallelvlm.video.source import Source

Frames = Generator[av.VideoFrame, None, None]


class DecodedTrack:
    def __init__(self, source: Source, max_pixels: int | None) -> None:
        self._source, self.index, self._warned = source, index_packets(source), False
        with open_container(source) as container:
            first = next(decode(container, self.index.stream), None)
            if first is None:
                raise VideoError(f"{source.name} has no frame that can be decoded; it is damaged, or far too large")
            codec = container.streams[self.index.stream].codec_context
            assert isinstance(codec, av.VideoCodecContext)
            self._paint = Painter(first, codec, self.index.pixel_aspect, max_pixels)
        self.size, self.stored_pixels = self._paint.size, first.width * first.height
        check_frame(source.name, self.size)
        if not self.index.seekable or first.pts != self.index.ticks[0]:
            self.index = index_frames(source, self.index)

    @property
    def times(self) -> NDArray[np.float64]:
        return self.index.times

    @property
    def last_seconds(self) -> float:
        return self.index.last_seconds

    def reindex(self) -> bool:
        if was_seekable := self.index.seekable:
            self.index = index_frames(self._source, self.index)
        return was_seekable

    def pictures(self, numbers: Sequence[int]) -> Generator[NDArray[np.uint8], None, None]:
        with closing(self._seek_each(numbers) if self.index.seekable else self._count_to_each(numbers)) as frames:
            for frame in frames:
                try:
                    picture = self._paint(frame)
                except MemoryError:  # PyAV's is an FFmpegError too
                    raise
                except av.FFmpegError as error:
                    coding = f"{frame.format.name} with colour matrix {frame.colorspace}"
                    raise VideoError(f"FFmpeg cannot convert {self._source.name}, {coding}, to RGB") from error
                yield picture

    def _decode(self, container: InputContainer, wanted: set[int] | None = None) -> Frames:
        """Damage to any frame spreads to those that are built from it."""
        for frame in decode(container, self.index.stream, wanted):
            if frame.is_corrupt and not self._warned:
                self._warned = True
                warnings.warn(f"{self._source.name} is damaged: some frames are only partly right", stacklevel=2)
            yield frame

    def _seek_each(self, numbers: Sequence[int]) -> Frames:
        index = self.index
        ticks, reached = index.ticks[list(numbers)].tolist(), int(index.ticks[0])
        wanted = set(ticks)
        with open_container(self._source) as container, suppress(av.FFmpegError):
            frames = self._decode(container, wanted)
            for tick in ticks:
                before = int(index.keyframes.searchsorted(tick, "right"))
                if before and (keyframe := int(index.keyframes[before - 1])) > reached:
                    container.seek(keyframe, stream=container.streams[index.stream])
                    frames = self._decode(container, wanted)
                frame = next((frame for frame in frames if frame.pts is None or frame.pts >= tick), None)
                if before > 1 and (frame is None or (frame.pts or tick) > tick):
                    # MPEG-TS seeks by decoding time, and so lands just past the keyframe. The one before will do.
                    container.seek(int(index.keyframes[before - 2]) - 1, stream=container.streams[index.stream])
                    frames = self._decode(container, wanted)
                    frame = next((frame for frame in frames if frame.pts is None or frame.pts >= tick), None)
                if frame is None or frame.pts != tick:
                    return
                yield frame
                reached = tick

    def _count_to_each(self, numbers: Sequence[int]) -> Frames:
        wanted = set(numbers)
        with open_container(self._source) as container:
            for number, frame in zip(range(numbers[-1] + 1), self._decode(container), strict=False):
                if number in wanted:
                    yield frame
