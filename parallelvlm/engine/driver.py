"""The engine has no thread of its own. Of the callers that are waiting for something, one steps it for them all.

A thread of its own would be a second team of OpenMP threads, which costs a lone caller a tenth of its speed.
"""

import threading
from collections.abc import Callable


class Driver:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_taken = False

    def run(self, step: Callable[[], None], until: Callable[[], bool]) -> None:
        """Returns once `until` holds. Meanwhile this thread calls `step`, unless another is doing so."""
        with self._changed:
            self._changed.wait_for(lambda: until() or not self._is_taken)
            if until():
                return
            self._is_taken = True
        try:
            while not until():
                step()
                with self._changed:
                    self._changed.notify_all()
        finally:
            self._leave()

    def run_if_free(self, work: Callable[[], None]) -> None:
        """It never waits for another thread's step, so a finalizer may call it."""
        with self._changed:
            if self._is_taken:
                return
            self._is_taken = True
        try:
            work()
        finally:
            self._leave()

    def _leave(self) -> None:
        with self._changed:
            self._is_taken = False
            self._changed.notify_all()
