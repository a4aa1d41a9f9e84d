"""Frames and their times, from a file or from the caller. PyAV is imported only once a file is opened."""

from parallelvlm.video.file import Reindexed, VideoFile
from parallelvlm.video.frames import Video
from parallelvlm.video.load import load_video, open_video
from parallelvlm.video.source import VideoSource

__all__ = ["Reindexed", "Video", "VideoFile", "VideoSource", "load_video", "open_video"]
