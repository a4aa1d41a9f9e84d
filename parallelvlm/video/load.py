"""From what a caller gives as a video to its chosen frames."""

from contextlib import AbstractContextManager

from parallelvlm.errors import memory_advice
from parallelvlm.options import FrameOptions
from parallelvlm.video.file import VideoFile
from parallelvlm.video.frames import Video, subsample
from parallelvlm.video.source import Source, VideoSource
from parallelvlm.video.stills import read_still


def reading_frames() -> AbstractContextManager[None]:
    return memory_advice("reading the video", "lower num_frames, fps or max_pixels")


def open_video(source: Source | VideoFile, options: FrameOptions) -> Video | VideoFile:
    """Leaves the decoding for later where it can."""
    if isinstance(source, VideoFile):
        return source.choosing(options)
    if source.is_array:
        return VideoFile(source, options)
    if options.reader == "decord":
        from parallelvlm.video.with_decord import read_with_decord

        return read_with_decord(source, options)
    return read_still(source, options) or VideoFile(source, options)


def read_video(source: VideoSource | Video, options: FrameOptions) -> Video:
    with reading_frames():
        video = subsample(source, options) if isinstance(source, Video) else open_video(Source(source), options)
        return video if isinstance(video, Video) else video.load()


def load_video(
    source: VideoSource | Video,
    num_frames: int | None = None,
    *,
    fps: float | None = None,
    start: float | str | None = None,
    end: float | str | None = None,
    max_pixels: int | None = None,
    reader: str = "pyav",
) -> Video:
    """`num_frames` frames (8 by default), or `fps` a second, evenly spaced in time. docs/video.md is the reference.

    `start` and `end` are seconds, or times such as "1:30". Frames of more than `max_pixels` are scaled down.
    """
    return read_video(source, FrameOptions(num_frames, fps, start, end, max_pixels, reader))
