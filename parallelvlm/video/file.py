"""The chosen frames of a video file, decoded as they are asked for."""

import copy
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from parallelvlm.errors import VideoError
from parallelvlm.options import FrameOptions
from parallelvlm.video.arrays import ArrayTrack
from parallelvlm.video.frames import Rule, Video, sample, stacked
from parallelvlm.video.limits import Size, check_count, check_kept
from parallelvlm.video.source import Source


class Reindexed(Exception):
    """Decoding showed that the packets' times were wrong. The file has new `timestamps`: read it again."""


class Track(Protocol):
    """All the frames of a file."""

    size: Size  # as they are given
    stored_pixels: int

    def __init__(self, source: Source, max_pixels: int | None) -> None: ...

    @property
    def times(self) -> NDArray[np.float64]: ...

    @property
    def last_seconds(self) -> float:
        """How long the last one is shown."""

    def pictures(self, numbers: Sequence[int]) -> Generator[NDArray[np.uint8], None, None]:
        """Those frames, in ascending order. It stops early at one that does not come back as `times` says."""

    def reindex(self) -> bool:
        """Finds the times in a surer way. False if there is none."""


def _open_track(source: Source, max_pixels: int | None) -> Track:
    if source.is_array:
        return ArrayTrack(source, max_pixels)
    from parallelvlm.video.track import DecodedTrack

    return DecodedTrack(source, max_pixels)


class VideoFile:
    """Opening gives `timestamps`, `duration` and `size` for the price of one frame; `read` decodes the rest."""

    def __init__(
        self, source: Source, options: FrameOptions, rule: Rule | None = None, track: Track | None = None
    ) -> None:
        self.source, self._options, self._rule = source, options, rule
        self._track = track or _open_track(source, options.max_pixels)
        self.size, self.stored_pixels = self._track.size, self._track.stored_pixels
        self._choose()

    def choosing(self, options: FrameOptions, rule: Rule | None = None) -> "VideoFile":
        """Other frames. At the same size, they take no second pass over the file."""
        if options.max_pixels != self._options.max_pixels:
            return VideoFile(self.source, options, rule, type(self._track)(self.source, options.max_pixels))
        return VideoFile(self.source, options, rule, copy.copy(self._track))  # each may have to index it anew

    def _choose(self) -> None:
        times = self._track.times
        duration = float(times[-1]) + self._track.last_seconds
        self.numbers, self.frame_count = sample(times, self._options, duration, self._rule), len(times)
        check_count(len(self.numbers))
        self.timestamps: list[float] = times[self.numbers].tolist()
        self.duration = max(float(times[-1]), round(duration, 6))

    def read(self, done: int = 0) -> Generator[NDArray[np.uint8], None, None]:
        """A picture for each timestamp after the first `done`. Raises `Reindexed` if there are none at those times."""
        while True:
            with closing(self._track.pictures(self.numbers[done:])) as pictures:
                for picture in pictures:
                    self.source.check_unchanged()
                    yield picture
                    done += 1
            if done == len(self.numbers):
                return
            planned = (self.timestamps, self.duration)
            self.source.check_unchanged()
            if not self._track.reindex():
                raise VideoError(f"{self.source.name} changed while it was being read")
            self._choose()
            if (self.timestamps, self.duration) != planned:
                raise Reindexed

    def load(self) -> Video:
        check_kept(len(self.numbers), self.size)
        try:
            return Video(stacked(self.read(), len(self.timestamps), self.size), self.timestamps, self.duration)
        except Reindexed:
            return self.load()
