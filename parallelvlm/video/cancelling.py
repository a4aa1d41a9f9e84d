"""Stops a read from another thread. Reaching one frame can take minutes in a file that cannot seek."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from parallelvlm.errors import Cancelled

_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


@contextmanager
def cancelled_by(stop: threading.Event) -> Iterator[None]:
    """Once `stop` is set, whatever this thread reads raises `Cancelled` at its next packet or picture."""
    token = _stop.set(stop)
    try:
        yield
    finally:
        _stop.reset(token)


def check_cancelled() -> None:
    if (stop := _stop.get()) and stop.is_set():
        raise Cancelled("cancelled while reading")
