"""From a decoded frame to the picture that a player would show."""

from fractions import Fraction

import av
import numpy as np
from av.sidedata.sidedata import Type as SideData
from numpy.typing import NDArray


class Painter:
    """Converts every frame of a stream to upright RGB, at the size and orientation of the first."""

    def __init__(self, first: av.VideoFrame, pixel_aspect: Fraction | None) -> None:
        self._width, self._height = max(1, round(first.width * (pixel_aspect or 1))), first.height
        # The display matrix takes a stored pixel (x, y) to (a x + c y, b x + d y).
        matrix = first.side_data.get(SideData.DISPLAYMATRIX)
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._transposed = abs(b) > abs(a)
        across, down = (c, b) if self._transposed else (a, d)
        self._steps = (-1 if down < 0 else 1, -1 if across < 0 else 1)
        self.size = (self._width, self._height) if self._transposed else (self._height, self._width)

    def __call__(self, frame: av.VideoFrame) -> NDArray[np.uint8]:
        picture = frame.reformat(self._width, self._height, "rgb24", interpolation="BICUBIC").to_ndarray()
        if self._transposed:
            picture = picture.transpose(1, 0, 2)
        return np.ascontiguousarray(picture[:: self._steps[0], :: self._steps[1]], np.uint8)
