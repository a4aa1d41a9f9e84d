"""Reads chosen frames of a video file, trusting its packets and not its headers."""

import io
import os
import warnings
from bisect import bisect_right
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from parallelvlm.errors import VideoError
from parallelvlm.options import FrameOptions
from parallelvlm.video.frames import Video, sample
from parallelvlm.video.picture import Painter

VideoSource = str | os.PathLike[str] | BinaryIO
CUT_OFF_SECONDS = 0.5  # how far short of its header a file may end before it counts as cut off
HDR_TRANSFERS = (16, 18)  # PQ and HLG


class Reindexed(Exception):
    """Decoding showed that the packets' times were wrong. The file has new `timestamps`: read it again."""


class VideoFile:
    """Opening gives `timestamps`, `duration` and `size` for the price of one frame; `read` decodes the rest."""

    def __init__(self, source: VideoSource, options: FrameOptions) -> None:
        self._source, self._options = _seekable(source), options
        self._name = str(self._source if isinstance(self._source, Path) else getattr(source, "name", "the video"))
        self._in_order = False
        self._index_packets()
        with self._open() as container:
            stream = container.streams[self._stream]
            first = next(_decode(container, self._stream), None)
            if first is None or not isinstance(stream, av.VideoStream):
                raise VideoError(f"{self._name} has no frame that can be decoded")
            self._paint = Painter(first, stream.sample_aspect_ratio)
            if stream.codec_context.color_trc in HDR_TRANSFERS:
                warnings.warn(f"{self._name} is HDR and is not tone-mapped, so its colours are muted", stacklevel=3)
        self.size = self._paint.size  # height, width
        if first.pts != self._ticks[0]:
            self._index_frames()
        self._choose()

    @contextmanager
    def _open(self) -> Iterator[InputContainer]:
        # FFmpeg gets bytes and no name: it would take "12:30.mp4" for an address. With no protocol
        # allowed, a playlist or a concat script cannot make it open anything else.
        with ExitStack() as stack:
            try:
                source = self._source
                file = stack.enter_context(source.open("rb")) if isinstance(source, Path) else source
                if not file.seek(0, io.SEEK_END):
                    raise VideoError(f"{self._name} is empty")
                file.seek(0)
                limits = {"protocol_whitelist": "none"}
                container = av.open(_Nameless(file), "r", container_options=limits, metadata_errors="ignore")
            except av.FFmpegError as error:
                file.seek(4)
                cause = "has no index; it may be cut off" if file.read(4) == b"ftyp" else "is not a video"
                raise VideoError(f"{self._name} {cause}") from error
            except OSError as error:
                raise VideoError(f"cannot read {self._name}: {(error.strerror or str(error)).lower()}") from error
            yield stack.enter_context(container)

    def _index_packets(self) -> None:
        with self._open() as container:
            streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
            if not streams:
                raise VideoError(f"{self._name} " + ("has sound only" if container.streams.audio else "is not a video"))
            ticks: dict[int, list[int]] = {stream.index: [] for stream in streams}
            keys: dict[int, list[int]] = {stream.index: [] for stream in streams}
            reached = 0.0
            with suppress(av.FFmpegError):  # what came before the damage is still good
                for packet in container.demux():
                    tick, index = packet.dts if packet.pts is None else packet.pts, packet.stream.index
                    if tick is None or not packet.size or not packet.time_base:
                        continue
                    reached = max(reached, (tick + (packet.duration or 0)) * float(packet.time_base))
                    if index in ticks and not packet.is_discard:
                        ticks[index].append(tick)
                    if index in keys and packet.is_keyframe:
                        keys[index].append(tick)
            stream = max(streams, key=lambda stream: len(ticks[stream.index]))  # a cover may be a one-frame track
            self._stream, self._tick_seconds = stream.index, stream.time_base or 1
            self._rate = float(stream.guessed_rate or 25)
            self._ticks = sorted(set(ticks[stream.index])) or [-1]  # with no times at all, decoding will index
            self._keyframes = sorted(keys[stream.index])
            promised = (container.duration or 0) / av.time_base
        if 0 < reached < promised - CUT_OFF_SECONDS:
            warnings.warn(f"{self._name} is cut off: {reached:.1f} s of {promised:.1f} s can be read", stacklevel=4)

    def _index_frames(self) -> None:
        """The slow and sure way, for damaged files and those that cannot seek: count what really decodes."""
        with self._open() as container:
            ticks = [frame.pts for frame in _decode(container, self._stream)]
        known = sorted({tick for tick in ticks if tick is not None})
        if len(ticks) < len(self._ticks) - 1:
            warnings.warn(f"{self._name} is damaged: {len(ticks)} of {len(self._ticks)} frames decode", stacklevel=2)
        if len(known) < len(ticks):  # a raw stream has only a frame rate
            known = [round(index / self._rate / self._tick_seconds) for index in range(len(ticks))]
        if not known:
            raise VideoError(f"{self._name} has no frame that can be decoded")
        self._ticks, self._in_order = known, True

    def _choose(self) -> None:
        times = np.array([float((tick - self._ticks[0]) * self._tick_seconds) for tick in self._ticks])
        self._chosen = sample(times, self._options)
        self.timestamps: list[float] = times[self._chosen].tolist()
        last_gap = times[-1] - times[-2] if len(times) > 1 else 1 / self._rate
        self.duration = round(float(times[-1] + last_gap), 6)

    def read(self) -> Generator[NDArray[np.uint8], None, None]:
        """A picture for each timestamp. Raises `Reindexed` if it turns out that there are none at those times."""
        done = 0
        if not self._in_order:
            with closing(self._seek_each()) as frames:
                for frame in frames:
                    yield self._paint(frame)
                    done += 1
            if done == len(self._chosen):
                return
            planned = (self.timestamps, self.duration)
            self._index_frames()
            self._choose()
            if (self.timestamps, self.duration) != planned:
                raise Reindexed
        with self._open() as container:
            numbered = enumerate(_decode(container, self._stream))
            for wanted in self._chosen[done:]:
                found = next((frame for index, frame in numbered if index == wanted), None)
                if found is None:
                    raise VideoError(f"{self._name} changed while it was being read")
                yield self._paint(found)

    def _seek_each(self) -> Generator[av.VideoFrame, None, None]:
        """Stops at the first frame that does not come back with its own time."""
        with self._open() as container, suppress(av.FFmpegError):
            frames, reached = _decode(container, self._stream), self._ticks[0]
            for tick in (self._ticks[index] for index in self._chosen):
                keyframes = bisect_right(self._keyframes, tick)
                if keyframes and self._keyframes[keyframes - 1] > reached:
                    container.seek(self._keyframes[keyframes - 1], stream=container.streams[self._stream])
                    frames = _decode(container, self._stream)
                frame = next((frame for frame in frames if frame.pts is None or frame.pts >= tick), None)
                if frame is None or frame.pts != tick:
                    return
                yield frame
                reached = tick

    def load(self) -> Video:
        try:
            return Video(list(self.read()), self.timestamps, self.duration)
        except Reindexed:
            return self.load()


class _Nameless:
    def __init__(self, file: BinaryIO) -> None:
        self.read, self.tell, self._file = file.read, file.tell, file

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # a damaged index points anywhere
            return -1


def _seekable(source: VideoSource) -> Path | BinaryIO:
    if isinstance(source, str | os.PathLike):
        if "\0" in str(source):
            raise VideoError(f"{source!r} is not a valid path")
        if "://" in str(source) and not Path(source).exists():
            raise VideoError(f"{source} is an address; download the video and give its path")
        return Path(os.path.expanduser(source))  # noqa: PTH111 - Path.expanduser raises on "~clip.mp4"
    if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
        raise VideoError(f"a video is a path, a binary file object or a Video; got {type(source).__name__}")
    if getattr(source, "closed", False):
        raise VideoError("the video's file object is closed")
    return source if getattr(source, "seekable", bool)() else io.BytesIO(source.read())


def _decode(container: InputContainer, stream: int) -> Iterator[av.VideoFrame]:
    """The frames from where the container stands, skipping packets that do not decode."""
    with suppress(av.FFmpegError):
        for packet in container.demux(container.streams[stream]):
            with suppress(av.FFmpegError):
                yield from (frame for frame in packet.decode() if isinstance(frame, av.VideoFrame))


def load_video(
    source: VideoSource,
    num_frames: int | None = None,
    *,
    fps: float | None = None,
    start: float | None = None,
    end: float | None = None,
) -> Video:
    """`num_frames` frames (8 by default), or `fps` a second, evenly spaced in time from `start` to `end` seconds."""
    return VideoFile(source, FrameOptions(num_frames, fps, start, end)).load()


def peek(source: VideoSource, options: FrameOptions) -> VideoFile:
    """Opens a file only to check it. Its warnings are left for the real read."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return VideoFile(source, options)
