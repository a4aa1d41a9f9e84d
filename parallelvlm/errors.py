"""The errors that a caller can do something about. Each message is one line."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

# PyTorch, safetensors and Python's threads say it only in words.
NO_MEMORY = re.compile(r"out of memory|can(?:'t|not) allocate memory|bad_alloc|can't start new thread", re.IGNORECASE)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Control characters, line separators, marks that reorder text, and the bytes of a name that is not UTF-8.
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# An address, also once a Path has made one slash of its two. A password may have a slash or an @ in it.
ADDRESS = re.compile(r"(?<![\w/.+-])([a-z][a-z0-9+.-]{1,15}:/{1,2})(\S*@)?([^\s?]*)(\?[^\s'\"]+)?", re.IGNORECASE)
LONGEST_QUOTE = 400  # characters of another library's message


class ParallelVLMError(Exception):
    """A request that cannot be served as it stands."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*(without_secrets(part) if isinstance(part, str) else part for part in parts))


class OptionError(ParallelVLMError, ValueError):
    """An argument is unknown, of the wrong type or out of range."""


class PromptTooLong(OptionError):
    """A prompt does not fit the model's context."""


class VideoError(ParallelVLMError):
    """A video cannot be read."""


class Cancelled(ParallelVLMError):
    """An `on_progress` callback stopped the work."""


def without_secrets(text: str) -> str:
    """An address may have a password before its host, and a key in its query. Messages end up in logs."""
    return ADDRESS.sub(lambda url: url[1] + "***@" * bool(url[2]) + url[3] + "?***" * bool(url[4]), text)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and then each one that it was raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _lines(error: BaseException) -> list[str]:
    """A message that is empty, or is only a heading, goes on with that of its cause."""
    lines: list[str] = []
    for each in causes(error):
        own = [line.strip() for line in str(each).splitlines() if line.strip()]
        lines += own or [type(each).__name__ + ":" * (each.__cause__ is not None)]
        if not lines[-1].endswith(":"):
            break
    return lines


def first_line(error: BaseException) -> str:
    """Another library's whole message as one line. A long one loses its middle, since the cause may come last."""
    *lines, last = _lines(error)
    text = " ".join([*(line if line[-1] in ".,:;!?" else f"{line};" for line in lines), last])
    if len(text) <= LONGEST_QUOTE:
        return text
    end = " ... " + text[-LONGEST_QUOTE // 3 :]
    return text[: LONGEST_QUOTE - len(end)] + end


def printable(text: object) -> str:
    """The text with escapes in place of control characters. A file's name may hold them, and a terminal would obey."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:  # its text may hold a file's name
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | OSError) and bool(NO_MEMORY.search(str(error)))
    )


def error_number(error: BaseException) -> int | None:
    """Libraries that are written in Rust have it only in their message."""
    in_words = re.search(r"\(os error (\d+)\)", str(error))
    return int(in_words[1]) if in_words else getattr(error, "errno", None)


def is_disk_full(error: BaseException) -> bool:
    """Whether the disk is full, even if another library has wrapped the system's error in one of its own."""
    return any(error_number(each) in NO_ROOM for each in causes(error))


def system_reason(error: BaseException) -> str:
    """The system's words for an error, if it came from the system."""
    number = error_number(error)
    return os.strerror(number).lower() if number and number > 0 else first_line(error)


@contextmanager
def memory_advice(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise ParallelVLMError(f"out of memory while {doing}; {remedy}") from error
        raise
