"""From what a caller gives as a video to its chosen frames."""

import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np
from PIL import Image
from typing_extensions import Unpack

from parallelvlm.errors import VideoError, memory_advice
from parallelvlm.options import FrameOptions, LoadVideoKeywords
from parallelvlm.options.declaring import check_keywords
from parallelvlm.video.arrays import ArrayTrack
from parallelvlm.video.cancelling import check_cancelled
from parallelvlm.video.file import VideoFile
from parallelvlm.video.frames import Rule, Video, subsample
from parallelvlm.video.sequence import Picture, is_sequence, read_sequence
from parallelvlm.video.source import Source, VideoSource
from parallelvlm.video.stills import declared_size, open_still

AnyVideo = VideoSource | Video | Sequence[Any]  # the last is a list of frames: files, PIL images or arrays


def reading_frames() -> AbstractContextManager[None]:
    return memory_advice("reading the video", "lower num_frames, fps or max_pixels")


def open_video(source: Source | VideoFile, options: FrameOptions, rule: Rule | None = None) -> Video | VideoFile:
    """Leaves the decoding for later where it can. `rule` chooses the frames if the options give no count."""
    if isinstance(source, VideoFile):
        return source.choosing(options, rule)
    if source.is_array:
        return VideoFile(source, options, rule)
    if options.reader == "decord":
        from parallelvlm.video.with_decord import read_with_decord

        return read_with_decord(source, options, rule)
    return open_still(source, options, rule) or VideoFile(source, options, rule)


def read_video(source: AnyVideo, options: FrameOptions, rule: Rule | None = None) -> Video:
    with reading_frames():
        if isinstance(source, Video):
            return subsample(source, options)
        if is_sequence(source):
            return read_sequence(source, options, rule, read_picture)
        video = open_video(Source(cast(Any, source)), options, rule)
        return video if isinstance(video, Video) else video.load()


def declared_pixels(source: Source) -> int:
    """The pixels that a picture file's header declares, so that it can be refused before it is decoded."""
    if source.is_array:
        return ArrayTrack(source, None).stored_pixels
    if size := declared_size(source):
        return math.prod(size)
    from parallelvlm.video.container import open_container

    with open_container(source) as container:
        codecs = [stream.codec_context for stream in container.streams.video if stream.codec_context]
        return max((codec.width * codec.height for codec in codecs), default=0)


def read_picture(given: Any, max_pixels: int | None = None) -> Picture:
    """A picture file, a PIL image or an array, read as a video's frame would be."""
    check_cancelled()
    options = FrameOptions(2, max_pixels=max_pixels)
    if isinstance(given, Image.Image | np.ndarray):
        return np.array(subsample(Video([given]), options).frames[0])
    if not (isinstance(given, str | os.PathLike) or hasattr(given, "read")):
        raise VideoError(
            f"a picture is a path, a binary file object, a PIL image or an array, not {type(given).__name__}"
        )
    with reading_frames():
        video = open_video(source := Source(given), options)
        if len(video.timestamps) > 1:
            raise VideoError(f"{source.name} has several frames, where a single picture is expected")
        return np.asarray((video if isinstance(video, Video) else video.load()).frames[0])


def load_video(source: AnyVideo, num_frames: int | None = None, **options: Unpack[LoadVideoKeywords]) -> Video:
    """`num_frames` frames (8 by default), or `fps` a second, evenly spaced in time. docs/video.md is the reference.

    `start` and `end` are seconds, or times such as "1:30". Frames of more than `max_pixels` are scaled down.
    """
    check_keywords(options, LoadVideoKeywords)
    return read_video(source, FrameOptions(num_frames, **options))
