"""The sampled frames that wait for the model. It drops frames so as never to fall behind."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable
from itertools import takewhile

from parallelvlm.live.frames import Frame, FrameCounts
from parallelvlm.video.sequence import Picture

BURST_FRAMES = 32  # at most this many wait, or else one window
NOTICE_SECONDS = 600  # between two warnings about dropped frames

log = logging.getLogger("parallelvlm.live")


class FrameQueue:
    """A frame that comes in real time replaces those that still wait, except those that it repeats.

    Frames that come in a burst, as those of an HLS segment do, all wait. With `plays_bursts`, each replaces those
    before it when its own time comes, so a slow model sees some from all over the burst.
    `step` frames are taken at once, since some models encode them in pairs.
    """

    def __init__(self, name: str, step: int, window: int, plays_bursts: bool) -> None:
        self._name, self._step, self._window, self._plays_bursts = name, step, window, plays_bursts
        self._frames: deque[Frame] = deque()
        self._changed = threading.Condition()
        self._has_ended, self._next_notice = False, 0.0
        self._lag = 0.0  # from a frame's time to when it is due, as of the last one that came in real time
        self._taken: Picture | None = None  # the last picture
        self.counts, self.dropped = FrameCounts(), 0

    def put(self, frame: Frame) -> None:
        with self._changed:
            before = self.counts.newest
            self.counts.add(frame)
            if before and before.run != frame.run:
                before = None
                self._frames.clear()
            self._frames.append(frame)
            is_in_burst = before and frame.arrival - before.arrival < (frame.time - before.time) / 2
            if is_in_burst:
                self._drop(len(self._frames) - max(BURST_FRAMES, self._window))
            else:
                self._lag = frame.arrival - frame.time
                self._replace_older(list(self._frames))
            self._changed.notify_all()

    def _replace_older(self, due: list[Frame]) -> None:
        """Of these, which are the oldest that wait, it keeps the newest step and the repeats before it."""
        repeats = self._repeats(due[-1].picture, reversed(due)) if due else 0
        self._drop(len(due) - min(max(repeats, self._step), self._window))

    def _repeats(self, picture: Picture | None, frames: Iterable[Frame]) -> int:
        """How many of the frames, from the first on and in whole steps, have this very picture."""
        count = len(list(takewhile(lambda frame: frame.picture is picture, frames)))
        return count - count % self._step

    def _drop(self, count: int) -> None:
        """Nothing is lost with a frame if the next has the same picture."""
        lost = sum(self._frames.popleft().picture is not self._frames[0].picture for _ in range(count))
        self.dropped += lost
        if lost and time.monotonic() >= self._next_notice:
            self._next_notice = time.monotonic() + NOTICE_SECONDS
            remedy = 'a lower fps, a shorter window or precision "fast" would help'
            counts = f"{self.dropped:,} of {self.counts.sampled:,} so far"
            log.warning("the model cannot keep up with %s, so frames are dropped (%s); %s", self._name, counts, remedy)

    def wait(self, seconds: float) -> bool:
        """Whether there is something to take."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._frames) >= self._step or self._has_ended, seconds)
            return len(self._frames) >= (1 if self._has_ended else self._step)

    def take(self, everything: bool = False) -> list[Frame]:
        """One step, or as many as repeat the last picture, or `everything`. Only after the end may a step be short."""
        with self._changed:
            if self._plays_bursts:
                self._replace_older([frame for frame in self._frames if frame.time + self._lag <= time.monotonic()])
            whole = len(self._frames) - (0 if self._has_ended else len(self._frames) % self._step)
            wanted = whole if everything else max(self._repeats(self._taken, self._frames), self._step)
            frames = [self._frames.popleft() for _ in range(min(wanted, whole))]
            self._taken = frames[-1].picture if frames else self._taken
            return frames

    @property
    def waiting(self) -> list[Frame]:
        with self._changed:
            return list(self._frames)

    @property
    def is_exhausted(self) -> bool:
        return self._has_ended and not self._frames

    def end(self) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()
