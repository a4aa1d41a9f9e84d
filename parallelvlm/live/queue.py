"""The sampled frames that wait for the model. It drops frames so as never to fall behind."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable
from itertools import takewhile

from parallelvlm.live.frames import Frame
from parallelvlm.video.sequence import Picture

BURST_FRAMES = 32  # at most this many wait, or else one window
NOTICE_SECONDS = 600  # between two warnings about dropped frames

log = logging.getLogger("parallelvlm.live")


class FrameQueue:
    """A frame that comes in real time replaces those that still wait, except those that it repeats.

    Frames that come in a burst, as those of an HLS segment do, all wait until the next one comes in real time.
    `step` frames are taken at once, since some models encode them in pairs.
    """

    def __init__(self, name: str, step: int, window: int) -> None:
        self._name, self._step, self._window = name, step, window
        self._frames: deque[Frame] = deque()
        self._changed = threading.Condition()
        self._has_ended, self._next_notice = False, 0.0
        self._taken: Picture | None = None  # the last picture
        self.newest: Frame | None = None
        self.sampled = self.static = self.dropped = 0

    def count(self, frame: Frame) -> None:
        self.sampled += 1
        self.static += bool(self.newest and self.newest.picture is frame.picture)
        self.newest = frame

    def put(self, frame: Frame, wait: bool = False) -> None:
        """With `wait`, it waits for room and drops nothing."""
        with self._changed:
            self._changed.wait_for(lambda: not wait or len(self._frames) < self._step or self._has_ended)
            before, room = self.newest, max(BURST_FRAMES, self._window)
            self.count(frame)
            self._frames.append(frame)
            if before and before.run != frame.run:
                room = 1
            elif before and 2 * (frame.arrival - before.arrival) >= frame.time - before.time:
                room = min(max(self._showing(frame.picture, reversed(self._frames)), self._step), self._window)
            while len(self._frames) > room:
                self._drop()
            self._changed.notify_all()

    def _showing(self, picture: Picture | None, frames: Iterable[Frame]) -> int:
        """How many of the frames, from the first on and in whole steps, have this very picture."""
        count = len(list(takewhile(lambda frame: frame.picture is picture, frames)))
        return count - count % self._step

    def _drop(self) -> None:
        """Nothing is lost if the next frame has the same picture."""
        gone, following = self._frames.popleft(), self._frames[0]
        if gone.picture is following.picture or gone.run != following.run:
            return
        self.dropped += 1
        if time.monotonic() >= self._next_notice:
            self._next_notice = time.monotonic() + NOTICE_SECONDS
            remedy = 'a lower fps, a shorter window or precision "fast" would help'
            counts = f"{self.dropped:,} of {self.sampled:,} so far"
            log.warning("the model cannot keep up with %s, so frames are dropped (%s); %s", self._name, counts, remedy)

    def wait(self, seconds: float) -> bool:
        """Whether there is something to take."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._frames) >= self._step or self._has_ended, seconds)
            return len(self._frames) >= (1 if self._has_ended else self._step)

    def take(self, everything: bool = False) -> list[Frame]:
        """One step, or as many as repeat the last picture, or `everything`. Only after the end may a step be short."""
        with self._changed:
            whole = len(self._frames) - (0 if self._has_ended else len(self._frames) % self._step)
            wanted = whole if everything else max(self._showing(self._taken, self._frames), self._step)
            frames = [self._frames.popleft() for _ in range(min(wanted, whole))]
            self._taken = frames[-1].picture if frames else self._taken
            self._changed.notify_all()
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
