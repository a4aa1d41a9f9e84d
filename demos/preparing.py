"""Encodes an upload while its question is being typed. That work waits for, and gives way to, every visitor's jobs."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic

from parallelvlm.demos.job import Job

SETTLING_SECONDS = 0.5  # a setting that is being typed changes with each key


@dataclass(eq=False)
class Preparation:
    chat_key: Hashable  # the visit, its file and its settings
    work: Callable[[Job], None]
    job: Job = field(default_factory=Job)  # of the present try
    due: float = field(default_factory=lambda: monotonic() + SETTLING_SECONDS)
    is_cancelled: bool = False
    is_ready: bool = False
    ended: threading.Event = field(default_factory=threading.Event)

    def cancel(self) -> None:
        self.is_cancelled = True
        self.job.cancel()
        self.ended.set()


class Preparer:
    """One preparation runs at a time. One that is interrupted starts again later, from its cached frames."""

    def __init__(self) -> None:
        self._waiting: list[Preparation] = []
        self._running: Preparation | None = None
        self._jobs: list[Job] = []
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="demo-prepare", daemon=True)
        self._thread.start()

    def add(self, preparation: Preparation) -> None:
        with self._changed:
            self._waiting = [*(each for each in self._waiting if not each.is_cancelled), preparation]
            self._changed.notify_all()

    @contextmanager
    def making_way_for(self, job: Job, alone: bool) -> Iterator[None]:
        """A preparation goes on if a job is waiting for that very chat."""
        try:
            with self._changed:
                self._jobs.append(job)
                if (running := self._running) and all(each.chat_key != running.chat_key for each in self._jobs):
                    running.job.cancel()
                self._changed.wait_for(lambda: not (alone and self._running))
            yield
        finally:
            with self._changed:
                self._jobs = [each for each in self._jobs if each is not job]
                self._changed.notify_all()

    def _next(self) -> Preparation | None:
        with self._changed:
            while not self._is_closed:
                self._waiting = [each for each in self._waiting if not each.is_cancelled]
                if not self._waiting or self._jobs:
                    self._changed.wait()
                elif (early := self._waiting[0].due - monotonic()) > 0:
                    self._changed.wait(early)
                else:
                    self._running = self._waiting.pop(0)
                    self._running.job = Job()
                    return self._running
        return None

    def _run(self) -> None:
        while preparation := self._next():
            with suppress(Exception):  # a question would meet the same error, and report it
                if not preparation.is_cancelled:
                    preparation.work(preparation.job)
                    preparation.is_ready = True
            with self._changed:
                if preparation.job.stop.is_set() and not preparation.is_ready:
                    preparation.job = Job()
                    self._waiting.insert(0, preparation)
                else:
                    preparation.ended.set()
                self._running = preparation = None
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            if self._running:
                self._running.cancel()
            self._changed.notify_all()
        self._thread.join()
