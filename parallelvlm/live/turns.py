"""The cameras of one model take turns. Each chooses its frame when its turn comes, so that frame is the newest."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from parallelvlm.errors import Cancelled

POLL_SECONDS = 0.1


class Turns:
    """A lock that is granted in order of arrival."""

    def __init__(self) -> None:
        self._line: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def turn(self, stop: threading.Event) -> Iterator[None]:
        ticket = object()
        try:
            with self._changed:
                self._line.append(ticket)
                while not self._changed.wait_for(lambda: self._line[0] is ticket, POLL_SECONDS):
                    if stop.is_set():
                        raise Cancelled("the watch has been closed")
            yield
        finally:
            with self._changed:
                if ticket in self._line:
                    self._line.remove(ticket)
                self._changed.notify_all()


_of_models: WeakKeyDictionary[object, Turns] = WeakKeyDictionary()


def turns_at(model: object) -> Turns:
    return _of_models.setdefault(model, Turns())
