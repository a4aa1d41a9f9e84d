"""How much two small pictures of one video differ, apart from its noise and from a clock or a speaker at its edge."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from parallelvlm.video.sequence import Picture

PIXELS = 256 * 144  # of the pictures. Scaling down to this averages noise away, and leaves a changed word visible
LEAST_LEVEL, MOST_LEVEL = 20, 48  # of 255: a pixel has changed if a colour moves by more than the video's level
NOISE_MARGIN = 9  # times the median difference, which for Gaussian noise is six standard deviations
FEWEST_PIXELS = 4  # at twice the level, or more that pass it by less. An encoder's stray blocks stay under that
MIDDLE = 0.3  # the middle of the picture begins this far from each edge
RESTLESS_SHARE, RESTLESS_STEPS = 0.2, 3  # a pixel is restless if it changes this often while the middle does not
INSET_SHARE = 0.5  # of those steps, in which an inset changes somewhere. A title or a caption changes less often
LARGEST_INSET = 0.25  # of the picture's area
REACH = 0.025  # of the picture's longer side: changes this near to an inset belong to it
LINE_HEIGHT = 0.06  # of that side: an inset no higher than this is a line of text
LINE_REACH = 4  # times its height, since the minutes of a clock are seldom seen to change
CLOCK_BAND = 0.15  # of the height, at the top and at the bottom: where a camera writes its clock
CELL, FAINT_SHARE = 8, 0.4  # the mean of a square of this side has little noise, so this share of the level counts

Mask = NDArray[np.bool_]


class Box(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def around(cls, mask: Mask, within: "Box") -> "Box":
        rows, columns = np.nonzero(mask[within.slices])
        rows, columns = rows + within.top, columns + within.left
        return cls(int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1)

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def padded(self, down: int, across: int) -> "Box":
        return Box(max(self.top - down, 0), max(self.left - across, 0), self.bottom + down, self.right + across)


def _distance(one: Picture, other: Picture) -> NDArray[np.uint8]:
    """For each pixel, the largest difference in any colour."""
    red, green, blue = (np.maximum(one, other) - np.minimum(one, other)).transpose(2, 0, 1)
    return np.asarray(np.maximum(np.maximum(red, green), blue))


class Difference:
    def __init__(self, steps: Sequence[tuple[Picture, Picture]], only_clocks: bool = False) -> None:
        """`steps` are pairs of pictures about a second apart, from all over the video.

        With `only_clocks`, the one kind of inset is a line of text at the top or the bottom.
        """
        noise = np.quantile([np.median(np.abs(one[::4].astype(np.int16) - other[::4])) for one, other in steps], 0.25)
        self._level = np.clip(NOISE_MARGIN * noise, LEAST_LEVEL, MOST_LEVEL)
        self._watched = ~_insets(np.stack([_distance(*step) > self._level for step in steps]), only_clocks)

    def __call__(self, one: Picture, other: Picture) -> float:
        """The share of the picture that has changed. It is 0 if they show the same."""
        distance = _distance(one, other)
        excess = distance[(distance > self._level) & self._watched] - self._level
        return float(len(excess) / distance.size) if excess.sum() >= FEWEST_PIXELS * self._level else 0.0

    def is_faint_change(self, one: Picture, other: Picture) -> bool:
        """Whether a whole cell has shifted by less than the level, as when someone crosses a dark scene."""
        shift = (one.astype(np.int16) - other) * self._watched[..., None]
        down, across = (max(side // CELL, 1) for side in self._watched.shape)
        cells = shift[: down * CELL, : across * CELL]
        means = cells.reshape(down, len(cells) // down, across, -1, 3).mean((1, 3))
        return bool(np.abs(means).max() > FAINT_SHARE * self._level)


def _insets(changed: Mask, only_clocks: bool) -> Mask:
    """The boxes at the edge that keep changing while the middle stands still. `changed` is [steps, height, width]."""
    _, height, width = changed.shape
    top, left = int(MIDDLE * height), int(MIDDLE * width)
    in_middle = changed[:, top : height - top, left : width - left].sum((1, 2))
    counts = (calm := changed[in_middle < FEWEST_PIXELS]).sum(0)
    restless = counts >= max(RESTLESS_SHARE * len(calm), RESTLESS_STEPS)
    side = max(height, width)
    reach = max(round(REACH * side), 1)

    insets = np.zeros((height, width), bool)
    while restless.any():
        row, column = map(int, np.argwhere(restless)[0])
        box = _grown(Box(row, column, row + 1, column + 1), counts > 0, reach)
        restless[box.slices] = False
        keeps_changing = calm[(slice(None), *box.slices)].any((1, 2)).mean() > INSET_SHARE
        if keeps_changing and restless[box.slices].size <= LARGEST_INSET * height * width:
            rows = box.bottom - box.top
            is_line = rows <= LINE_HEIGHT * side
            is_clock = is_line and min(box.bottom, height - box.top) <= CLOCK_BAND * height
            margin = (1, LINE_REACH * rows) if is_line else (reach, reach)
            insets[box.padded(*margin).slices] |= is_clock or not only_clocks
    return insets


def _grown(box: Box, mask: Mask, reach: int) -> Box:
    """Until nothing more of the mask is within reach of it."""
    while (larger := Box.around(mask, box.padded(reach, reach))) != box:
        box = larger
    return box
