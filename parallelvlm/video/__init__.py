"""Frames and their times, from a file or from the caller."""

from parallelvlm.video.file import Reindexed, VideoFile, VideoSource, load_video
from parallelvlm.video.frames import Video

__all__ = ["Reindexed", "Video", "VideoFile", "VideoSource", "load_video"]
