"""From what a caller gives as a video to its chosen frames."""

from pathlib import Path

import numpy as np

from parallelvlm.errors import VideoError, first_line
from parallelvlm.options import FrameOptions
from parallelvlm.video.file import VideoFile
from parallelvlm.video.frames import DEFAULT_FRAMES, Video, subsample
from parallelvlm.video.source import Source, VideoSource
from parallelvlm.video.stills import read_still


def open_video(source: Source | VideoFile, options: FrameOptions) -> Video | VideoFile:
    """Leaves the decoding for later where it can."""
    if isinstance(source, VideoFile):
        return source.choosing(options)
    if source.head(6) == b"\x93NUMPY":
        return subsample(_saved_frames(source), options.with_default_count(DEFAULT_FRAMES))
    if options.reader == "decord":
        from parallelvlm.video.with_decord import read_with_decord

        return read_with_decord(source, options)
    return read_still(source, options) or VideoFile(source, options)


def _saved_frames(source: Source) -> Video:
    with source.open() as file:
        try:
            return Video(np.load(source.place, "r") if isinstance(source.place, Path) else np.load(file))
        except (ValueError, EOFError, MemoryError) as error:
            raise VideoError(f"{source.name} is not an array of frames: {first_line(error)}") from error


def read_video(source: VideoSource | Video, options: FrameOptions) -> Video:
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
