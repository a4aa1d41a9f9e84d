"""A finished recording in a camera's place. It waits for the model, so no frame is dropped."""

import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import groupby, islice

from parallelvlm.errors import Cancelled, VideoError
from parallelvlm.live.decoding import StreamReader
from parallelvlm.live.frames import Frame, FrameCounts
from parallelvlm.live.observer import Observation, Observer
from parallelvlm.live.sources import READ_ERRORS, LiveSource
from parallelvlm.live.watcher import Status, Watcher
from parallelvlm.live.window import SlidingWindow, StreamMemory, Window
from parallelvlm.options.live import WatchOptions


class RecordingWatcher(Watcher):
    """Its thread plays it at its own pace, until someone observes it. Each observer then reads it from the start."""

    def __init__(self, source: LiveSource, memory: StreamMemory, options: WatchOptions) -> None:
        super().__init__(source.name, memory, options)
        self._source, self._counts = source, FrameCounts()
        self._stop_playing = threading.Event()
        self._worker = self._start("player", self._play, then=self._after_playing)

    def _play(self) -> None:
        with closing(self._windows((), self._stop_playing)) as windows:
            for window in windows:
                due = self._began + window.times[-1] if self._window else 0
                if self._stop_playing.wait(max(due - time.monotonic(), 0)):
                    return
                self._publish(window)

    def _after_playing(self) -> None:
        is_observed = self._stop_playing.is_set() and not self._stop.is_set()
        if not is_observed:
            self._end()

    def _frames(self, stop: threading.Event) -> Generator[Frame, None, None]:
        counts = self._counts = FrameCounts()
        problem = None
        try:
            with self._source.open(stop) as container:
                for frame in StreamReader(self._source, self._options).frames(container):
                    counts.add(frame)
                    yield frame
        except READ_ERRORS as error:
            problem = self._source.explain(error)
        if problem or not counts.sampled:
            raise VideoError(f"cannot watch {self.name}: {problem or 'it has no frame that can be decoded'}")

    def _windows(self, questions: Sequence[str], stop: threading.Event) -> Generator[Window, None, None]:
        sliding = SlidingWindow(self._memory, self._options)
        with closing(self._frames(stop)) as frames:
            for _, run in groupby(frames, lambda frame: frame.run):
                while step := list(islice(run, sliding.step)):
                    window = sliding.slide(step)
                    with self._turns.turn(stop):
                        window.prefill(questions, stop)
                    yield window

    def observations(self, observer: Observer) -> Iterator[Observation]:
        """On the caller's thread, and as fast as the caller takes them."""
        self._stop_playing.set()
        self._worker.join()
        self._has_ended, self._error = False, None
        try:
            with suppress(Cancelled), closing(self._windows(observer.questions, self._stop)) as windows:
                while not self._stop.is_set() and (window := next(windows, None)):
                    self._publish(window)
                    observer.observe(window, self._stop)
                    yield from filter(None, [observer.take()])
        finally:
            self._end()

    def window(self) -> Window:
        self._wait_for(lambda: self._window)
        if not self._window:
            raise self._no_frame()
        return self._window

    @property
    def status(self) -> Status:
        counts = self._counts
        state = "ended" if self._has_ended else "watching" if counts.sampled else "connecting"
        return Status(state, counts.sampled, counts.static, 0, 0, self._delay)

    def stop(self) -> None:
        super().stop()
        self._stop_playing.set()
