"""The values of the page's controls."""

import math
from typing import Any, NamedTuple

from parallelvlm.errors import OptionError
from parallelvlm.options import FrameOptions


class Settings(NamedTuple):
    """As the controls give them."""

    num_frames: int
    start: str | None
    end: str | None
    drafter: str
    keep_ratio: float
    max_new_tokens: int
    temperature: float
    seed: str | None
    precision: str = "exact"

    @property
    def frames(self) -> dict[str, Any]:
        start, end = ((time or "").strip() or None for time in (self.start, self.end))
        return {"num_frames": self.num_frames, "start": start, "end": end}

    @property
    def generation(self) -> dict[str, Any]:
        seed = (self.seed or "").strip()
        sampling = {"temperature": self.temperature, "seed": int(seed) if seed.isdecimal() else seed or None}
        return {"max_new_tokens": self.max_new_tokens, "do_sample": bool(self.temperature), **sampling}

    def check_range(self) -> None:
        """As `FrameOptions` does, but under the names that the page gives the fields."""
        start, end = self.frames["start"], self.frames["end"]
        if _seconds("From", start or "0") >= (_seconds("To", end) if end else math.inf):
            raise OptionError(f"From ({start or '0:00'}) must come before To ({end}).")


def _seconds(label: str, time: str) -> float:
    try:
        return FrameOptions(start=time).span[0]
    except OptionError:
        raise OptionError(f"{label} must be seconds or a time such as 1:30, and not {time!r}.") from None
