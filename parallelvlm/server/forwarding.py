"""Gives a request's warnings to its client. Python's own ways to catch them hold for all threads at once."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

USUAL = ("the model's context leaves room", "no effect without do_sample")  # an OpenAI reply shows these
_listener: ContextVar[Callable[[str], object] | None] = ContextVar("listener", default=None)


@contextmanager
def forwarded_warnings(listener: Callable[[str], object]) -> Iterator[None]:
    """Those of this thread, while `routing_warnings` holds."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def routing_warnings() -> Iterator[None]:
    """A warning that no client listens for goes to the log, once."""
    log = lru_cache(1024)(warnings.showwarning)

    def show(message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any) -> None:
        if (listener := _listener.get()) and category is UserWarning:
            listener(str(message))
        elif not any(usual in str(message) for usual in USUAL):
            log(str(message), category, filename, lineno)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", category=UserWarning, module="parallelvlm")
        warnings.showwarning = show
        yield
