"""From a decoded frame to the picture that a player would show."""

import copy
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from parallelvlm.video import hdr
from parallelvlm.video.crop import Crop
from parallelvlm.video.limits import fitted
from parallelvlm.video.rgb import as_rgb


def _display_matrix(frame: av.VideoFrame) -> list[int]:
    """a, b, c and d, where a stored pixel (x, y) is shown at (a x + c y, b x + d y)."""
    try:
        matrix = frame.side_data.get("DISPLAYMATRIX")
    except ValueError:  # PyAV has no name for some side data; it can still give the rotation, though not a flip
        cos, sin = (round(turn(np.radians(frame.rotation))) for turn in (np.cos, np.sin))
        return [cos, -sin, sin, cos]
    return [1, 0, 0, 1] if matrix is None else np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].tolist()


def _levels(plane: av.video.plane.VideoPlane) -> NDArray[np.uint16]:
    return np.frombuffer(memoryview(plane), "<u2").reshape(plane.height, -1)[:, : plane.width]


class Painter:
    """Converts every frame of a stream to upright RGB, at the size and orientation of the first."""

    def __init__(
        self,
        first: av.VideoFrame,
        codec: av.VideoCodecContext,
        pixel_aspect: Fraction | None,
        max_pixels: int | None,
        crop: Crop | None = None,
    ) -> None:
        self._transfer, self._wide_gamut = codec.color_trc, codec.color_primaries != hdr.BT709_PRIMARIES
        self._crop = crop
        shown = crop.of(first) if crop else first
        self._full_size = shown.height, max(1, round(shown.width * (pixel_aspect or 1)))
        a, b, c, d = _display_matrix(first)
        self._transposed = abs(b) > abs(a)
        across, down = (c, b) if self._transposed else (a, d)
        self._steps = (-1 if down < 0 else 1, -1 if across < 0 else 1)
        self._scale_to(max_pixels)

    def scaled(self, max_pixels: int | None) -> "Painter":
        other = copy.copy(self)
        other._scale_to(max_pixels)
        return other

    def _scale_to(self, max_pixels: int | None) -> None:
        self._height, self._width = fitted(self._full_size, max_pixels)
        self.size = (self._width, self._height) if self._transposed else (self._height, self._width)
        self._reformatter = VideoReformatter()

    def _rgb(self, frame: av.VideoFrame, layout: str) -> av.VideoFrame:
        """Converts to RGB with the matrix and the range that the frame is tagged with."""
        # PyAV 15 reads those tags only if the two sides are said to differ.
        sides: dict[str, Any] = {
            "src_color_range": frame.color_range,
            "dst_color_range": "JPEG",
            "dst_colorspace": "ITU601",
        }
        return self._reformatter.reformat(frame, self._width, self._height, layout, interpolation="BICUBIC", **sides)

    def __call__(self, frame: av.VideoFrame) -> NDArray[np.uint8]:
        if self._crop:
            frame = self._crop.apply(frame)
        if self._transfer in (hdr.PQ, hdr.HLG):
            green, blue, red = map(_levels, self._rgb(frame, "gbrp12le").planes)
            picture = hdr.tone_map([red, green, blue], 12, self._transfer, self._wide_gamut)
        elif frame.format.has_palette or any(part.is_alpha for part in frame.format.components):
            picture = as_rgb(Image.fromarray(self._rgb(frame, "rgba").to_ndarray()))
        else:
            picture = np.asarray(self._rgb(frame, "rgb24").to_ndarray(), np.uint8)
        if self._transposed:
            picture = picture.transpose(1, 0, 2)
        return np.ascontiguousarray(picture[:: self._steps[0], :: self._steps[1]])
