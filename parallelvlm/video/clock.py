"""Tells a recording's pauses, which are kept, from faults of its clock, which would stretch it."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# FFmpeg's own bounds on a step from one frame to the next. In a broadcast format the clock may jump at any time.
BROADCAST_STEP_SECONDS, FILE_STEP_SECONDS = 10, 30 * 3600
REORDERED_FRAMES = 32  # no codec stores a frame further than this from where it is shown
LONE_FRAME_SECONDS = 600  # a first or last frame may be this far from the rest, as after a still screen
Ticks = NDArray[np.int64]


class Clock(NamedTuple):
    tick_seconds: Fraction
    broadcast: bool

    def _steps(self, ticks: Ticks) -> NDArray[np.float64]:
        return np.diff(ticks.astype(float)) * float(self.tick_seconds)

    def _too_long(self, usual_step: float) -> float:
        return max(BROADCAST_STEP_SECONDS if self.broadcast else FILE_STEP_SECONDS, REORDERED_FRAMES * usual_step)

    def is_doubtful(self, stored: Ticks) -> bool:
        """From the packets' ticks in the order stored, where B-frames around a pause look like a jump and its end."""
        if len(stored) < 4:
            return False
        order = stored.argsort(kind="stable")
        steps = self._steps(stored[order])
        displaced = np.abs(order - np.arange(len(order))).max() > REORDERED_FRAMES
        lone_end = max(steps[0], steps[-1]) > steps[1:-1].sum() + 1
        return bool(displaced or lone_end or steps.max() > self._too_long(float(np.median(steps))))

    def mended(self, ticks: Ticks, restarts: NDArray[np.bool_]) -> tuple[Ticks, bool]:
        """Frames' ticks in the order shown, with each jump cut to a usual step, and whether one of those led forward.

        `restarts` marks the frames at which any step back is a jump, however small.
        """
        steps = self._steps(ticks)
        if not (steps > 0).any():
            return ticks, False
        usual = float(np.quantile(steps[steps > 0], 0.5, method="lower"))
        slack = max(1, 4 * usual)
        back = (steps < -slack) | (restarts[1:] & (steps < 0))
        forward = steps > self._too_long(usual)
        long = np.flatnonzero(steps > slack)
        for step in np.unique(steps[steps < -slack]):  # stray times leave the line, and come back by as much
            forward[long[np.abs(steps[long] + step) < slack]] = True
        for end in (0, -1) if len(steps) > 2 else ():
            forward[end] |= steps[end] > max(LONE_FRAME_SECONDS, 10 * np.abs(steps[1:-1]).sum())
        mended = np.where(back | forward, round(usual / self.tick_seconds), np.diff(ticks))
        return np.concatenate([[0], mended.cumsum()]), bool(forward.any())

    def is_constant(self, ticks: Ticks, rate: Fraction) -> bool:
        """Whether frame n is at n / `rate`, but for rounding to a tick, or to the milliseconds of an earlier file."""
        elapsed = (ticks.astype(float) - float(ticks[0])) * float(self.tick_seconds)
        rounding = min(max(self.tick_seconds, 0.001), 0.4 / rate)
        return bool(np.abs(elapsed - np.arange(len(ticks)) / float(rate)).max() <= rounding)
