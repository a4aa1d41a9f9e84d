"""How far a shape is from the truth."""

import math
from collections.abc import Sequence
from statistics import fmean

from parallelvlm.locating.shapes import Point


def iou(box: Sequence[Point], truth: Sequence[Point]) -> float:
    """The area that two boxes share, over the area that they cover."""

    def area(low: Sequence[float], high: Sequence[float]) -> float:
        return math.prod(max(0.0, far - near) for near, far in zip(low, high, strict=True))

    shared = area(list(map(max, box[0], truth[0])), list(map(min, box[1], truth[1])))
    return shared and shared / (area(*box) + area(*truth) - shared)


def distance(points: Sequence[Point], truth: Sequence[Point]) -> float:
    """The mean distance from each point to its own in the truth."""
    return fmean(math.dist(*pair) for pair in zip(points, truth, strict=True))
