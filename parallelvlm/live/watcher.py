"""What a live stream and a recording have in common: a thread that makes windows, and the newest of those."""

import atexit
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakSet

from parallelvlm.errors import Cancelled, VideoError
from parallelvlm.live.observer import Observation, Observer
from parallelvlm.live.turns import turns_at
from parallelvlm.live.window import StreamMemory, Window
from parallelvlm.options.live import WatchOptions
from parallelvlm.video.cancelling import cancelled_by

POLL_SECONDS = 0.5


class Status(NamedTuple):
    state: str  # "connecting", "watching", "quiet", "reconnecting" or "ended"
    sampled: int  # frames
    static: int  # of those, the ones that showed no change
    dropped: int  # and the ones that the model had no time for
    reconnections: int
    delay: float | None  # seconds from the arrival of the newest window's last frame until that window was ready


class Watcher(ABC):
    _worker: threading.Thread

    def __init__(self, name: str, memory: StreamMemory, options: WatchOptions) -> None:
        self.name, self._memory, self._options = name, memory, options
        self._turns, self._began = turns_at(memory.engine.target), time.monotonic()
        self._stop, self._changed = threading.Event(), threading.Condition()
        self._window: Window | None = None
        self._delay: float | None = None
        self._error: BaseException | None = None
        self._has_ended = False

    @property
    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def window(self) -> Window:
        """The newest that is ready. It waits for a first one."""

    @abstractmethod
    def observations(self, observer: Observer) -> Iterator[Observation]: ...

    def _start(self, name: str, work: Callable[[], None], then: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                with cancelled_by(self._stop), suppress(Cancelled):
                    work()
            except BaseException as error:
                if not (self._error or self._stop.is_set()):
                    self._error = error
            finally:
                then()

        thread = threading.Thread(target=run, name=f"parallelvlm-{name}", daemon=True)
        thread.start()
        return thread

    def _publish(self, window: Window) -> None:
        with self._changed:
            self._window, self._delay = window, time.monotonic() - window.arrival
            self._changed.notify_all()

    def _wait_for(self, condition: Callable[[], object]) -> None:
        """Or for the end. It raises the error that brought that."""
        with self._changed:
            while not (self._has_ended or condition()):
                self._changed.wait(POLL_SECONDS)
        if self._error:
            raise self._error

    def _no_frame(self, reason: str | None = None) -> VideoError:
        return VideoError(f"there is no frame yet of {self.name}" + (f": {reason}" if reason else ""))

    def _end(self) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def stop(self) -> None:
        """It takes no lock that is held for long, so a finalizer may call it on any thread."""
        self._stop.set()

    def close(self) -> None:
        self.stop()
        self._worker.join()
        self._end()


running: WeakSet[Watcher] = WeakSet()


@atexit.register
def _close_all() -> None:
    """A thread that is still inside PyTorch when Python exits can abort the process."""
    for watcher in list(running):
        watcher.close()
