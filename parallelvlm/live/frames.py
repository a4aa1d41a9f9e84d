"""Sampling a stream: its clock, which frames to take, and which of those show nothing new."""

import math
import time
from collections import deque
from collections.abc import Callable
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
from PIL import Image

from parallelvlm.options.live import WatchOptions
from parallelvlm.video.difference import PIXELS, Difference
from parallelvlm.video.frames import SLACK
from parallelvlm.video.sequence import Picture

REORDERING_SECONDS = 1  # a smaller step back is no jump of the clock
RECENT_FRAMES = 16  # from which a camera's noise, and any clock in its picture, are learnt


class Frame(NamedTuple):
    picture: Picture  # one that shows no change is the very array of the frame before
    time: float  # in seconds on the source's clock
    arrival: float  # by `time.monotonic`
    number: int  # among those that were sampled
    run: int  # a window has the frames of one run. A new size, a new connection or a step back in time begins the next


class FrameCounts:
    def __init__(self) -> None:
        self.sampled = self.static = 0
        self.newest: Frame | None = None

    def add(self, frame: Frame) -> None:
        self.sampled += 1
        self.static += bool(self.newest and self.newest.picture is frame.picture)
        self.newest = frame


class StreamClock:
    """Seconds since a stream's first frame. It never goes back, and it leaves out the jumps of the stream's stamps."""

    def __init__(self, start: float = 0.0) -> None:
        self._seconds, self._stamp, self._is_running = start, math.nan, False

    def advance(self, stamp: float | None, guess: float, longest: float) -> float:
        """Where the stamps give no step, or one over `longest`, the step is `guess`."""
        stamp = math.nan if stamp is None else stamp
        step = stamp - self._stamp
        if not -REORDERING_SECONDS < step < 0:
            self._seconds += step if 0 < step <= longest else guess * self._is_running
            self._stamp, self._is_running = stamp, True
        return round(self._seconds, 6)

    def forget_stamp(self) -> None:
        self._stamp = math.nan


class StaticFrames:
    """Compares each picture with the last one that was new, so that a slow change adds up."""

    def __init__(self) -> None:
        self._recent: deque[Picture] = deque(maxlen=RECENT_FRAMES)
        self._kept: tuple[Picture, Picture] | None = None  # that picture, and a small copy

    def __call__(self, picture: Picture) -> Picture:
        """Returns the earlier picture if this one shows the same."""
        factor = max(round(math.sqrt(picture.shape[0] * picture.shape[1] / PIXELS)), 1)
        small = np.asarray(Image.fromarray(picture).reduce(factor))
        self._recent.append(small)
        if not self._kept or self._differ(self._kept[1], small):
            self._kept = picture, small
        return self._kept[0]

    def _differ(self, one: Picture, other: Picture) -> bool:
        difference = Difference(list(pairwise(self._recent)), only_clocks=True)
        return bool(difference(one, other)) or difference.is_faint_change(one, other)


class FrameSampler:
    """Takes the frame nearest to each beat of `fps`, without waiting for the frame after it."""

    def __init__(self, options: WatchOptions) -> None:
        self._options, self._run, self._shape = options, 0, tuple[int, ...]()
        self._numbers = count()
        self.restart()

    def restart(self) -> None:
        self._run += 1
        self._origin, self._latest, self._beat = math.nan, -math.inf, -1
        self._static = StaticFrames()

    def sample(self, seconds: float, paint: Callable[[], Picture]) -> Frame | None:
        """`paint` gives the frame's picture, and is called only if that is taken."""
        if seconds < self._latest:
            self.restart()
        if self._beat < 0:
            self._origin = self._latest = seconds
        fps = self._options.fps
        reach, self._latest = min(seconds - self._latest, 1 / fps) / 2, seconds
        if (beat := math.floor((seconds - self._origin + reach + SLACK) * fps)) <= self._beat:
            return None
        picture, self._beat = paint(), beat
        if picture.shape != self._shape:
            self._run, self._shape, self._static = self._run + 1, picture.shape, StaticFrames()
        picture = self._static(picture) if self._options.reuse_static else picture
        return Frame(picture, seconds, time.monotonic(), next(self._numbers), self._run)
