"""Frames that come at their own pace: from a live source, or pushed by the caller."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from weakref import WeakSet

from parallelvlm.errors import Cancelled, ParallelVLMError
from parallelvlm.live.frames import FrameSampler
from parallelvlm.live.observer import Observation, Observer
from parallelvlm.live.queue import FrameQueue
from parallelvlm.live.receiving import Receiver
from parallelvlm.live.sources import LiveSource
from parallelvlm.live.watcher import POLL_SECONDS, Status, Watcher
from parallelvlm.live.window import SlidingWindow, StreamMemory, Window
from parallelvlm.options.live import WatchOptions
from parallelvlm.video.sequence import Picture

QUIET_SECONDS = 15  # past the time at which the next frame was due
RECEIVER_STOP_SECONDS = 0.5  # FFmpeg cannot be woken from a silent connection, so that thread ends at its timeout

log = logging.getLogger("parallelvlm.live")


class StreamWatcher(Watcher):
    """Its thread takes frames from a queue, prefills each window, and shows it to the observers."""

    def __init__(self, name: str, memory: StreamMemory, options: WatchOptions, plays_bursts: bool) -> None:
        super().__init__(name, memory, options)
        self._sliding = SlidingWindow(memory, options)  # under `_changed`, as are the observers
        self._queue = FrameQueue(name, self._sliding.step, self._sliding.size, plays_bursts)
        self._observers: WeakSet[Observer] = WeakSet()
        self._is_advancing = False

    def _follow(self) -> None:
        while not (self._queue.is_exhausted or self._stop.is_set()):
            has_frames = self._queue.wait(POLL_SECONDS)
            self._check_source()
            if has_frames:
                self._advance()

    def _check_source(self) -> None: ...

    def _wants_every_window(self) -> bool:
        return True

    def _advance(self) -> None:
        with self._turns.turn(self._stop):
            with self._changed:
                if not (frames := self._queue.take(everything=not self._wants_every_window())):
                    return
                window, self._is_advancing = self._sliding.slide(frames), True
                questions = dict.fromkeys(question for each in self._observers for question in each.questions)
            window.prefill(list(questions), self._stop)
        with self._changed:  # an observer that comes after this finds the window itself
            self._publish(window)
            self._is_advancing, observers = False, list(self._observers)
        for observer in observers:
            observer.observe(window, self._stop)

    def observations(self, observer: Observer) -> Iterator[Observation]:
        """It observes from now on, even before the first is asked for."""
        with self._changed:
            self._observers.add(observer)
            window, has_ended = self._window, self._has_ended
        try:
            with suppress(Cancelled):
                if window:
                    observer.observe(window, self._stop)
        except BaseException:
            self._forget(observer)
            raise
        if has_ended:
            observer.end()
        return self._observed(observer)

    def _observed(self, observer: Observer) -> Iterator[Observation]:
        try:
            yield from iter(observer.take, None)
        finally:
            self._forget(observer)
        if self._error:
            raise self._error

    def _forget(self, observer: Observer) -> None:
        with self._changed:
            self._observers.discard(observer)

    def _status(self, state: str, reconnections: int = 0) -> Status:
        counts = self._queue.counts
        state = "ended" if self._has_ended else state if counts.sampled else "connecting"
        return Status(state, counts.sampled, counts.static, self._queue.dropped, reconnections, self._delay)

    def _end(self) -> None:
        if self._error:
            self.stop()
        with self._changed:
            super()._end()
            for observer in self._observers:
                observer.end()

    def stop(self) -> None:
        super().stop()
        self._queue.end()


class CameraWatcher(StreamWatcher):
    def __init__(self, source: LiveSource, memory: StreamMemory, options: WatchOptions) -> None:
        super().__init__(source.name, memory, options, plays_bursts=True)
        self._receiver, self._was_quiet = Receiver(source, options, self._queue, self._stop), False
        self._worker = self._start("watcher", self._follow, then=self._end)
        self._receiving = self._start("receiver", self._receiver.run, then=self._queue.end)

    @property
    def _silence(self) -> float:
        newest = self._queue.counts.newest
        return time.monotonic() - (newest.arrival if newest else self._began)

    @property
    def _is_quiet(self) -> bool:
        usual = 1 / self._options.fps if self._queue.counts.sampled else 0
        return self._silence > usual + QUIET_SECONDS

    def _check_source(self) -> None:
        was_quiet, self._was_quiet = self._was_quiet, self._is_quiet
        if self._was_quiet and not was_quiet:
            log.warning("%s has gone quiet: no frame for %.0f s", self.name, self._silence)
        elif was_quiet and not self._was_quiet:
            log.warning("%s is sending again", self.name)

    def window(self) -> Window:
        self._wait_for(lambda: self._window or (self._is_quiet and not self._is_advancing))
        if not self._window:
            raise self._no_frame(self._receiver.problem)
        return self._window

    @property
    def status(self) -> Status:
        state = "reconnecting" if self._receiver.problem else "quiet" if self._is_quiet else "watching"
        return self._status(state, self._receiver.reconnections)

    def close(self) -> None:
        super().close()
        self._receiving.join(RECEIVER_STOP_SECONDS)


class PushWatcher(StreamWatcher):
    def __init__(self, memory: StreamMemory, options: WatchOptions) -> None:
        super().__init__(options.name or "the pushed frames", memory, options, plays_bursts=False)
        self._sampler, self._pushing, self._first_push = FrameSampler(options), threading.Lock(), 0.0
        self._worker = self._start("watcher", self._follow, then=self._end)

    def push(self, paint: Callable[[], Picture], seconds: float | None) -> None:
        if self._error or self._stop.is_set():
            raise self._error or ParallelVLMError("this watch has been closed")
        with self._pushing:
            self._first_push = self._first_push or time.monotonic()
            seconds = time.monotonic() - self._first_push if seconds is None else seconds
            if frame := self._sampler.sample(seconds, paint):
                self._queue.put(frame)

    def _wants_every_window(self) -> bool:
        return bool(self._observers)

    def window(self) -> Window:
        """It has every frame that has been pushed so far."""
        if not (pushed := self._queue.counts.newest):
            raise self._no_frame()

        def ready() -> Window | None:
            return self._window if self._window and self._window.number >= pushed.number else None

        self._wait_for(lambda: ready() or not (self._is_advancing or self._queue.wait(0)))
        with self._changed:  # half of a pair may be left
            return ready() or self._sliding.look_ahead(self._queue.waiting)

    @property
    def status(self) -> Status:
        return self._status("watching")

    def finish(self) -> None:
        """Lets any observers see the frames that are still waiting."""
        if self._observers:
            self._queue.end()
            self._worker.join()
