"""The errors that a caller can do something about. Each message is one line."""

from collections.abc import Iterator
from contextlib import contextmanager


class ParallelVLMError(Exception):
    """A request that cannot be served as it stands."""


class OptionError(ParallelVLMError, ValueError):
    """An argument is unknown, of the wrong type or out of range."""


class VideoError(ParallelVLMError):
    """A video cannot be read."""


class Cancelled(ParallelVLMError):
    """An `on_progress` callback stopped the work."""


def first_line(error: BaseException) -> str:
    """Another library's message, cut to fit in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def memory_advice(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:  # PyTorch raises the second, on any device
        words = ("out of memory", "can't allocate memory", "can't start new thread")
        if isinstance(error, MemoryError) or any(each in str(error) for each in words):
            raise ParallelVLMError(f"out of memory while {doing}; {remedy}") from error
        raise
