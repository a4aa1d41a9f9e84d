"""Decoded frames, and which to take of many."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from parallelvlm.errors import VideoError
from parallelvlm.options import FrameOptions
from parallelvlm.video.limits import Size, check_kept, fitted

DEFAULT_FRAMES = 8
SLACK = 1e-6  # seconds: times that differ by rounding alone are the same time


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
            pixels = np.asarray(frames)
            times = np.arange(len(pixels), dtype=float) if timestamps is None else np.asarray(timestamps, float)
            length = None if duration is None else float(duration)
        except (TypeError, ValueError) as error:
            raise VideoError("a Video takes frames of one size, and timestamps and a duration in seconds") from error
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3 or not pixels.size:
            raise VideoError(f"frames must be uint8 [T, H, W, 3]; got {pixels.dtype} {list(pixels.shape)}")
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


def mean_gap(timestamps: Sequence[float]) -> float:
    """Seconds from one frame to the next; 1 if there is no telling."""
    return (timestamps[-1] - timestamps[0]) / max(len(timestamps) - 1, 1) or 1.0


def fingerprint(video: Video) -> tuple[object, ...]:
    digest = hashlib.sha256(np.ascontiguousarray(video.frames).data).digest()
    return digest, video.frames.shape, tuple(video.timestamps), video.duration


def within(times: NDArray[np.float64], options: FrameOptions) -> NDArray[np.intp]:
    start, end = options.span
    inside = np.flatnonzero((times >= start - SLACK) & (times <= end + SLACK))
    if not len(inside):
        where = f"after {start:g} s" if options.end is None else f"between {start:g} s and {end:g} s"
        raise VideoError(f"there is no frame {where}; the last one is at {times[-1]:.2f} s")
    return inside


def sample(times: NDArray[np.float64], options: FrameOptions) -> list[int]:
    """The frames nearest to evenly spaced times, none of them twice."""
    inside = within(times, options)
    shown = times[inside]
    span = shown[-1] - shown[0]
    count = int(
        min(len(shown), (span + SLACK) * options.fps + 1 if options.fps else options.num_frames or DEFAULT_FRAMES)
    )
    if options.fps:
        wanted = shown[0] + np.arange(count) / options.fps
    else:
        wanted = np.linspace(shown[0], shown[-1], count) if count > 1 else np.array([shown[0] + span / 2])
    nearest = np.searchsorted((shown[1:] + shown[:-1]) / 2, wanted)
    # Where frames are sparse, neighbours would share one: push them apart, forward and then back from the end.
    steps = np.arange(count)
    spread = np.minimum(np.maximum.accumulate(nearest - steps), len(shown) - count) + steps
    return [int(index) for index in inside[spread]]


def scaled(picture: NDArray[np.uint8], size: Size) -> NDArray[np.uint8]:
    if picture.shape[:2] == size:
        return picture
    return np.asarray(Image.fromarray(picture).resize((size[1], size[0]), Image.Resampling.BICUBIC))


def subsample(video: Video, options: FrameOptions) -> Video:
    """A video that is already decoded is used whole, unless the options ask for less."""
    times, size = np.asarray(video.timestamps), fitted(video.size, options.max_pixels)
    chosen = sample(times, options) if options.num_frames or options.fps else within(times, options).tolist()
    check_kept(len(chosen), size)
    if len(chosen) == len(video) and size == video.size:
        return video
    return Video([scaled(video.frames[index], size) for index in chosen], times[chosen].tolist(), video.duration)
