"""The values of the page's controls. A value that is out of range is refused under its label, and never changed."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from parallelvlm.errors import OptionError
from parallelvlm.options import FrameOptions

AUTO, OFF, EVEN = "auto", "off", "even"
MAX_TEMPERATURE = 2
MAX_SEED = 2**64 - 1
OF_CHAT = ("num_frames", "start", "end", "select", "speech", "subtitles", "drafter", "keep_ratio", "precision")


class Settings(NamedTuple):
    num_frames: int | None  # None takes the model's own
    start: str | None
    end: str | None
    drafter: str
    keep_ratio: float
    max_new_tokens: int
    temperature: float
    seed: str | None
    precision: str = "exact"
    select: str = AUTO  # or EVEN
    speech: str = AUTO  # or OFF
    subtitles: str | None = None  # the path of an upload

    @classmethod
    def typed(cls, frames: str | None, *others: Any) -> "Settings":
        """The settings as the controls give them, where the number of frames is text."""
        return cls(None if (frames or "").strip().lower() == AUTO else _whole(frames), *others)

    @property
    def frames(self) -> dict[str, Any]:
        start, end = ((time or "").strip() or None for time in (self.start, self.end))
        select = EVEN if self.select == EVEN else None
        return {"num_frames": self.num_frames, "start": start, "end": end, "select": select}

    @property
    def time_range(self) -> tuple[float, float]:
        return FrameOptions(**self.frames).time_range

    @property
    def of_chat(self) -> Hashable:
        """If any of these changes, the video is encoded again."""
        values = self._asdict() | self.frames
        return tuple(values[name] for name in OF_CHAT)

    @property
    def generation(self) -> dict[str, Any]:
        sampling = {"temperature": self.temperature, "seed": _whole(self.seed)}
        return {"max_new_tokens": self.max_new_tokens, "do_sample": bool(self.temperature), **sampling}

    def check(self, max_frames: int, max_new_tokens: int) -> None:
        if self.num_frames is not None:
            _check_number("Frames", self.num_frames, 1, max_frames, whole=True)
        start, end = self.frames["start"], self.frames["end"]
        if _seconds("From", start or "0") >= (_seconds("To", end) if end else math.inf):
            raise OptionError(f"From ({start or '0:00'}) must come before To ({end}).")
        _check_number("Keep ratio", self.keep_ratio, 0, 1)
        _check_number("Length", self.max_new_tokens, 1, max_new_tokens, whole=True)
        _check_number("Temperature", self.temperature, 0, MAX_TEMPERATURE)
        if (seed := _whole(self.seed)) is not None:
            _check_number("Seed", seed, 0, MAX_SEED, whole=True)


def _whole(text: str | None) -> Any:
    """Returns None for an empty box. Text that is not a whole number is returned as it is, for `check` to refuse."""
    text = (text or "").strip()
    try:
        return int(text)
    except ValueError:
        return text or None


def _check_number(label: str, value: Any, low: int, high: int, whole: bool = False) -> None:
    if not (isinstance(value, int if whole else int | float) and low <= value <= high):
        given = "" if value is None else f", and not {value!r:.40}"
        raise OptionError(f"{label} must be a {'whole ' * whole}number from {low} to {high:,}{given}.")


def _seconds(label: str, time: str) -> float:
    try:
        return FrameOptions(start=time).time_range[0]
    except OptionError:
        raise OptionError(f"{label} must be seconds or a time such as 1:30, and not {time!r}.") from None
