"""Lets the engine put a vision tower aside between its layers. On a CPU, a single frame can take over a second.

The tower runs the model's own `forward`, which cannot yield. So it gets a thread, and the two threads take turns.
"""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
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

    def hand_back() -> None:
        has_paused.put(True)
        if not may_resume.get():
            raise Cancelled("the request has ended")

    def run() -> Result:
        _thread.hand_back = hand_back
        try:
            return function()
        finally:
            has_paused.put(False)

    with ThreadPoolExecutor(1, "parallelvlm-tower") as thread:
        try:
            job = thread.submit(run)
            while has_paused.get():
                yield
                may_resume.put(True)
        finally:
            may_resume.put(False)
        return job.result()
