"""Keeps Ctrl-C out of FFmpeg's callbacks. PyAV would drop it there, and FFmpeg would take it for damage."""

import _thread
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

RETRY_SECONDS = 0.001


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def interrupts_outside(file: object) -> Iterator[None]:
    """An interrupt that strikes in a method of `file` is sent again a moment later."""
    usual = signal.getsignal(signal.SIGINT)
    methods = {method.__code__ for method in vars(type(file)).values() if hasattr(method, "__code__")}

    def handle(number: int, frame: FrameType | None) -> None:
        if any(caller.f_code in methods for caller, _ in traceback.walk_stack(frame)):
            threading.Timer(RETRY_SECONDS, _thread.interrupt_main).start()
        elif callable(usual):
            usual(number, frame)

    try:
        if _is_main_thread() and callable(usual):
            signal.signal(signal.SIGINT, handle)
        yield
    finally:
        if _is_main_thread() and signal.getsignal(signal.SIGINT) is handle:
            signal.signal(signal.SIGINT, usual)
