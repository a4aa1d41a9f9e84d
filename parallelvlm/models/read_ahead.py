"""Reads on a thread, one batch ahead of whoever takes the results.

An executor and its futures have locks that Ctrl-C can leave held, so the two threads share only simple queues.
"""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Generic, TypeVar

from parallelvlm.video.cancelling import cancelled_by

STOP_SECONDS = 0.05  # a read that takes longer to stop, as on a stalled disk, is left to end by itself
Result = TypeVar("Result")


class ReadAhead(Generic[Result]):
    def __init__(self, reads: Sequence[Callable[[], Result]]) -> None:
        self._results: SimpleQueue[Result | BaseException] = SimpleQueue()
        self._may_go_on: SimpleQueue[bool] = SimpleQueue()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(reads,), name="parallelvlm-reader", daemon=True)

    def _run(self, reads: Sequence[Callable[[], Result]]) -> None:
        try:
            with cancelled_by(self._stop):
                for read in reads:
                    self._results.put(read())
                    if not self._may_go_on.get():
                        break
        except BaseException as error:
            self._results.put(error)

    def start(self) -> None:
        self._thread.start()

    @property
    def is_ready(self) -> bool:
        """Whether `take` would not have to wait."""
        return not self._results.empty()

    def take(self) -> Result:
        """The next read's result or error. The read after it then begins."""
        if isinstance(result := self._results.get(), BaseException):
            raise result
        self._may_go_on.put(True)
        return result

    def close(self) -> None:
        """Cancels the read that is under way."""
        self._may_go_on.put(False)
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(STOP_SECONDS)
