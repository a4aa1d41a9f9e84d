"""Lets the engine put a vision tower aside between its layers. On a CPU, a single frame can take over a second.

The tower runs the model's own `forward`, which cannot yield. So it gets a thread, and the two threads take turns.
"""

import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import TypeVar

from parallelvlm.errors import Cancelled

Result = TypeVar("Result")
_thread = threading.local()


def pause(*_: object) -> None:
    """A forward pre-hook. It does nothing outside `with_pauses`."""
    if hand_back := getattr(_thread, "hand_back", None):
        hand_back()


def with_pauses(function: Callable[[], Result]) -> Generator[None, None, Result]:
    """Runs `function`, and yields each time that it calls `pause`. Closing the generator stops it there."""
    has_paused, may_resume = SimpleQueue[bool](), SimpleQueue[bool]()
    outcome: SimpleQueue[Result | BaseException] = SimpleQueue()

    def hand_back() -> None:
        has_paused.put(True)
        if not may_resume.get():
            raise Cancelled("the request has ended")

    def run() -> None:
        _thread.hand_back = hand_back
        try:
            outcome.put(function())
        except BaseException as error:
            outcome.put(error)
        finally:
            has_paused.put(False)

    # Not an executor, whose locks Ctrl-C can leave held.
    thread = threading.Thread(target=run, name="parallelvlm-tower", daemon=True)
    try:
        thread.start()
        while has_paused.get():
            yield
            may_resume.put(True)
    finally:
        may_resume.put(False)
        if thread.is_alive():
            thread.join()
    if isinstance(result := outcome.get(), BaseException):
        raise result
    return result
