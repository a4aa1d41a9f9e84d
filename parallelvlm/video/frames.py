"""Decoded frames, and which to take of many."""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from parallelvlm.errors import VideoError, first_line
from parallelvlm.options import FrameOptions
from parallelvlm.video.cancelling import check_cancelled
from parallelvlm.video.limits import Size, check_frame, check_kept, fitted
from parallelvlm.video.rgb import as_shown

DEFAULT_FRAMES = 8
SLACK = 1e-6  # seconds: times that differ by rounding alone are the same time
RATE_DENOMINATOR = 10**6
Rule = Callable[[int, Fraction], Sequence[int]]  # a model's: from a video's frame count and rate, which frames to take


@dataclass(frozen=True, init=False, eq=False)
class Video:
    """Upright RGB frames, uint8 [T, H, W, 3], with their times in seconds from the start.

    Without `timestamps` the frames are a second apart. Without `duration` the last frame is shown
    for as long as the others are on average.
    """

    frames: NDArray[np.uint8]
    timestamps: list[float]
    duration: float

    def __init__(self, frames: Any, timestamps: Sequence[float] | None = None, duration: float | None = None) -> None:
        try:
            if isinstance(frames, list | tuple):
                frames = [_given_picture(frame) if isinstance(frame, Image.Image) else frame for frame in frames]
            pixels = np.asarray(frames)
            times = np.arange(len(pixels), dtype=float) if timestamps is None else np.asarray(timestamps, float)
            length = None if duration is None else float(duration)
        except (TypeError, ValueError) as error:
            raise VideoError("a Video takes frames of one size, and timestamps and a duration in seconds") from error
        check_layout(pixels.dtype, pixels.shape, "frames")
        if times.shape != (len(pixels),):
            raise VideoError(f"{len(pixels)} frames need as many timestamps; got {times.size}")
        if not np.isfinite(times).all() or times[0] < 0 or (np.diff(times) < 0).any():
            raise VideoError("timestamps must be seconds from the start, in order")
        if length is None:
            length = float(times[-1]) + mean_gap(times.tolist())
        if not times[-1] <= length < np.inf:
            raise VideoError(f"the duration ({length}) must reach the last timestamp ({times[-1]})")
        for name, value in (("frames", pixels), ("timestamps", times.tolist()), ("duration", length)):
            object.__setattr__(self, name, value)

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def size(self) -> Size:
        """Height and width."""
        return self.frames.shape[1], self.frames.shape[2]

    def __repr__(self) -> str:
        count, height, width, _ = self.frames.shape
        return f"Video({count} frames of {width}x{height}, {self.duration:.2f} s)"


def check_layout(dtype: np.dtype[Any], shape: tuple[int, ...], name: str) -> None:
    if dtype != np.uint8 or len(shape) != 4 or shape[3] != 3 or min(shape) < 1:
        raise VideoError(f"{name} must be uint8 [T, H, W, 3]; got {dtype} {list(shape)}")


def _given_picture(picture: Image.Image) -> NDArray[np.uint8]:
    name = repr(getattr(picture, "filename", "") or "a picture")
    check_frame(name, (picture.height, picture.width))
    try:
        return as_shown(picture)
    except OSError as error:  # Pillow decodes a file only now
        raise VideoError(f"{name} is damaged: {first_line(error)}") from error


def mean_gap(timestamps: Sequence[float]) -> float:
    """Seconds from one frame to the next; 1 if there is no telling."""
    return (timestamps[-1] - timestamps[0]) / max(len(timestamps) - 1, 1) or 1.0


def fingerprint(video: Video) -> tuple[object, ...]:
    digest = hashlib.sha256()
    for picture in video.frames:
        digest.update(np.ascontiguousarray(picture).data)
    return digest.digest(), video.frames.shape, tuple(video.timestamps), video.duration


def within(times: NDArray[np.float64], options: FrameOptions, duration: float = 0) -> NDArray[np.intp]:
    """The frames from `start` to `end`; if that is all inside a pause, the one that is on screen.

    The last frame stays on screen until `duration`.
    """
    options.check_one_count()
    start, end = options.time_range
    is_past_the_end = start > times[-1] + SLACK and start > duration - SLACK
    if is_past_the_end or end < times[0] - SLACK:
        where = f"after {start:g} s" if options.end is None else f"between {start:g} s and {end:g} s"
        raise VideoError(f"there is no frame {where}; the last one is at {times[-1]:.2f} s")
    first, last = times.searchsorted(start - SLACK), times.searchsorted(end + SLACK, "right")
    return np.arange(min(first, last - 1), last)


def sample(
    times: NDArray[np.float64], options: FrameOptions, duration: float = 0, rule: Rule | None = None
) -> list[int]:
    """The frames nearest to evenly spaced times, none of them twice. If the options give no count, `rule` chooses."""
    inside = within(times, options, duration)
    if rule and not options.sets_count:
        return _by_rule(times, inside, duration, rule)
    shown = times[inside] - times[inside[0]]
    borders, count = (shown[1:] + shown[:-1]) / 2, options.num_frames or DEFAULT_FRAMES
    if options.fps:  # those between whose borders a beat falls
        beats = np.floor(np.append(borders, shown[-1] + SLACK) * min(options.fps, 1 / SLACK))
        chosen = np.flatnonzero(np.diff(beats, prepend=-1)).tolist()
    elif count >= len(shown):
        chosen = list(range(len(shown)))
    elif count == 1:
        chosen = [int(borders.searchsorted(shown[-1] / 2))]
    else:
        even = nearest(shown, np.linspace(0, shown[-1], count)[:-1])
        chosen = _filled(shown, sorted({*even, len(shown) - 1}), count)
    return [int(index) for index in inside[chosen]]


def nearest(times: NDArray[np.float64], wanted: Sequence[float] | NDArray[np.float64]) -> list[int]:
    """The frame for each of the wanted times."""
    return list(((times[1:] + times[:-1]) / 2).searchsorted(wanted).tolist())


def _by_rule(times: NDArray[np.float64], inside: NDArray[np.intp], duration: float, rule: Rule) -> list[int]:
    """The rule takes the stretch for a whole video, at its average frame rate."""
    after = inside[-1] + 1
    seconds = (times[after] if after < len(times) else duration) - times[inside[0]]
    # Rules round down, so a rate that is off in its last bit would cost a frame.
    rate = Fraction(len(inside) / max(seconds, SLACK)).limit_denominator(RATE_DENOMINATOR)
    return [int(index) for index in inside[np.unique(rule(len(inside), rate))]]


def _filled(times: NDArray[np.float64], chosen: list[int], count: int) -> list[int]:
    """In a pause, several times share a frame. Each pick left over goes to the frame farthest from any taken."""
    gaps: list[tuple[float, int, int, int]] = []

    def offer(left: int, right: int) -> None:
        if right - left > 1:
            room = np.minimum(times[left + 1 : right] - times[left], times[right] - times[left + 1 : right])
            heapq.heappush(gaps, (-float(room.max()), left, left + 1 + int(room.argmax()), right))

    for pair in pairwise(chosen) if len(chosen) < count else ():
        offer(*pair)
    while len(chosen) < count:
        _, left, middle, right = heapq.heappop(gaps)
        chosen.append(middle)
        offer(left, middle)
        offer(middle, right)
    return sorted(chosen)


def scaled(picture: NDArray[np.uint8], size: Size) -> NDArray[np.uint8]:
    if picture.shape[:2] == size:
        return picture
    return np.asarray(Image.fromarray(picture).resize((size[1], size[0]), Image.Resampling.BICUBIC))


def subsample(video: Video, options: FrameOptions) -> Video:
    """A video that is already decoded is used whole, unless the options ask for less."""
    times, size = np.asarray(video.timestamps), fitted(video.size, options.max_pixels)
    chosen = sample(times, options) if options.sets_count else within(times, options).tolist()
    check_kept(len(chosen), size)
    if len(chosen) == len(video) and size == video.size:
        return video
    frames = stacked((scaled(video.frames[index], size) for index in chosen), len(chosen), size)
    return Video(frames, times[chosen].tolist(), video.duration)


def stacked(pictures: Iterable[NDArray[np.uint8]], count: int, size: Size) -> NDArray[np.uint8]:
    """The pictures as one array, with no second copy of them all on the way."""
    frames = np.empty((count, *size, 3), np.uint8)
    for number, picture in enumerate(pictures):
        check_cancelled()
        frames[number] = picture
    return frames
