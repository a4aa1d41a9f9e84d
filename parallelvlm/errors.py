"""The errors that a caller can do something about. Each message is one line."""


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
