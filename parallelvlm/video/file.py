"""The chosen frames of a video file, decoded as they are asked for."""

import copy
from collections.abc import Generator
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from parallelvlm.errors import VideoError
from parallelvlm.options import FrameOptions
from parallelvlm.video.frames import Video, sample
from parallelvlm.video.limits import check_kept
from parallelvlm.video.source import Source


class Reindexed(Exception):
    """Decoding showed that the packets' times were wrong. The file has new `timestamps`: read it again."""


class VideoFile:
    """Opening gives `timestamps`, `duration` and `size` for the price of one frame; `read` decodes the rest."""

    def __init__(self, source: Source, options: FrameOptions) -> None:
        from parallelvlm.video.track import Track

        self._name, self.identity, self._options = source.name, source.identity, options
        self._track = Track(source, options.max_pixels)
        self.size, self.stored_pixels = self._track.size, self._track.stored_pixels
        self._choose()

    def choosing(self, options: FrameOptions) -> "VideoFile":
        """Other frames of the same size, with no second pass over the file."""
        assert options.max_pixels == self._options.max_pixels
        other = copy.copy(self)
        other._options = options
        other._choose()
        return other

    def _choose(self) -> None:
        times = self._track.index.times
        self._chosen, self.frame_count = sample(times, self._options), len(times)
        check_kept(len(self._chosen), self.size)
        self.timestamps: list[float] = times[self._chosen].tolist()
        self.duration = max(float(times[-1]), round(float(times[-1]) + self._track.index.last_seconds, 6))

    def read(self) -> Generator[NDArray[np.uint8], None, None]:
        """A picture for each timestamp. Raises `Reindexed` if it turns out that there are none at those times."""
        done = 0
        while True:
            with closing(self._track.pictures(self._chosen[done:])) as pictures:
                for picture in pictures:
                    yield picture
                    done += 1
            if done == len(self._chosen):
                return
            if not self._track.index.seekable:
                raise VideoError(f"{self._name} changed while it was being read")
            planned = (self.timestamps, self.duration)
            self._track.reindex()
            self._choose()
            if (self.timestamps, self.duration) != planned:
                raise Reindexed

    def load(self) -> Video:
        frames = np.empty((len(self.timestamps), *self.size, 3), np.uint8)
        try:
            for number, picture in enumerate(self.read()):
                frames[number] = picture
        except Reindexed:
            return self.load()
        return Video(frames, self.timestamps, self.duration)
