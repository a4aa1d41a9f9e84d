"""The options of `watch`."""

from dataclasses import dataclass

from parallelvlm.errors import OptionError
from parallelvlm.options import PromptKeywords
from parallelvlm.options.declaring import ON_OR_OFF, Kind, Options, check_text, integer, number, option

MAX_WINDOW = 256
MAX_FPS = 1000
MAX_QUESTIONS, MAX_QUESTION_LENGTH = 32, 2000  # standing ones in one call, and the characters of each


@dataclass(frozen=True)
class WatchOptions(Options):
    """Which frames of a live source the model sees."""

    fps: float = option(number(MAX_FPS), "frames a second to sample", default=1.0)
    window: int = option(integer(1, MAX_WINDOW), "how many of the newest frames the model sees", default=4)
    max_pixels: int = option(integer(1), "scale larger frames down to this many", default=1280 * 720)
    reuse_static: bool = option(ON_OR_OFF, "a frame that shows no change repeats the one before it", default=True)
    verify_tls: bool = option(ON_OR_OFF, "check the certificate of an https or rtsps address", default=True)
    name: str | None = option(Kind(check_text))


class WatchKeywords(PromptKeywords, total=False):
    fps: float
    window: int
    max_pixels: int
    reuse_static: bool
    verify_tls: bool
    name: str | None


@dataclass(frozen=True)
class EventOptions(Options):
    threshold: float = option(number(1), "an event starts when the probability of yes reaches this", default=0.6)
    end_threshold: float | None = option(number(1), "and ends when it falls below this (default: from --threshold)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold == 1:
            raise OptionError("threshold must be below 1, which no probability reaches")
        if (self.end_threshold or 0) > self.threshold:
            raise OptionError(f"end_threshold ({self.end_threshold}) must not be above threshold ({self.threshold})")
