"""Turns a source's frames into prefilled windows, on a thread of its own."""

import atexit
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import groupby, islice
from typing import NamedTuple
from weakref import WeakSet

from parallelvlm.errors import Cancelled, ParallelVLMError, VideoError
from parallelvlm.live.decoding import StreamReader
from parallelvlm.live.frames import Frame
from parallelvlm.live.observer import Observation, Observer
from parallelvlm.live.queue import FrameQueue
from parallelvlm.live.receiving import Receiver
from parallelvlm.live.sources import LiveSource, Recording
from parallelvlm.live.turns import turns_at
from parallelvlm.live.window import SlidingWindow, StreamMemory, Window
from parallelvlm.options.live import WatchOptions
from parallelvlm.video.cancelling import cancelled_by

QUIET_SECONDS = 15  # past the time at which the next frame was due
POLL_SECONDS = 0.5
READER_STOP_SECONDS = 0.5  # FFmpeg cannot be woken from a silent connection, so that thread ends at its timeout

log = logging.getLogger("parallelvlm.live")


class Status(NamedTuple):
    state: str  # "connecting", "watching", "quiet", "reconnecting" or "ended"
    sampled: int  # frames
    static: int  # of those, the ones that showed no change
    dropped: int  # and the ones that the model had no time for
    reconnections: int
    delay: float | None  # seconds from the arrival of the newest window's last frame until that window was ready


class Watcher:
    """With no source, its frames are put in its `queue`."""

    def __init__(self, memory: StreamMemory, source: LiveSource | None, options: WatchOptions) -> None:
        self.name = source.name if source else options.name or "the pushed frames"
        self._memory, self._source, self._options = memory, source, options
        self._sliding, self._turns = SlidingWindow(memory, options), turns_at(memory.engine.target)
        self.queue = self._new_queue()
        self.stop = threading.Event()
        self._stop_playing = threading.Event()  # a recording is played only until it is observed
        self._changed = threading.Condition()  # it guards the sliding window too
        self._observers: WeakSet[Observer] = WeakSet()
        self._window: Window | None = None
        self._delay: float | None = None
        self._error: BaseException | None = None
        self._is_advancing = self._has_ended = False
        self._began = time.monotonic()
        is_live = source and not isinstance(source, Recording)
        self._receiver = Receiver(source, options, self.queue, self.stop) if source and is_live else None
        work = self._play if isinstance(source, Recording) else self._follow
        self._worker = self._thread("watcher", work, self._after_work)
        self._reader = self._receiver and self._thread("receiver", self._receiver.run, self.queue.end)
        _running.add(self)

    def _new_queue(self) -> FrameQueue:
        return FrameQueue(self.name, self._sliding.step, self._sliding.size)

    def _thread(self, name: str, work: Callable[[], None], then: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                with cancelled_by(self.stop), suppress(Cancelled):
                    work()
            except BaseException as error:
                self._error = self._error or (None if self.stop.is_set() else error)
            finally:
                then()

        thread = threading.Thread(target=run, name=f"parallelvlm-{name}", daemon=True)
        thread.start()
        return thread

    def _follow(self) -> None:
        was_quiet = False
        while not (self.queue.is_exhausted or self.stop.is_set()):
            has_frames = self.queue.wait(POLL_SECONDS)
            if was_quiet != (is_quiet := self._is_quiet):
                was_quiet = is_quiet
                self._report_quiet(is_quiet)
            if has_frames:
                self._advance()

    def _advance(self) -> None:
        with self._turns.turn(self.stop):
            with self._changed:  # pushed frames that nobody observes matter only as the newest window
                if not (frames := self.queue.take(everything=not (self._source or self._observers))):
                    return
                window, self._is_advancing = self._sliding.slide(frames), True
                questions = [question for observer in self._observers for question in observer.questions]
            window.prefill(list(dict.fromkeys(questions)), self.stop)
        for observer in self._publish(window):
            observer.observe(window, self.stop)

    def _publish(self, window: Window) -> list[Observer]:
        with self._changed:
            self._window, self._delay = window, time.monotonic() - window.arrival
            self._is_advancing = False
            self._changed.notify_all()
            return list(self._observers)

    def _play(self) -> None:
        """At the recording's own pace, or slower, since no frame is dropped."""
        with closing(self._recorded_windows((), self._stop_playing)) as windows:
            for window in windows:
                due = self._began + window.times[-1] if self._window else 0
                if self._stop_playing.wait(max(due - time.monotonic(), 0)):
                    return
                self._publish(window)

    def _recorded_windows(self, questions: Sequence[str], stop: threading.Event) -> Generator[Window, None, None]:
        assert self._source
        sliding, queue = SlidingWindow(self._memory, self._options), self._new_queue()
        self.queue = queue
        with self._source.open(stop) as container:
            for _, run in groupby(StreamReader(self._source, self._options).frames(container), lambda frame: frame.run):
                while frames := list[Frame](islice(run, sliding.step)):
                    for frame in frames:
                        queue.count(frame)
                    with self._turns.turn(stop):
                        (window := sliding.slide(frames)).prefill(questions, stop)
                    yield window
        if not queue.sampled:
            raise VideoError(f"{self.name} has no frame that can be decoded")

    def observations(self, observer: Observer) -> Iterator[Observation]:
        """It observes from now on, even before the first is asked for."""
        if isinstance(self._source, Recording):
            return self._replayed(observer)
        with self._changed:
            self._observers.add(observer)
            window, has_ended = self._window, self._has_ended
        with suppress(Cancelled):
            if window:
                observer.observe(window, self.stop)
        if has_ended:
            observer.end()
        return self._observed(observer)

    def _observed(self, observer: Observer) -> Iterator[Observation]:
        try:
            yield from iter(observer.take, None)
        finally:
            with self._changed:
                self._observers.discard(observer)
        if self._error:
            raise self._error

    def _replayed(self, observer: Observer) -> Iterator[Observation]:
        """From the recording's start, on the caller's thread, and as fast as the caller takes them."""
        self._stop_playing.set()
        self._worker.join()
        try:
            self._has_ended, self._error = self.stop.is_set(), None
            with suppress(Cancelled), closing(self._recorded_windows(observer.questions, self.stop)) as windows:
                for window in windows:
                    self._publish(window)
                    observer.observe(window, self.stop)
                    yield from filter(None, [observer.take()])
                    if self.stop.is_set():
                        break
        finally:
            self._end()

    def window(self) -> Window:
        """The newest that is ready. It waits for a first one, and for the frames that have been pushed so far."""
        pushed = None if self._source else self.queue.newest
        with self._changed:
            while not (self._has_ended or self._has_caught_up(pushed)):
                self._changed.wait(POLL_SECONDS)
            window = self._window
            if pushed and not (window and window.number >= pushed.number):  # half of a pair, or it has been closed
                window = self._sliding.look_ahead(self.queue.waiting)
        if self._error:
            raise self._error
        if not window:
            problem = f": {self._receiver.problem}" if self._receiver and self._receiver.problem else ""
            raise VideoError(f"there is no frame yet of {self.name}{problem}")
        return window

    def _has_caught_up(self, pushed: Frame | None) -> bool:
        if self._source:
            return bool(self._window) or self._is_quiet
        is_idle = not (self._is_advancing or self.queue.wait(0))
        return not pushed or is_idle or bool(self._window and self._window.number >= pushed.number)

    @property
    def _silence(self) -> float:
        return time.monotonic() - (newest.arrival if (newest := self.queue.newest) else self._began)

    @property
    def _is_quiet(self) -> bool:
        return bool(self._receiver) and self._silence > QUIET_SECONDS + bool(self.queue.newest) / self._options.fps

    def _report_quiet(self, is_quiet: bool) -> None:
        if is_quiet:
            log.warning("%s has gone quiet: no frame for %.0f s", self.name, self._silence)
        else:
            log.warning("%s is sending again", self.name)

    @property
    def status(self) -> Status:
        queue, receiver = self.queue, self._receiver
        states = {
            "ended": self._has_ended,
            "connecting": not queue.sampled,
            "reconnecting": bool(receiver and receiver.problem),
            "quiet": self._is_quiet,
        }
        state = next((name for name, holds in states.items() if holds), "watching")
        reconnections = receiver.reconnections if receiver else 0
        return Status(state, queue.sampled, queue.static, queue.dropped, reconnections, self._delay)

    def _after_work(self) -> None:
        if self._error and self._receiver:
            self.stop.set()
            self.queue.end()
        if self.stop.is_set() or not self._stop_playing.is_set():  # else the recording's observer goes on
            self._end()

    def _end(self) -> None:
        with self._changed:
            self._has_ended = True
            for observer in self._observers:
                observer.end()
            self._changed.notify_all()

    def check_open(self) -> None:
        if self._error or self.stop.is_set():
            raise self._error or ParallelVLMError("this watch has been closed")

    def close(self, wait: bool = True) -> None:
        """Without `wait` it takes no lock that is held for long, so a finalizer may call it on any thread."""
        self.stop.set()
        self._stop_playing.set()
        self.queue.end()
        if wait:
            self._worker.join()
            self._end()
            if self._reader:
                self._reader.join(READER_STOP_SECONDS)


_running: WeakSet[Watcher] = WeakSet()


@atexit.register
def _close_all() -> None:
    """A thread that is still inside PyTorch when Python exits can abort the process."""
    for watcher in list(_running):
        watcher.close()
