"""The chosen frames of a video file, decoded as they are asked for."""

import copy
from collections import Counter
from collections.abc import Generator, Hashable, Sequence
from contextlib import closing
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from parallelvlm.errors import VideoError
from parallelvlm.options import FrameOptions
from parallelvlm.video.arrays import ArrayTrack
from parallelvlm.video.frames import Rule, Video, nearest, sample, stacked
from parallelvlm.video.limits import Size, check_count, check_kept
from parallelvlm.video.source import Source


class Reindexed(Exception):
    """Decoding showed that the packets' times were wrong. The file has new `timestamps`: read it again."""


class Packets(NamedTuple):
    """What a compressed stream says of its frames before any is decoded."""

    sizes: NDArray[np.int64]  # in bytes, for each frame
    keyframes: NDArray[np.intp]  # the numbers of the frames at which decoding can start
    sizes_of_changes: NDArray[np.int64]  # `sizes`, with 0 for a keyframe

    @classmethod
    def of(cls, sizes: NDArray[np.int64], keyframes: NDArray[np.intp]) -> "Packets":
        of_changes = sizes.copy()
        of_changes[keyframes] = 0
        return cls(sizes, keyframes, of_changes)


class Track(Protocol):
    """All the frames of a file."""

    size: Size  # as they are given
    stored_pixels: int

    @property
    def times(self) -> NDArray[np.float64]: ...

    @property
    def last_seconds(self) -> float:
        """How long the last one is shown."""

    @property
    def packets(self) -> Packets | None:
        """None unless it is a compressed stream that can seek."""

    def scaled(self, max_pixels: int | None) -> "Track":
        """A copy that gives its frames at another size."""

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
        self,
        source: Source,
        options: FrameOptions,
        rule: Rule | None = None,
        track: Track | None = None,
        wanted_times: Sequence[float] = (),
    ) -> None:
        """It takes the frames nearest to any `wanted_times`, and otherwise those of the options or the rule."""
        self.source, self._options, self._rule, self._wanted_times = source, options, rule, wanted_times
        self.findings: dict[Hashable, Any] = {}  # of scans. All choices from one opening of a file share them
        self._track = track or _open_track(source, options.max_pixels)
        self.size, self.stored_pixels = self._track.size, self._track.stored_pixels
        self._choose()

    def choosing(
        self, options: FrameOptions, rule: Rule | None = None, wanted_times: Sequence[float] = ()
    ) -> "VideoFile":
        """Other frames, with no second pass over the file. Each choice has its own track, which it may index anew."""
        is_same_size = options.max_pixels == self._options.max_pixels
        track = copy.copy(self._track) if is_same_size else self._track.scaled(options.max_pixels)
        other = VideoFile(self.source, options, rule, track, wanted_times)
        other.findings = self.findings
        return other

    def at(self, times: Sequence[float], max_pixels: int | None) -> "VideoFile":
        return self.choosing(FrameOptions(max_pixels=max_pixels), wanted_times=times)

    @property
    def times(self) -> NDArray[np.float64]:
        """The times of all the file's frames."""
        return self._track.times

    @property
    def packets(self) -> Packets | None:
        return self._track.packets

    def scan(self, numbers: Sequence[int], max_pixels: int) -> Generator[NDArray[np.uint8], None, None]:
        """Any of the file's frames, in ascending order. Raises `Reindexed` if they are not as `times` says."""
        done = 0
        with closing(self._track.scaled(max_pixels).pictures(numbers)) as pictures:
            for picture in pictures:
                self.source.check_unchanged()
                yield picture
                done += 1
        if done < len(numbers):
            self._reindex()
            raise Reindexed

    def _reindex(self) -> None:
        self.source.check_unchanged()
        if not self._track.reindex():
            raise VideoError(f"{self.source.name} changed while it was being read")
        self._choose()

    def _choose(self) -> None:
        times = self._track.times
        duration = float(times[-1]) + self._track.last_seconds
        wanted = self._wanted_times
        self.numbers = nearest(times, wanted) if wanted else sample(times, self._options, duration, self._rule)
        self.frame_count = len(times)
        check_count(len(self.numbers))
        self.timestamps: list[float] = times[self.numbers].tolist()
        self.duration = max(float(times[-1]), round(duration, 6))

    def read(self, done: int = 0) -> Generator[NDArray[np.uint8], None, None]:
        """A picture for each timestamp after the first `done`. Raises `Reindexed` if there are none at those times."""
        while True:
            repeats = Counter(self.numbers[done:])  # a frame that is wanted twice is decoded once
            with closing(self._track.pictures(list(repeats))) as pictures:
                for picture, count in zip(pictures, repeats.values(), strict=False):
                    self.source.check_unchanged()
                    yield from [picture] * count
                    done += count
            if done == len(self.numbers):
                return
            planned = (self.timestamps, self.duration)
            self._reindex()
            if (self.timestamps, self.duration) != planned:
                raise Reindexed

    def load(self) -> Video:
        check_kept(len(self.numbers), self.size)
        try:
            return Video(stacked(self.read(), len(self.timestamps), self.size), self.timestamps, self.duration)
        except Reindexed:
            return self.load()
